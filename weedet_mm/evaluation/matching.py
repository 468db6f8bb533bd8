"""Greedy matching of detections to ground-truth boxes, as in COCOeval."""

from collections.abc import Sequence

import numpy as np
from faster_coco_eval.core import mask as coco_geometry

from weedet_mm.data.structures import ImageRecord
from weedet_mm.runtime.detections import Detections, convert_to_xywh

MATCH_IOU = 0.5
UNMATCHED, IN_CROWD = -1, -2


def match_detections(
    image: ImageRecord,
    detections: Detections,
    iou_thresholds: Sequence[float] = (MATCH_IOU,),
    class_agnostic: bool = False,
) -> np.ndarray:
    """Return the matched ground-truth index, `UNMATCHED` or `IN_CROWD`: (IoUs, detections)."""
    matches = np.full((len(iou_thresholds), len(detections)), UNMATCHED)
    if not matches.size or not len(image.boxes):
        return matches
    ious = coco_geometry.iou(
        convert_to_xywh(detections.boxes), convert_to_xywh(image.boxes), image.crowd.tolist()
    )
    if not class_agnostic:
        ious = np.where(detections.labels[:, None] == image.labels, ious, 0)
    crowd_ious = ious[:, image.crowd].max(axis=1, initial=0)
    ious[:, image.crowd] = 0
    order = np.argsort(-detections.scores, kind="stable")
    for gt_indices, threshold in zip(matches, iou_thresholds, strict=True):
        gt_indices[crowd_ious >= threshold] = IN_CROWD
        unmatched_ious = ious.copy()
        for index in order[ious[order].max(axis=1) >= threshold]:
            gt_index = unmatched_ious[index].argmax()
            if unmatched_ious[index, gt_index] >= threshold:
                gt_indices[index] = gt_index
                unmatched_ious[:, gt_index] = 0
    return matches


def match_dataset(
    images: Sequence[ImageRecord], detections: Sequence[Detections], iou_thresholds: Sequence[float]
) -> np.ndarray:
    """Concatenate `match_detections` over `images`: (IoUs, detections in all images)."""
    pairs = zip(images, detections, strict=True)
    return np.hstack([match_detections(*pair, iou_thresholds) for pair in pairs])


def find_missed_boxes(image: ImageRecord, detections: Detections) -> np.ndarray:
    """Return a mask of the ground-truth boxes that no detection of their class matches."""
    return _find_false_negatives(image, match_detections(image, detections))


def compute_confusion_matrix(
    images: Sequence[ImageRecord], detections: Sequence[Detections], num_classes: int
) -> np.ndarray:
    """Count by predicted class (rows) and true class (columns). The last of each is background."""
    counts = np.zeros((num_classes + 1, num_classes + 1), int)
    for image, predictions in zip(images, detections, strict=True):
        # Same-class matches come first, so that the diagonal agrees with recall.
        (gt_indices,) = match_detections(image, predictions)
        np.add.at(counts, (predictions.labels[gt_indices >= 0],) * 2, 1)
        missed = image.select_boxes(_find_false_negatives(image, gt_indices))
        unmatched = predictions[gt_indices == UNMATCHED]
        (gt_indices,) = match_detections(missed, unmatched, class_agnostic=True)
        np.add.at(counts, (unmatched.labels, np.append(missed.labels, num_classes)[gt_indices]), 1)
        np.add.at(counts[-1], np.delete(missed.labels, gt_indices[gt_indices >= 0]), 1)
    return counts


def _find_false_negatives(image: ImageRecord, gt_indices: np.ndarray) -> np.ndarray:
    return ~image.crowd & ~np.isin(np.arange(len(image.boxes)), gt_indices)
