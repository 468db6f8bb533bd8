"""MMYOLO's IoU losses, without device synchronization."""

from typing import Any

from mmdet.models.losses.utils import weight_reduce_loss
from mmyolo.models import IoULoss
from torch import Tensor

from weedet_mm.registry import MODELS


@MODELS.register_module()
class SyncFreeIoULoss(IoULoss):
    """`IoULoss` without its check for all-zero weights, which synchronizes the device."""

    def __init__(self, return_iou: bool = False, **kwargs: Any) -> None:
        if return_iou:
            raise ValueError("SyncFreeIoULoss does not support return_iou=True; use IoULoss.")
        super().__init__(return_iou=False, **kwargs)

    def forward(
        self, pred: Tensor, target: Tensor, weight: Tensor, avg_factor: float | None = None
    ) -> Tensor:
        """Reduce the losses of (n, 4) `pred` and `target` boxes with (n,) `weight`."""
        losses = super().forward(pred, target, reduction_override="none")
        return weight_reduce_loss(losses, weight.reshape(losses.shape), self.reduction, avg_factor)
