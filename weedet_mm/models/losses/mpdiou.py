"""MPDIoU (YOLOv8-MBM) and InnerMPDIoU (RVDR-YOLOv8)."""

import torch
from mmdet.models.losses.utils import weight_reduce_loss
from torch import Tensor, nn

from weedet_mm.registry import MODELS

UNION_EPS = 1e-7


def mpdiou_loss(
    pred: Tensor, target: Tensor, input_size: tuple[int, int], ratio: float = 1.0
) -> Tensor:
    """Compute the (n,) losses of n pairs of boxes. A loss can exceed 1.

    Args:
        pred: (n, 4) boxes as x1, y1, x2, y2, in the pixels of the network's input.
        target: (n, 4), likewise.
        input_size: Height and width of the network's input, in pixels.
        ratio: Scale factor of each box about its center, for the IoU term only.
    """
    pred, target = pred.float(), target.float()  # 640² overflows float16
    corner_distances = (pred - target).square().sum(dim=-1)
    boxes = torch.stack([pred, target])
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    sizes = (boxes[..., 2:] - boxes[..., :2]) * ratio
    overlap_sizes = (centers + sizes / 2).amin(dim=0) - (centers - sizes / 2).amax(dim=0)
    intersection = overlap_sizes.clamp(min=0).prod(dim=-1)
    union = sizes.prod(dim=-1).sum(dim=0) - intersection + UNION_EPS
    return 1 - intersection / union + corner_distances / (input_size[0] ** 2 + input_size[1] ** 2)


@MODELS.register_module()
class MPDIoULoss(nn.Module):
    """1 - IoU, plus the squared distances of two corners over the input's squared diagonal.

    It requires `PixelYOLOv8Head`: MMYOLO's head passes neither pixel boxes nor the input size.
    """

    needs_input_size = True
    ratio = 1.0

    def __init__(self, reduction: str = "sum", loss_weight: float = 7.5) -> None:
        super().__init__()
        self.reduction, self.loss_weight = reduction, loss_weight

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        *,
        input_size: tuple[int, int],
    ) -> Tensor:
        """Reduce the losses of (n, 4) xyxy boxes, in input pixels, with (n,) `weight`."""
        losses = mpdiou_loss(pred, target, input_size, self.ratio)
        weight = None if weight is None else weight.reshape(losses.shape)
        return self.loss_weight * weight_reduce_loss(losses, weight, self.reduction)


@MODELS.register_module()
class InnerMPDIoULoss(MPDIoULoss):
    """MPDIoU with the IoU computed between boxes scaled by `ratio`."""

    def __init__(
        self, ratio: float = 1.25, reduction: str = "sum", loss_weight: float = 7.5
    ) -> None:
        super().__init__(reduction, loss_weight)
        if ratio <= 0:
            raise ValueError(f"ratio must be positive, got {ratio}.")
        self.ratio = ratio
