"""`compute_metrics` evaluates every model's detections, in validation and in testing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from weedet_mm.data.structures import ImageRecord
from weedet_mm.evaluation.average_precision import compute_precision_curves
from weedet_mm.evaluation.operating_point import OperatingCurves
from weedet_mm.runtime.detections import Detections

COCO_MAX_DETECTIONS = 100
# The name of each class-mean metric, and of the same metric for one class.
METRIC_NAMES = dict(
    mAP50="AP50", mAP50_95="AP50_95", precision="precision", recall="recall", f1="f1"
)


def compute_max_detections(images: Iterable[ImageRecord]) -> int:
    """Return COCO's limit of 100 detections per class and image, or more if that limits recall."""
    max_count = max((np.bincount(image.labels, minlength=1).max() for image in images), default=0)
    return COCO_MAX_DETECTIONS if max_count <= COCO_MAX_DETECTIONS else 2 * int(max_count)


def compute_metrics(
    images: Sequence[ImageRecord],
    detections: Sequence[Detections],
    classes: Sequence[str],
    confidence: float | None = None,
    max_detections: int = COCO_MAX_DETECTIONS,
) -> dict[str, Any]:
    """Compute class means and `per_class` metrics, all from 0 to 1.

    P, R, F1 and the `false_positives` counts are read at the score threshold `confidence`. None
    selects it on these images: do that on val alone. A class with no ground truth gets None for
    each metric and is excluded from the means, which are None if no class has any.
    """
    ap = compute_precision_curves(images, detections, len(classes), max_detections)[0].mean(axis=-1)
    curves = OperatingCurves(images, detections, len(classes))
    confidence = curves.find_best_confidence() if confidence is None else confidence
    table = np.column_stack([ap[:, 0], ap.mean(axis=1), *curves.compute_at(np.array([confidence]))])
    has_gt = curves.gt_counts > 0
    means = table[has_gt].mean(axis=0).tolist() if has_gt.any() else [None] * len(METRIC_NAMES)
    false_positives = curves.count_false_positives(confidence).tolist()
    rows = zip(classes, table.tolist(), curves.gt_counts.tolist(), false_positives, strict=True)
    per_class = {
        name: dict(zip(METRIC_NAMES.values(), row if gt_count else [None] * len(row), strict=True))
        | dict(boxes=gt_count, false_positives=false_positive_count)
        for name, row, gt_count, false_positive_count in rows
    }
    return dict(zip(METRIC_NAMES, means, strict=True)) | dict(
        confidence=confidence, false_positives=sum(false_positives), per_class=per_class
    )
