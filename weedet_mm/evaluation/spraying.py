"""Spraying metrics: what is hit if every weed box above a score threshold is sprayed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weedet_mm.data.structures import ImageRecord
from weedet_mm.errors import UserError
from weedet_mm.evaluation.confidence_bound import (
    CONFIDENCE_LEVEL,
    compute_min_sample_size,
    compute_upper_bound,
)
from weedet_mm.evaluation.operating_point import count_above
from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.images import compute_fitted_size

THRESHOLDS = np.arange(1, 101) / 100
MAX_CROP_HITS = 0.05
NMS_IOU = 0.7  # of every packaged config
GROUND_GRID_SIZE = 256  # grid points along an image's longer edge
SPRAY_METRIC_NAMES = ("weeds_hit", "crop_hit", "ground_sprayed")
BOUND = "crop_hit_bound"

Curves = dict[str, Any]
SplitDetections = tuple[Sequence[ImageRecord], Sequence[Detections]]


def validate_max_crop_hits(value: object) -> float:
    """Return `value` if it is a fraction, or the default for None."""
    if value is None:
        return MAX_CROP_HITS
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise UserError(f"max_crop_hits must be from 0 to 1, such as 0.05, got {value!r}.")
    return value


def compute_spray_curves(
    images: Sequence[ImageRecord],
    detections: Sequence[Detections],
    roles: Sequence[str | None],
    confidence: float = 1,
    nms_iou: float | None = NMS_IOU,
) -> Curves:
    """Compute `SPRAY_METRIC_NAMES` and `BOUND` at each of `THRESHOLDS`.

    A plant is hit if the centre of its box, its growing point, lies in a sprayed box. A curve is
    None if the images have no plant of its role.

    Args:
        detections: For each image, after per-class NMS.
        confidence: One more threshold, whose values are returned under `at_confidence`.
        nms_iou: The IoU of the class-agnostic NMS that `Detector` then applies. None skips it.
    """
    thresholds = np.append(THRESHOLDS, confidence)
    class_roles = np.array([role or "" for role in roles])
    plant_scores: dict[str, list[np.ndarray]] = dict(weed=[], crop=[])
    ground = np.zeros(len(thresholds))
    for image, image_detections in zip(images, detections, strict=True):
        candidates = image_detections[image_detections.scores >= thresholds.min()]
        if nms_iou is not None:
            candidates = candidates.apply_nms(nms_iou, class_agnostic=True)
        sprayed = candidates[class_roles[candidates.labels] == "weed"]
        centres = (image.boxes[:, None, :2] + image.boxes[:, None, 2:]) / 2
        is_inside = ((centres >= sprayed.boxes[:, :2]) & (centres <= sprayed.boxes[:, 2:])).all(
            axis=2
        )
        max_scores = (is_inside * sprayed.scores).max(axis=1, initial=0)
        for role, scores in plant_scores.items():
            scores.append(max_scores[(class_roles[image.labels] == role) & ~image.crowd])
        ground += _compute_fractions(_rasterize_scores(image, sprayed), thresholds) / len(images)
    weed_scores, crop_scores = map(np.concatenate, plant_scores.values())
    columns: dict[str, Any] = dict.fromkeys([*SPRAY_METRIC_NAMES, BOUND])
    columns["ground_sprayed"] = ground.tolist()
    if len(weed_scores):
        columns["weeds_hit"] = _compute_fractions(weed_scores, thresholds).tolist()
    if len(crop_scores):
        hit_counts = np.array([count_above(scores, thresholds) for scores in plant_scores["crop"]])
        plant_counts = np.array([len(scores) for scores in plant_scores["crop"]])
        columns["crop_hit"] = _compute_fractions(crop_scores, thresholds).tolist()
        columns[BOUND] = compute_upper_bound(hit_counts, plant_counts).tolist()
    at_confidence = {key: column and column.pop() for key, column in columns.items()}
    return columns | dict(
        crop_plants=len(crop_scores), at_confidence=dict(threshold=confidence, **at_confidence)
    )


def select_threshold(val: Curves, max_crop_hits: float) -> float | None:
    """Return the highest threshold that hits the most weeds with `BOUND` within `max_crop_hits`.

    Returns None if no such threshold hits a weed. Stored curves may have no bound, and the
    measured fraction is then used.
    """
    bounds = np.maximum.accumulate(val[BOUND if BOUND in val else "crop_hit"][::-1])[::-1]
    weeds_hit = np.where(bounds <= max_crop_hits, val["weeds_hit"], 0)
    return float(THRESHOLDS[weeds_hit == weeds_hit.max()][-1]) if weeds_hit.max() else None


def compute_spraying_metrics(
    curves: Curves, val: Curves | None, max_crop_hits: float | None, confidence: float
) -> dict[str, Any]:
    """Return the metrics at the threshold that meets `max_crop_hits` on val, and val's evidence.

    With no limit, no val weeds or too few val crop plants, the threshold is `confidence` and the
    returned `max_crop_hits` is None.
    """
    val = val or dict(weeds_hit=None, crop_hit=None, crop_hit_bound=None, crop_plants=0)
    required_count = None if max_crop_hits is None else compute_min_sample_size(max_crop_hits)
    has_bound = BOUND in val
    has_too_few = (
        has_bound and max_crop_hits is not None and val["crop_plants"] < (required_count or np.inf)
    )
    threshold: float | None = confidence
    applied_limit = None
    if max_crop_hits is not None and val["weeds_hit"] and val["crop_hit"] and not has_too_few:
        threshold, applied_limit = select_threshold(val, max_crop_hits), max_crop_hits
    point = _get_point(curves, threshold)
    metrics = dict(
        max_crop_hits=applied_limit,
        **{key: point[key] for key in ("threshold", *SPRAY_METRIC_NAMES)},
    )
    if not has_bound:
        return metrics
    val_point = _get_point(val, threshold)
    shortfall = dict(max_crop_hits=max_crop_hits, required_crop_plants=required_count)
    return metrics | dict(
        crop_plants=curves.get("crop_plants"),
        val_crop_plants=val["crop_plants"],
        val_crop_hit=val_point["crop_hit"],
        val_crop_hit_bound=val_point[BOUND],
        confidence_level=CONFIDENCE_LEVEL,
        too_few_crop_plants=shortfall if has_too_few and val["crop_plants"] else None,
    )


def evaluate_spraying(
    evaluated: SplitDetections,
    val: SplitDetections | None,
    roles: Mapping[str, str | None],
    max_crop_hits: float | None,
    confidence: float,
    nms_iou: float | None = NMS_IOU,
) -> dict[str, Any] | None:
    """Return `compute_spraying_metrics` with the curves, or None unless some class is a weed.

    `roles` has every class, in order. The other arguments are as for `compute_spray_curves`.
    """
    if "weed" not in roles.values():
        return None
    class_roles = list(roles.values())
    curves = compute_spray_curves(*evaluated, class_roles, confidence, nms_iou)
    val_curves = compute_spray_curves(*val, class_roles, confidence, nms_iou) if val else None
    return compute_spraying_metrics(curves, val_curves, max_crop_hits, confidence) | dict(
        class_agnostic_nms=nms_iou is not None,
        curves=dict(threshold=THRESHOLDS.tolist(), **curves),
        val_curves=val_curves,
    )


def _get_point(curves: Curves, threshold: float | None) -> dict[str, Any]:
    """Return the values at `threshold`, or else at the nearest one that `curves` has.

    A `threshold` of None sprays nothing.
    """
    if "at_confidence" in curves and curves["at_confidence"]["threshold"] == threshold:
        return curves["at_confidence"]
    if threshold is None:
        zeros = {key: curves.get(key) and 0.0 for key in SPRAY_METRIC_NAMES}
        return zeros | {"threshold": None, BOUND: None}
    index = abs(THRESHOLDS - threshold).argmin()
    point = {key: curves.get(key) and curves[key][index] for key in (*SPRAY_METRIC_NAMES, BOUND)}
    return point | dict(threshold=float(THRESHOLDS[index]))


def _rasterize_scores(image: ImageRecord, sprayed: Detections) -> np.ndarray:
    """Return the highest score of the boxes over each point of a grid on `image`, flattened."""
    size = compute_fitted_size(image.size, min(GROUND_GRID_SIZE, max(image.size)))
    grid, order = np.zeros(size[::-1]), np.argsort(sprayed.scores)
    corners = np.rint(sprayed.boxes[order] * np.tile(np.divide(size, image.size), 2)).clip(min=0)
    for (x1, y1, x2, y2), score in zip(corners.astype(int), sprayed.scores[order], strict=True):
        grid[y1:y2, x1:x2] = score
    return grid.ravel()


def _compute_fractions(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return count_above(scores, thresholds) / len(scores)
