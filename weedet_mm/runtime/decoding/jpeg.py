"""JPEG decoding that reports corrupt data. Pillow discards libjpeg's warnings about it."""

import io
import re

import numpy as np
import simplejpeg
from PIL import Image, ImageFile

END_OF_IMAGE, START_OF_SCAN = b"\xff\xd9", b"\xda"
HUFFMAN_TABLES, SEQUENTIAL_FRAMES = b"\xc4", {b"\xc0", b"\xc1"}
HUFFMAN_HEADER_BYTES = 17  # the table's class and index, then its code count for each length
AC_TABLE_CLASS, END_OF_BLOCK = 1, 0
SEGMENT_HEADER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
# libjpeg's warnings (jerror.h) that mean lost pixels. Most others are about headers.
DATA_LOSS = re.compile("premature end of data|bad (Huffman|arithmetic) code|instead of RST")
EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
MAX_PADDING_BYTES = 32  # webcams leave a few unused bytes before a marker
ZERO_RUN = bytes(256)  # half a disk sector


def load_jpeg(header: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    """Decode `data` to RGB at the size of `header`, the same file as Pillow opened and drafted it.

    Raises:
        ValueError: Part of the image is lost. A missing end-of-image marker alone loses nothing.
    """
    try:
        return _decode_strictly(header, data)
    except ValueError as error:
        warning = str(error)
    if "Premature end of JPEG file" in warning:
        data += END_OF_IMAGE
        try:
            return _decode_strictly(header, data)
        except ValueError as error:
            warning = str(error)
    if _has_lost_data(warning, data):
        raise ValueError(f"its data is corrupt or truncated ({warning})")
    return _decode_leniently(header, data)


def _decode_strictly(header: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    array = simplejpeg.decode_jpeg(
        data,
        "CMYK" if header.mode == "CMYK" else "RGB",
        min_height=header.height,
        min_width=header.width,
    )
    if _has_zeroed_sector(data):
        raise ValueError("a run of zero bytes")
    # Pillow knows which CMYK files are inverted. An image of a few pixels can fit two scales.
    if header.mode == "CMYK" or max(header.size) <= 8:
        return _decode_leniently(header, data)
    return array


def _decode_leniently(header: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    if image.size != header.size:  # a scaled size is rounded up, and `draft` rounds down
        image.draft("RGB", (max(header.width - 1, 1), max(header.height - 1, 1)))
    return np.asarray(image.convert("RGB"))


def _has_lost_data(warning: str, data: bytes) -> bool:
    """libjpeg gives only its first warning, so the scan is also searched for zeroed sectors."""
    if DATA_LOSS.search(warning):
        return True
    start, stop = _locate_scan(data)[1:]
    if match := EXTRANEOUS_BYTES.search(warning):
        unused_count = int(match[1])
        stop -= unused_count
        if unused_count > MAX_PADDING_BYTES and any(data[stop : stop + unused_count]):
            return True
    return data.find(ZERO_RUN, start, stop) >= 0


def _has_zeroed_sector(data: bytes) -> bool:
    """Zeros are valid Huffman codes, so libjpeg often decodes them with no warning.

    An encoder writes a long run of them only for a flat area, and only if the file is progressive
    or the first code of each AC Huffman table means end-of-block.
    """
    if ZERO_RUN not in data:
        return False
    segments, start, stop = _locate_scan(data)
    if not segments.keys() & SEQUENTIAL_FRAMES:
        return False
    tables = segments.get(HUFFMAN_TABLES, b"")
    first_ac_symbols = set()
    while len(tables) > HUFFMAN_HEADER_BYTES:
        if tables[0] >> 4 == AC_TABLE_CLASS:
            first_ac_symbols.add(tables[HUFFMAN_HEADER_BYTES])
        tables = tables[HUFFMAN_HEADER_BYTES + sum(tables[1:HUFFMAN_HEADER_BYTES]) :]
    return first_ac_symbols != {END_OF_BLOCK} and data.find(ZERO_RUN, start, stop) >= 0


def _locate_scan(data: bytes) -> tuple[dict[bytes, bytes], int, int]:
    """Return the header's segments by marker, and the start and stop offsets of the coded data."""
    segments: dict[bytes, bytes] = {}
    position = 0
    while START_OF_SCAN not in segments and (match := SEGMENT_HEADER.search(data, position)):
        position = match.start(2) + max(int.from_bytes(match[2]), 2)
        segments[match[1]] = segments.get(match[1], b"") + data[match.end() : position]
    stop = data.find(END_OF_IMAGE, position)
    return segments, position, len(data) if stop < 0 else stop
