"""Unvalidated annotations, and the text parsing that all formats share."""

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weedet_mm.data.issues import AnnotationParseError, TextDecodeError

MAX_LABEL_MB = 16
MAX_LIST_MB = 512  # a COCO file or a split list, which covers a whole dataset


@dataclass(slots=True)
class RawBox:
    """A box as its label file specifies it: in pixels, or for YOLO in fractions of the image."""

    name: str
    corners: tuple[float, ...]  # x1, y1, x2, y2
    line: int | None = None
    annotation: object = None  # a COCO id, since those files are often one line
    crowd: bool = False
    is_cvat_mask: bool = False
    is_rotated: bool = False  # the box encloses a rotated shape, so it may exceed the image
    vertex_count: int = 0  # of a YOLO polygon


@dataclass(slots=True)
class RawAnnotations:
    """The annotations of one image in the label file `source`."""

    source: Path
    boxes: list[RawBox] = field(default_factory=list)
    size: tuple[float, float] | None = None  # as recorded; None for a format that records none
    name: str | None = None  # COCO's `file_name`
    id: int | str | None = None
    has_pseudo_labels: bool = False  # `weedet predict` wrote them, and they are unedited
    is_normalized: bool = False  # the corners are fractions of the image, and not pixels
    # The description and the line of each object that has no box.
    boxless: list[tuple[str, int | None]] = field(default_factory=list)


def read_bytes(path: Path, limit_mb: int = MAX_LABEL_MB) -> bytes:
    """Return the content of `path`. Raise `AnnotationParseError` if it exceeds `limit_mb`."""
    try:
        if path.stat().st_size > limit_mb * 1e6:
            raise AnnotationParseError(f"larger than the limit of {limit_mb} MB")
        return path.read_bytes()
    except OSError as error:
        raise AnnotationParseError(error.strerror or str(error)) from error


def read_text(path: Path, limit_mb: int = MAX_LABEL_MB, encoding: str | None = None) -> str:
    """Return the text of `path`, decoded by `decode_text`."""
    return decode_text(read_bytes(path, limit_mb), encoding)


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Decode `data` as UTF-8 or as UTF-16 with a byte-order mark, or else as `encoding`."""
    for codec in filter(None, (_get_unicode_codec(data), encoding)):
        try:
            text = data.decode(codec).removeprefix("\ufeff")
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            continue
        if "\0" not in text:  # UTF-16 with no byte-order mark is often valid UTF-8
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    raise TextDecodeError(codec, line)


def decode_lossily(data: bytes) -> str:
    """Decode the ASCII characters of `data` at least, which suffice to identify its format."""
    return data.decode(_get_unicode_codec(data), "replace").replace("\0", "").removeprefix("\ufeff")


def _get_unicode_codec(data: bytes) -> str:
    return "UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"


def parse_json(text: str) -> Any:
    """Parse `text`, or raise `AnnotationParseError` with the line of the error."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise AnnotationParseError(f"not valid JSON: {error.msg}", error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise AnnotationParseError(f"not valid JSON: {error}") from error


def enumerate_lines(text: str) -> list[tuple[int, str]]:
    """Return the non-blank lines of `text`, stripped, each with its number from 1."""
    lines = ((number, line.strip()) for number, line in enumerate(text.splitlines(), 1))
    return [(number, line) for number, line in lines if line]


def parse_number(value: object) -> float:
    """Parse a coordinate. Those have no thousands separators, so a comma is a decimal point."""
    return float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]


def format_number(value: float, decimals: int) -> str:
    """Round `value` to `decimals` decimal places, and remove trailing zeros."""
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")
