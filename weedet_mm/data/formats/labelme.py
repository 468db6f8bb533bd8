"""LabelMe JSON, which X-AnyLabeling also writes: one file per image, with shapes in pixels."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from weedet_mm.data.formats.common import (
    MAX_LIST_MB,
    RawAnnotations,
    RawBox,
    decode_lossily,
    decode_text,
    parse_json,
    parse_number,
    read_bytes,
)
from weedet_mm.data.formats.geometry import compute_polygon_box
from weedet_mm.data.issues import AnnotationParseError
from weedet_mm.utils.text import normalize_name

PART_SHAPES = {"polygon", "mask"}  # those with one label and one group_id are one object
ROTATED_SHAPES = {"rotation", "oriented_rectangle", "circle"}  # their box can exceed the image
AREA_SHAPES = {"rectangle", "quadrilateral", "cuboid", *PART_SHAPES, *ROTATED_SHAPES}
LINE_SHAPES = {"point", "points", "line", "linestrip"}


def read_labelme(path: Path, encoding: str | None) -> tuple[RawAnnotations, str] | None:
    """Return the annotations and their `imagePath`, or None if `path` is other JSON."""
    data = read_bytes(path, MAX_LIST_MB)  # `imageData` can embed the whole image
    if not re.search(r'"shapes"\s*:\s*\[', decode_lossily(data)):
        return None
    content = parse_json(decode_text(data, encoding))
    if not isinstance(content, dict) or "shapes" not in content:
        return None
    try:
        width, height = content.get("imageWidth") or 0, content.get("imageHeight") or 0
        labels = RawAnnotations(path, size=(parse_number(width), parse_number(height)))
        _add_shapes(content["shapes"], labels)
    except KeyError as error:
        raise AnnotationParseError(f"not valid LabelMe JSON: a shape has no {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise AnnotationParseError(f"not valid LabelMe JSON: {error}") from error
    return labels, str(content.get("imagePath") or "").strip()


def _add_shapes(shapes: list[dict[str, Any]], labels: RawAnnotations) -> None:
    boxes: dict[object, RawBox] = {}
    coordinates: dict[object, list[float]] = defaultdict(list)
    for number, shape in enumerate(shapes, 1):
        name, shape_type = normalize_name(shape["label"]), shape.get("shape_type") or "polygon"
        if not name or shape["label"] is None:
            raise ValueError(f"shape {number} has no label")
        if shape_type not in AREA_SHAPES | LINE_SHAPES:
            raise ValueError(f"shape {number} has the unknown shape_type {shape_type!r}")
        if shape_type in LINE_SHAPES or name == "__ignore__":
            labels.boxless.append((f"shape {number}, a {shape_type} labelled {name},", None))
        elif name != "_background_":
            is_part = shape_type in PART_SHAPES and shape.get("group_id") is not None
            key = (name, shape["group_id"]) if is_part else number
            coordinates[key] += _get_coordinates(shape["points"], shape_type, number)
            corners = compute_polygon_box(coordinates[key])
            is_rotated = shape_type in ROTATED_SHAPES
            boxes[key] = RawBox(name, corners, annotation=number, is_rotated=is_rotated)
    labels.boxes = list(boxes.values())


def _get_coordinates(points: list[Any], shape_type: str, number: int) -> list[float]:
    if len(points) < 2 or any(not isinstance(point, list) or len(point) != 2 for point in points):
        raise ValueError(f"shape {number} needs at least two points, each as [x, y]")
    coordinates = [parse_number(value) for point in points for value in point]
    if shape_type != "circle":
        return coordinates
    x, y = coordinates[:2]
    radius = math.dist((x, y), coordinates[2:4])
    return [x - radius, y - radius, x + radius, y + radius]
