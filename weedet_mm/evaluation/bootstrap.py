"""COCO AP on many bootstrap resamples of the images at once.

COCOeval would match every box again for each resample. Here they are matched once.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from weedet_mm.data.structures import ImageRecord
from weedet_mm.evaluation.matching import IN_CROWD, match_dataset
from weedet_mm.runtime.detections import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def compute_bootstrap_ap(
    images: Sequence[ImageRecord],
    detections: Sequence[Detections],
    block_ids: np.ndarray,
    block_weights: np.ndarray,
    num_classes: int,
    max_detections: int,
) -> np.ndarray:
    """Compute AP: (resamples, classes, IoUs). NaN where a resample has no box of a class.

    Args:
        block_ids: (images,): the resampling block of each image.
        block_weights: (blocks, resamples): how many times each block is sampled.
    """
    detections = [per_image.select_best_per_class(max_detections) for per_image in detections]
    matches = match_dataset(images, detections, IOU_THRESHOLDS.tolist())
    pooled = Detections.concatenate(detections)
    detection_blocks = np.repeat(block_ids, list(map(len, detections)))
    gt_counts = np.zeros((num_classes, len(block_weights)))
    for image, block_id in zip(images, block_ids, strict=True):
        np.add.at(gt_counts[:, block_id], image.labels[~image.crowd], 1)

    ap = np.full((block_weights.shape[1], num_classes, len(IOU_THRESHOLDS)), np.nan)
    order = np.argsort(-pooled.scores, kind="stable")
    for label, sampled_gt_counts in enumerate(gt_counts @ block_weights):
        has_gt, class_order = sampled_gt_counts > 0, order[pooled.labels[order] == label]
        for iou_index, gt_indices in enumerate(matches[:, class_order]):
            is_counted = gt_indices != IN_CROWD
            ap[has_gt, label, iou_index] = _compute_weighted_ap(
                gt_indices[is_counted] >= 0,
                detection_blocks[class_order][is_counted],
                block_weights[:, has_gt],
                sampled_gt_counts[has_gt],
            )
    return ap


def _compute_weighted_ap(
    is_tp: np.ndarray, block_ids: np.ndarray, block_weights: np.ndarray, gt_counts: np.ndarray
) -> np.ndarray:
    """For one class's detections by descending score. Only true positives need a precision."""
    next_tp_index = np.cumsum(is_tp) - is_tp
    shape = (is_tp.sum() + 1, len(block_weights))
    counts_since_last_tp = csr_array((np.ones(len(block_ids)), (next_tp_index, block_ids)), shape)
    positives = (counts_since_last_tp[:-1] @ block_weights).cumsum(axis=0)
    true_positives = block_weights[block_ids[is_tp]].cumsum(axis=0)
    envelope = np.maximum.accumulate((true_positives / np.maximum(positives, 1))[::-1])[::-1]
    recall_steps = np.searchsorted(RECALL_THRESHOLDS, true_positives / gt_counts, side="right")
    recall_weights = np.diff(recall_steps, axis=0, prepend=0)
    return (envelope * recall_weights).sum(axis=0) / len(RECALL_THRESHOLDS)
