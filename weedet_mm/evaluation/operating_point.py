"""Precision, recall and F1 at a score threshold, with boxes matched as COCO does at IoU 0.5."""

from collections.abc import Sequence

import numpy as np

from weedet_mm.data.structures import ImageRecord
from weedet_mm.evaluation.matching import IN_CROWD, MATCH_IOU, match_dataset
from weedet_mm.runtime.detections import Detections

SCORE_THRESHOLDS = np.arange(1, 1000) / 1000
SMOOTHING_WINDOW = 51  # in thresholds; with few boxes, the raw F1 curve peaks by chance


def count_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Count the `scores` above each threshold, strictly and in float32, as `Detector` does."""
    sorted_scores = np.sort(scores.astype(np.float32))
    return len(scores) - np.searchsorted(sorted_scores, thresholds.astype(np.float32), "right")


class OperatingCurves:
    """Per-class precision, recall and F1 as functions of the score threshold."""

    def __init__(
        self, images: Sequence[ImageRecord], detections: Sequence[Detections], num_classes: int
    ) -> None:
        (gt_indices,) = match_dataset(images, detections, [MATCH_IOU])
        pooled = Detections.concatenate(detections)
        gt_labels = np.concatenate([image.labels[~image.crowd] for image in images])
        self.gt_counts = np.bincount(gt_labels, minlength=num_classes)
        self._true_positive_scores, self._positive_scores = (
            [pooled.scores[mask & (pooled.labels == label)] for label in range(num_classes)]
            for mask in (gt_indices >= 0, gt_indices != IN_CROWD)
        )

    def compute_at(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute precision, recall and F1, each (classes, thresholds). No detection gives 0."""
        true_positives, positives = self._count_detections(thresholds)
        gt_counts = self.gt_counts[:, None]
        return (
            true_positives / np.maximum(positives, 1),
            true_positives / np.maximum(gt_counts, 1),
            2 * true_positives / np.maximum(positives + gt_counts, 1),
        )

    def count_false_positives(self, confidence: float) -> np.ndarray:
        """Count, per class, the detections above `confidence` that match no box and no crowd."""
        true_positives, positives = self._count_detections(np.array([confidence]))
        return (positives - true_positives)[:, 0]

    def _count_detections(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the true positives and the predicted positives, each (classes, thresholds)."""
        return (
            np.array([count_above(scores, thresholds) for scores in self._true_positive_scores]),
            np.array([count_above(scores, thresholds) for scores in self._positive_scores]),
        )

    def find_best_confidence(self) -> float:
        """Return the score threshold that maximizes the smoothed class-mean F1."""
        f1 = self.compute_at(SCORE_THRESHOLDS)[2].sum(axis=0)
        padded = np.pad(f1, SMOOTHING_WINDOW // 2, mode="edge")
        smoothed = np.convolve(padded, np.ones(SMOOTHING_WINDOW), mode="valid")
        plateau = np.flatnonzero(smoothed >= smoothed.max() * (1 - 1e-9))
        return float(SCORE_THRESHOLDS[plateau[len(plateau) // 2]])  # its middle is the safest
