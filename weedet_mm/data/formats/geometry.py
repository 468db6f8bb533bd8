"""The axis-aligned box, as x1, y1, x2, y2, that encloses each annotated shape."""

import math
from collections.abc import Sequence
from typing import Any

Corners = tuple[float, ...]


def compute_polygon_box(coordinates: Sequence[float]) -> Corners:
    """Return the box around `coordinates`, which alternate between x and y."""
    xs, ys = coordinates[::2], coordinates[1::2]
    nan_or_zero = 0 * sum(coordinates)  # min and max do not always propagate NaN
    return min(xs) + nan_or_zero, min(ys), max(xs), max(ys)


def compute_rotated_box(corners: Corners, degrees: float) -> Corners:
    """Return the box around the rectangle `corners` once it is rotated about its centre."""
    x1, y1, x2, y2 = corners
    cosine, sine = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
    width = (x2 - x1) * cosine + (y2 - y1) * sine
    height = (x2 - x1) * sine + (y2 - y1) * cosine
    doubled = x1 + x2 - width, y1 + y2 - height, x1 + x2 + width, y1 + y2 + height
    return tuple(round(value / 2, 6) for value in doubled)


def compute_mask_box(mask: dict[str, Any]) -> Corners | None:
    """Return the box around a COCO run-length encoded `mask`, or None if it is empty."""
    from faster_coco_eval.core import mask as mask_api

    height, width = map(int, mask["size"])
    counts = mask["counts"]
    if min(height, width) < 1 or height * width >= 2**32:
        raise ValueError(f"the mask's size is {mask['size']}")
    encoded = dict(size=[height, width], counts=counts)
    if not isinstance(counts, str):
        if min(counts) < 0 or sum(counts) != height * width:
            raise ValueError(f"the mask's counts do not cover its {width}x{height} pixels")
        encoded = mask_api.frPyObjects(encoded, height, width)
    x, y, box_width, box_height = map(float, mask_api.toBbox(encoded))
    return (x, y, x + box_width, y + box_height) if box_width and box_height else None
