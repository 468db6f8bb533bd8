"""Marking pseudo-labels inside their own files, so that the mark survives copying but not editing.

The mark is a checksum of the boxes. An annotation tool drops it on saving, and any other edit makes
it invalid. YOLO text has no field for it, so there it is stored in insignificant decimal places.
"""

import re
import zlib
from collections.abc import Iterable, Sequence

from weedet_mm.data.formats.common import RawBox
from weedet_mm.utils.text import normalize_name

MARKER_KEY = "weedet_pseudo_label"  # an attribute of VOC's root, and a key of a COCO image
# A row with 8 decimals; its width is followed by a class name code, and its height by the checksum.
MARKED_YOLO_ROW = re.compile(r"((\d+) \S+ \S+ \d\.\d{8})(\d{4})( \d\.\d{8})(\d{8})")


def compute_box_checksum(boxes: Iterable[RawBox]) -> str:
    """Return 8 decimal digits that depend on each box's class name and corners."""
    rows = [(normalize_name(box.name), *map(float, box.corners)) for box in boxes]
    return _compute_digits(rows, 8)


def compute_name_code(class_name: str) -> str:
    """Return 4 decimal digits, by which a class list that was rewritten is detected."""
    return _compute_digits(normalize_name(class_name).casefold(), 4)


def mark_yolo_rows(rows: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Mark `rows`, whose coordinates have 8 decimals. `class_names` has one name per row."""
    checksum = _compute_digits(list(rows), 8)
    parts = (row.rpartition(" ") for row in rows)
    return [
        f"{start}{compute_name_code(name)} {height}{checksum}"
        for (start, _, height), name in zip(parts, class_names, strict=True)
    ]


def read_yolo_marks(rows: Sequence[str]) -> dict[int, str]:
    """Return the name code of each class index in `rows`, or nothing unless they are unedited."""
    matches = [match for row in rows if (match := MARKED_YOLO_ROW.fullmatch(row))]
    checksum = _compute_digits([match[1] + match[4] for match in matches], 8)
    if len(matches) != len(rows) or any(match[5] != checksum for match in matches):
        return {}
    return {int(match[2]): match[3] for match in matches}


def _compute_digits(value: object, digit_count: int) -> str:
    return f"{zlib.crc32(ascii(value).encode()) % 10**digit_count:0{digit_count}}"
