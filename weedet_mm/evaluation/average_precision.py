"""COCO average precision, from faster-coco-eval."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from weedet_mm.data.structures import ImageRecord
from weedet_mm.runtime.detections import Detections, convert_to_xywh


def compute_precision_curves(
    images: Sequence[ImageRecord],
    detections: Sequence[Detections],
    num_classes: int,
    max_detections: int,
    area_ranges: Sequence[tuple[float, float]] = ((0, np.inf),),
) -> np.ndarray:
    """Compute precision at IoU 0.5 to 0.95 and recall 0 to 1: (area ranges, classes, 10, 101).

    AP is the mean over the last axis. It is NaN for a class with no ground truth in the range.
    """
    ground_truth = _build_coco(images, num_classes, "iscrowd", lambda gt: gt.crowd.astype(int))
    predictions = _build_coco(detections, num_classes, "score", lambda pred: pred.scores)
    evaluation = COCOeval_faster(ground_truth, predictions, "bbox")
    evaluation.params.maxDets = [max_detections]
    evaluation.params.areaRng = list(map(list, area_ranges))
    evaluation.params.areaRngLbl = list(map(str, area_ranges))
    evaluation.evaluate()
    evaluation.accumulate()
    # Axes: IoU threshold, recall, class, area range, max detections.
    precision = np.asarray(evaluation.eval["precision"])[..., 0].transpose(3, 2, 0, 1)
    return np.where(precision < 0, np.nan, precision)


def _build_coco(
    per_image: Sequence[Any], num_classes: int, field: str, get_values: Callable[[Any], np.ndarray]
) -> COCO:
    """Index each image's `boxes` and `labels`, with `get_values` of it stored under `field`."""
    annotations: list[dict[str, Any]] = []
    for index, instances in enumerate(per_image):
        columns = convert_to_xywh(instances.boxes), instances.labels, get_values(instances)
        for box, label, value in zip(*(column.tolist() for column in columns), strict=True):
            entry = dict(image_id=index, category_id=label, bbox=box, area=box[2] * box[3])
            annotations.append({**entry, "id": len(annotations) + 1, field: value})
    images = [dict(id=index) for index in range(len(per_image))]
    categories = [dict(id=label) for label in range(num_classes)]
    return COCO(dict(images=images, annotations=annotations, categories=categories))
