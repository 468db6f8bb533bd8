"""YOLOv8's label assignment, computed only where an anchor lies inside a box."""

import torch
from mmyolo.models import BatchTaskAlignedAssigner
from mmyolo.models.losses import bbox_overlaps
from torch import Tensor

from weedet_mm.device import copy_to_device
from weedet_mm.registry import TASK_UTILS


@TASK_UTILS.register_module()
class SparseTaskAlignedAssigner(BatchTaskAlignedAssigner):
    """A replacement for `BatchTaskAlignedAssigner` that needs little memory for crowded images.

    Upstream builds a (batch, boxes, topk, anchors) tensor: 10 GB for a batch of 16 at 640 pixels
    with 1,000 boxes in one image. One rule differs: an anchor selected by several boxes is assigned
    to the highest-IoU box that contains it, as in Ultralytics, never to a box that it lies outside.

    Every tensor shape follows from the priors and the ground-truth boxes. If those are on the CPU,
    the device of the predictions is never synchronized.
    """

    accepts_cpu_boxes = True

    @torch.no_grad()
    def forward(
        self,
        pred_bboxes: Tensor,
        pred_scores: Tensor,
        priors: Tensor,
        gt_labels: Tensor,
        gt_bboxes: Tensor,
        pad_bbox_flag: Tensor,
    ) -> dict[str, Tensor]:
        """Assign a target to each anchor.

        Args:
            pred_bboxes: (batch, anchors, 4) xyxy boxes in input pixels.
            pred_scores: (batch, anchors, classes) probabilities.
            priors: (anchors, 4) x, y and strides.
            gt_labels: (batch, boxes, 1) class indices.
            gt_bboxes: (batch, boxes, 4) xyxy boxes in input pixels.
            pad_bbox_flag: (batch, boxes, 1), 0 for padding.
        """
        (batch_size, num_anchors, num_classes), device = pred_scores.shape, pred_scores.device
        is_valid = pad_bbox_flag[..., 0].cpu() > 0
        boxes, box_labels = gt_bboxes.cpu()[is_valid], gt_labels.cpu()[is_valid][:, 0].long()
        images_and_labels = torch.stack([is_valid.nonzero()[:, 0], box_labels])

        # One entry per pair of a box and an anchor inside it.
        box, anchor = _find_inside_pairs(priors.cpu(), boxes, device)
        image, label = copy_to_device(images_and_labels, device)[:, box]
        target = copy_to_device(boxes, device)[box]
        mode = "ciou" if self.use_ciou else "iou"
        iou = bbox_overlaps(pred_bboxes[image, anchor], target, mode, "xyxy").clamp(min=0)
        alignment = pred_scores[image, anchor, label].pow(self.alpha) * iou.pow(self.beta)

        # `point` indexes the anchor points of the flattened batch.
        point, num_points = image * num_anchors + anchor, batch_size * num_anchors
        is_topk = (_rank_in_group(box, alignment) < self.topk) & (alignment > 0)
        has_conflict = _reduce_groups(point, is_topk.long(), num_points, "sum")[point] > 1
        is_positive = torch.where(has_conflict, _rank_in_group(point, iou) == 0, is_topk)

        max_iou = _reduce_groups(box, iou * is_positive, len(boxes), "amax")[box]
        max_alignment = _reduce_groups(box, alignment * is_positive, len(boxes), "amax")[box]
        score = alignment * max_iou / (max_alignment + self.eps) * is_positive

        # A point has at most one positive pair, so a sum over its pairs is that pair's value.
        labels = _reduce_groups(point, (label - num_classes) * is_positive, num_points, "sum")
        labels = (num_classes + labels).view(batch_size, num_anchors)
        scores = _reduce_groups(point * num_classes + label, score, num_points * num_classes, "sum")
        bboxes = target.new_zeros(num_points, 4).index_add_(0, point, target * is_positive[:, None])
        return dict(
            assigned_labels=labels,
            assigned_bboxes=bboxes.view(batch_size, num_anchors, 4),
            assigned_scores=scores.view(batch_size, num_anchors, num_classes),
            fg_mask_pre_prior=labels < num_classes,
        )


def _find_inside_pairs(
    priors: Tensor, boxes: Tensor, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the box index and anchor index of each pair whose anchor is strictly inside the box.

    `priors` lists x, y and stride, by level and in row-major order. At each level a box contains
    a rectangle of anchors: the CPU computes the rectangles, and the device enumerates the anchors.
    """
    top_left, bottom_right = boxes[:, :2], boxes[:, 2:]
    rectangles, level_offset = [], 0
    for level in priors.split(priors[:, 2].unique_consecutive(return_counts=True)[1].tolist()):
        origin, stride = level[0, :2], level[0, 2]
        grid_size = ((level[-1, :2] - origin) / stride).round().long() + 1  # columns, rows
        start = (((top_left - origin) / stride).floor().long() + 1).clamp(min=0)
        stop = ((bottom_right - origin) / stride).ceil().long().clamp(max=grid_size)
        columns, rows = (stop - start).clamp(min=0).T
        first_index = level_offset + start[:, 1] * grid_size[0] + start[:, 0]
        box, row_step = torch.arange(len(top_left)), grid_size[0].expand(len(top_left))
        rectangles.append(torch.stack([columns * rows, box, first_index, columns, row_step]))
        level_offset += len(level)
    table = torch.cat(rectangles, dim=1)
    num_pairs, table = int(table[0].sum()), copy_to_device(table, device)
    rectangle = torch.repeat_interleave(table[0], output_size=num_pairs)
    _, box, first_index, columns, row_step = table[:, rectangle]
    offset = torch.arange(num_pairs, device=device) - (table[0].cumsum(0) - table[0])[rectangle]
    return box, first_index + offset // columns * row_step + offset % columns


def _rank_in_group(group: Tensor, value: Tensor) -> Tensor:
    """Return each entry's rank in its group, with 0 for the largest `value`."""
    order = value.argsort(descending=True, stable=True)
    sorted_group, group_order = group[order].sort(stable=True)
    rank = torch.arange(len(group), device=group.device)
    rank -= torch.searchsorted(sorted_group, sorted_group)
    return torch.empty_like(rank).scatter_(0, order[group_order], rank)


def _reduce_groups(group: Tensor, value: Tensor, num_groups: int, reduction: str) -> Tensor:
    """Return the "sum" or "amax" of each group's values, starting from zero."""
    return value.new_zeros(num_groups).scatter_reduce_(0, group, value, reduction)
