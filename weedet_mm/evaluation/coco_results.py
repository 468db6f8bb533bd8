"""Per-image detections from a dataset's tiles, and their conversion to and from COCO results."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weedet_mm.data.structures import ImageRecord
from weedet_mm.runtime.detections import Detections, convert_to_xywh
from weedet_mm.runtime.tiling import Tile, merge_tiles


def merge_tile_detections(
    samples: Sequence[tuple[ImageRecord, Tile]], tile_detections: Sequence[Detections]
) -> list[Detections]:
    """Return one `Detections` per image, given one per (image, tile) pair in `samples`."""
    by_image: dict[ImageRecord, dict[Tile, Detections]] = defaultdict(dict)
    for (image, tile), detections in zip(samples, tile_detections, strict=True):
        by_image[image][tile] = detections
    return [merge_tiles(list(by_tile), list(by_tile.values())) for by_tile in by_image.values()]


def to_coco_results(
    images: Sequence[ImageRecord],
    detections: Sequence[Detections],
    get_category_ids: Callable[[ImageRecord], Sequence[Any]],
) -> list[dict[str, Any]]:
    """Convert to COCO results. `get_category_ids` returns an image's category id per label."""
    results = []
    for image, predictions in zip(images, detections, strict=True):
        image_keys = dict(image_id=image.id, file_name=image.name)
        category_ids = get_category_ids(image)
        columns = convert_to_xywh(predictions.boxes), predictions.scores, predictions.labels
        for box, score, label in zip(*(column.tolist() for column in columns), strict=True):
            results.append(dict(image_keys, category_id=category_ids[label], bbox=box, score=score))
    return results


def from_coco_results(
    images: Sequence[ImageRecord],
    results: Sequence[dict],
    get_category_ids: Callable[[ImageRecord], Sequence[Any]],
) -> list[Detections]:
    """Convert COCO results to one `Detections` per image: the inverse of `to_coco_results`."""
    by_image = defaultdict(list)
    for result in results:
        by_image[result["image_id"], result["file_name"]].append(result)
    detections = []
    for image in images:
        rows, category_ids = by_image[image.id, image.name], get_category_ids(image)
        boxes = np.array([row["bbox"] for row in rows], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([category_ids.index(row["category_id"]) for row in rows], int)
        detections.append(Detections(boxes, np.array([row["score"] for row in rows]), labels))
    return detections
