"""Validating boxes against their image, and repairing those whose repair is unambiguous."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from weedet_mm.data.formats.common import RawAnnotations, RawBox
from weedet_mm.data.issues import DataIssue
from weedet_mm.runtime.images import TRANSPOSED_ORIENTATIONS, Size

EDGE_TOLERANCE = 0.5  # pixels past the edge that are not clipped, so metrics equal other tools'
MAX_OVERSHOOT = 0.1  # as a fraction of the image size; clipping more would be unreliable
CORNER_TOLERANCE = 1.5  # pixels by which one box may differ between two formats


def has_exif_clash(labels: RawAnnotations, size: Size, orientation: int) -> bool:
    """Return whether `labels` record the raw size of an image whose EXIF swaps its axes."""
    return orientation in TRANSPOSED_ORIENTATIONS and labels.size == size[::-1] != size


def infer_exif_frame(clashes: Iterable[tuple[RawAnnotations, Size]]) -> str | None:
    """Return "upright" or "stored" if the boxes fit only that orientation. Tools use either."""
    possible_frames = set()
    for labels, (width, height) in clashes:
        right, bottom = (max((box.corners[i] for box in labels.boxes), default=0) for i in (2, 3))
        frames = dict(upright=(width, height), stored=(height, width))
        fitting_frames = [
            name for name, size in frames.items() if right <= size[0] + 2 and bottom <= size[1] + 2
        ]
        if len(fitting_frames) == 1:
            possible_frames.update(fitting_frames)
    return possible_frames.pop() if len(possible_frames) == 1 else None


def validate_boxes(
    labels: RawAnnotations,
    size: Size,
    orientation: int,
    exif_frame: str | None,
    inferred_frame: str | None,
    issues: list[DataIssue],
) -> list[RawBox]:
    """Return the usable boxes, in the pixels of the EXIF-transposed image.

    Args:
        exif_frame: The user's setting.
        inferred_frame: The result of `infer_exif_frame` for the dataset.
    """

    def report_issue(kind: str, message: str, box: RawBox | None = None) -> None:
        location = f"{labels.name}: " if labels.name else ""
        location += f"annotation {box.annotation}: " if box and box.annotation is not None else ""
        issues.append(DataIssue(kind, labels.source, location + message, box.line if box else None))

    is_raw_frame = False
    if has_exif_clash(labels, size, orientation) and labels.boxes:
        message = f"the size is recorded as {size[1]}x{size[0]}, which EXIF rotates by 90 degrees"
        if (frame := exif_frame or inferred_frame) is None:
            report_issue("exif_in_doubt", message)
            return []
        report_issue("exif_clash", f"{message}; the boxes are read as drawn on the {frame} image")
        is_raw_frame = frame == "stored"
    elif labels.size is not None and not all(labels.size):
        report_issue("missing_size", f"no size is recorded; the image is {size[0]}x{size[1]}")
    elif labels.size is not None and labels.size != size and labels.boxes:
        recorded = f"{labels.size[0]:g}x{labels.size[1]:g}"
        report_issue("size_mismatch", f"recorded as {recorded}; the image is {size[0]}x{size[1]}")
        return []

    raw_size = size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size
    size_implies_frame = raw_size != size and labels.size in (size, raw_size)
    if orientation in range(2, 9) and labels.boxes and not size_implies_frame:
        if exif_frame is None and inferred_frame == "stored":
            message = f"the EXIF orientation is {orientation}, and other labels ignore theirs"
            report_issue("exif_in_doubt", message)
            return []
        is_raw_frame = exif_frame == "stored"

    limits = (raw_size if is_raw_frame else size) * 2
    scales = limits if labels.is_normalized else (1, 1, 1, 1)
    valid_boxes: list[RawBox] = []
    seen_keys: set[tuple] = set()
    for box in labels.boxes:
        corners = tuple(value * scale for value, scale in zip(box.corners, scales, strict=True))
        x1, y1, x2, y2 = corners
        if (x1 > x2 or y1 > y2) and labels.source.suffix.lower() == ".xml":
            report_issue("swapped_corners", "a minimum is above its maximum; they are swapped", box)
            x1, y1, x2, y2 = corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        if not math.isfinite(sum(corners)) or x1 > x2 or y1 > y2:
            report_issue("impossible_box", "the width or height is negative, or not a number", box)
            continue
        clipped = tuple(
            min(max(value, 0), limit) for value, limit in zip(corners, limits, strict=True)
        )
        overshoot = [abs(before - after) for before, after in zip(corners, clipped, strict=True)]
        is_far = any(
            distance > MAX_OVERSHOOT * limit
            for distance, limit in zip(overshoot, limits, strict=True)
        )
        has_centre_inside = 0 <= x1 + x2 <= 2 * limits[0] and 0 <= y1 + y2 <= 2 * limits[1]
        if is_far and not (box.is_rotated and has_centre_inside):
            hint = ". YOLO takes fractions from 0 to 1, not pixels" if labels.is_normalized else ""
            report_issue("impossible_box", f"the box extends far outside the image{hint}", box)
        elif not labels.is_normalized and 0 < x2 - x1 < 1 and 0 < y2 - y1 < 1 and max(corners) <= 1:
            report_issue("impossible_box", "the box is in fractions; this format takes pixels", box)
        elif clipped[0] == clipped[2] or clipped[1] == clipped[3]:
            report_issue("empty_box", "the box has no area in the image, and is dropped", box)
        else:
            if max(overshoot) > EDGE_TOLERANCE:
                report_issue("box_past_edge", f"{max(overshoot):.1f} px clipped at the edge", box)
                corners = clipped
            if (key := (box.name.casefold(), corners)) in seen_keys:
                report_issue("repeated_box", "the same box is given twice", box)
            seen_keys.add(key)
            transposed = _transpose_box(corners, size, orientation) if is_raw_frame else corners
            valid_boxes.append(replace(box, corners=transposed))
    return valid_boxes


def are_same_boxes(first: list[RawBox], second: list[RawBox]) -> bool:
    """Return whether two label files agree, apart from crowd regions, which only COCO has."""
    first, second = ([box for box in boxes if not box.crowd] for boxes in (first, second))
    if len(first) != len(second):
        return False
    corners = np.array([box.corners for box in second]).reshape(-1, 4)
    names = np.array([box.name.casefold() for box in second])
    return all(
        (
            abs(corners[names == box.name.casefold()] - box.corners).max(axis=1) <= CORNER_TOLERANCE
        ).any()
        for box in first
    )


def _transpose_box(corners: tuple[float, ...], size: Size, orientation: int) -> tuple[float, ...]:
    """Apply the EXIF `orientation`: 5 to 8 swap the axes, and all but 1 and 5 then flip."""
    x1, y1, x2, y2 = corners
    if orientation in TRANSPOSED_ORIENTATIONS:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if orientation in (2, 3, 6, 7):
        x1, x2 = size[0] - x2, size[0] - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = size[1] - y2, size[1] - y1
    return x1, y1, x2, y2
