"""YOLOv8's head, with its box loss in input pixels and in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from mmyolo.models import YOLOv8Head
from mmyolo.models.utils import gt_instances_preprocess
from torch import Tensor, nn

from weedet_mm.device import copy_to_device
from weedet_mm.errors import UserError
from weedet_mm.models.dense_heads.selection import select_detections, supports_test_cfg
from weedet_mm.models.layers.common import reset_conv_weights
from weedet_mm.models.losses.reduction import use_sum_reduction, validate_additive
from weedet_mm.registry import MODELS

DFL_MARGIN = 0.01  # keeps a target below the last bin, so that it has a bin on each side


@MODELS.register_module()
class PixelYOLOv8Head(YOLOv8Head):
    """`YOLOv8Head`, with the same layers, arguments and losses, but a box loss in pixels.

    The upstream head divides boxes by their anchor's stride, which leaves IoU unchanged but
    not MPDIoU's distance term. Here the box loss gets pixels at every stride, and the input's
    size if it sets `needs_input_size`. Gradients flow through the boxes of positive anchors only.

    Args:
        box_prior_slope: Decrease per DFL bin of the initial distance logits. With 0.5, initial
            boxes are 3 strides wide. With upstream's 0 they are 15 strides wide, and their IoU
            with a seedling is too low to give it a nonzero assigned score.
    """

    def __init__(self, box_prior_slope: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.box_prior_slope = box_prior_slope
        use_sum_reduction(self)

    def validate_losses(self) -> None:
        """Raise if a loss would be given the wrong box format, or the wrong weight in the total."""
        if (box_format := getattr(self.loss_bbox, "bbox_format", "xyxy")) != "xyxy":
            raise UserError(
                f"model.bbox_head.loss_bbox.bbox_format must be 'xyxy', got {box_format!r}."
            )

        def compute_class_loss(loss: nn.Module, count: int) -> Tensor:
            shape = (1, count, self.num_classes)
            return loss(torch.zeros(shape), torch.full(shape, 0.25))

        def compute_box_loss(loss: nn.Module, count: int) -> Tensor:
            # The last row has no weight, like the padding in `loss_by_feat`.
            boxes = torch.tensor([[[0.0, 0, 20, 20]], [[4, 6, 28, 24]]]).repeat(1, count + 1, 1)
            weights = torch.tensor([1.0] * count + [0])
            return _call_box_loss(loss, boxes[0], boxes[1], weights, (64, 64))

        validate_additive("loss_cls", self.loss_cls, compute_class_loss)
        validate_additive("loss_bbox", self.loss_bbox, compute_box_loss)

    def init_weights(self) -> None:
        super().init_weights()
        if self.init_cfg is None and self.head_module.init_cfg is None:
            reset_conv_weights(self)
            for branch in self.head_module.reg_preds:
                branch[-1].bias.data -= self.box_prior_slope * self.head_module.proj.repeat(4)

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return class logits and DFL logits per level.

        Their shapes are (batch, classes, h, w) and (batch, 4 * reg_max, h, w).
        """
        module = self.head_module
        return (
            [branch(x) for branch, x in zip(module.cls_preds, features, strict=True)],
            [branch(x) for branch, x in zip(module.reg_preds, features, strict=True)],
        )

    def predict_by_feat(
        self, cls_scores: Sequence[Tensor], box_logits: Sequence[Tensor], **kwargs: Any
    ) -> list[InstanceData]:
        """Convert the outputs of `forward` to detections, batched if `test_cfg` allows it."""
        cfg = kwargs.get("cfg") or self.test_cfg
        if supports_test_cfg(cfg) and kwargs.get("rescale", True) and kwargs.get("with_nms", True):
            priors = copy_to_device(self._build_cpu_priors(cls_scores), cls_scores[0].device)
            flat_box_logits, scores = (
                flatten_levels(box_logits),
                flatten_levels(cls_scores).sigmoid(),
            )
            image_indices = torch.arange(len(scores), device=scores.device)[:, None]

            def decode_boxes(indices: Tensor) -> Tensor:
                return self.decode(flat_box_logits[image_indices, indices], priors[indices])

            return select_detections(decode_boxes, scores, kwargs["batch_img_metas"], cfg)
        distances = [self._compute_distances(x.movedim(1, -1)).movedim(-1, 1) for x in box_logits]
        return super().predict_by_feat(cls_scores, distances, **kwargs)

    def loss(
        self, features: Sequence[Tensor], batch_data_samples: list | dict
    ) -> dict[str, Tensor]:
        """Compute the losses, with the CPU boxes of `HostBoxesPreprocessor` if present."""
        if isinstance(batch_data_samples, dict) and "host_boxes" in batch_data_samples:
            cpu_boxes = batch_data_samples["host_boxes"]
            batch_data_samples = dict(batch_data_samples, bboxes_labels=cpu_boxes)
        return super().loss(features, batch_data_samples)

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        box_logits: Sequence[Tensor],
        batch_gt_instances: Tensor | Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict[str, Tensor]:
        """Compute the scalar classification, box and DFL losses from the outputs of `forward`."""
        cpu_priors, device = self._build_cpu_priors(cls_scores), cls_scores[0].device
        priors = copy_to_device(cpu_priors, device)
        flat_cls_logits, flat_box_logits = flatten_levels(cls_scores), flatten_levels(box_logits)
        batch_size = len(flat_cls_logits)
        gt = gt_instances_preprocess(batch_gt_instances, batch_size)  # (batch, boxes, label + xyxy)
        is_valid_gt = gt[..., 1:].sum(dim=-1, keepdim=True) > 0
        priors_and_gt = [cpu_priors, gt[..., :1], gt[..., 1:], is_valid_gt.float()]
        if not getattr(self.assigner, "accepts_cpu_boxes", False):
            priors_and_gt = [copy_to_device(tensor, device) for tensor in priors_and_gt]
        pred_boxes = self.decode(flat_box_logits.detach(), priors)
        assigned = self.assigner(pred_boxes, flat_cls_logits.detach().sigmoid(), *priors_and_gt)
        target_scores, is_positive = assigned["assigned_scores"], assigned["fg_mask_pre_prior"]
        # Counting the positives would synchronize the device, so pad them to an upper bound.
        max_positives = min(self.assigner.topk * int(is_valid_gt.sum()), is_positive.numel())
        image_index, anchor_index = is_positive.nonzero_static(size=max_positives, fill_value=-1).T
        loss_bbox, loss_dfl = self._compute_box_losses(
            flat_box_logits[image_index, anchor_index],
            priors[anchor_index],
            assigned["assigned_bboxes"][image_index, anchor_index],
            target_scores[image_index, anchor_index].sum(dim=-1) * (anchor_index >= 0),
            input_size=tuple(size * self.featmap_strides[0] for size in cls_scores[0].shape[2:]),
        )
        scale = batch_size * get_world_size() / target_scores.sum().clamp(min=1)
        return dict(
            loss_cls=self.loss_cls(flat_cls_logits, target_scores).sum() * scale,
            loss_bbox=loss_bbox * scale,
            loss_dfl=loss_dfl * scale,
        )

    def _build_cpu_priors(self, levels: Sequence[Tensor]) -> Tensor:
        sizes = [level.shape[2:] for level in levels]
        return torch.cat(self.prior_generator.grid_priors(sizes, device="cpu", with_stride=True))

    def _compute_box_losses(
        self,
        box_logits: Tensor,
        priors: Tensor,
        targets: Tensor,
        weights: Tensor,
        input_size: tuple[int, ...],
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sums of the box loss and the distribution focal loss (DFL)."""
        if not len(targets):
            return box_logits.sum(), box_logits.sum()  # zeros that stay in the autograd graph
        boxes = self.decode(box_logits, priors)
        loss_bbox = _call_box_loss(self.loss_bbox, boxes, targets, weights, input_size)

        num_bins, points, strides = self.head_module.reg_max, priors[:, :2], priors[:, 2:3]
        distances = torch.cat([points - targets[:, :2], targets[:, 2:] - points], dim=1) / strides
        loss_dfl = self.loss_dfl(
            box_logits.reshape(-1, num_bins),
            distances.clamp(0, num_bins - 1 - DFL_MARGIN).flatten(),
            weight=weights.repeat_interleave(4),
            reduction_override="sum",
        )
        return loss_bbox, loss_dfl

    def _compute_distances(self, box_logits: Tensor) -> Tensor:
        """Map (..., 4 * reg_max) logits to (..., 4) expected distances, in units of the stride."""
        probabilities = box_logits.unflatten(-1, (4, -1)).float().softmax(dim=-1)
        return (probabilities * self.head_module.proj).sum(dim=-1)

    def decode(self, box_logits: Tensor, priors: Tensor) -> Tensor:
        """Decode (..., 4 * reg_max) logits to (..., 4) xyxy boxes in input pixels.

        The last dimension of `priors` starts with x, y and stride.
        """
        points, distances = priors[..., :2], self._compute_distances(box_logits) * priors[..., 2:3]
        return torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)


def _call_box_loss(
    loss: nn.Module, boxes: Tensor, targets: Tensor, weights: Tensor, input_size: tuple[int, ...]
) -> Tensor:
    kwargs = dict(input_size=input_size) if getattr(loss, "needs_input_size", False) else {}
    return loss(boxes, targets, weight=weights, **kwargs).sum()


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Flatten (batch, channels, h, w) levels to one float32 (batch, anchors, channels) tensor."""
    return torch.cat([level.movedim(1, -1).flatten(1, 2) for level in levels], dim=1).float()
