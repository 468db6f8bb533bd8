"""A TIFF's layout, read from its tags: Pillow and OpenCV drop extra pages and bands silently."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COLOUR_BAND_COUNTS = {0: 1, 1: 1, 3: 1, 5: 4}  # by PhotometricInterpretation; otherwise 3
ALPHA_SAMPLES = (1, 2)  # values of ExtraSamples
OVERVIEW_OR_MASK = 0b101  # bits of NewSubfileType
SAMPLE_TYPES = {1: "uint", 2: "int", 3: "float"}  # by SampleFormat
SEPARATE_PLANES = 2  # a value of PlanarConfiguration


@dataclass(frozen=True)
class TiffLayout:
    """The tags that determine how a TIFF is decoded."""

    size: tuple[int, int]  # width and height, before the orientation is applied
    bits_per_sample: int
    orientation: Any


def load_tiff_layout(file: IO[bytes]) -> TiffLayout:
    """Return the layout. Raise `ValueError` unless `file` is a single grey or colour image."""
    try:
        tags, *other_pages = _load_pages(file)
        page_count = 1 + sum(
            not page.get(Tag.NewSubfileType, 0) & OVERVIEW_OR_MASK for page in other_pages
        )
        if page_count > 1:
            raise ValueError(
                f"it has {page_count} pages or bands, expected 1. Save each page as its own file, "
                "or merge the red, green and blue bands into one RGB image"
            )
        bits_per_sample = max(tags.get(Tag.BitsPerSample, (1,)))
        _validate_bands(tags, bits_per_sample)
        size = (int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength]))
        return TiffLayout(size, int(bits_per_sample), tags.get(Tag.Orientation))
    except (LookupError, OverflowError, TypeError, struct.error) as error:
        raise ValueError("its TIFF header is corrupt") from error


def _load_pages(file: IO[bytes]) -> Iterator[ImageFileDirectory_v2]:
    file.seek(0)
    header = file.read(16)
    header = header if b"+" in header[:4] else header[:8]  # BigTIFF's is the longer
    offset, visited_offsets = ImageFileDirectory_v2(header).next, {0}
    while True:
        visited_offsets.add(offset)
        tags = ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        yield tags
        if (offset := tags.next) in visited_offsets:
            return


def _validate_bands(tags: ImageFileDirectory_v2, bits_per_sample: int) -> None:
    band_count = tags.get(Tag.SamplesPerPixel, 1)
    colour_count = COLOUR_BAND_COUNTS.get(tags.get(Tag.PhotometricInterpretation, 2), 3)
    # OpenCV writes RGBA with no ExtraSamples tag.
    has_alpha = tags.get(Tag.ExtraSamples, ALPHA_SAMPLES)[0] in ALPHA_SAMPLES
    if band_count > colour_count + has_alpha:
        raise ValueError(
            f"it has {band_count} bands, and they are not marked as grey, RGB or RGBA. Select "
            "red, green and blue, as in: gdal_translate -b 3 -b 2 -b 1 -co PHOTOMETRIC=RGB IN OUT"
        )
    is_planar = band_count > 1 and tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES
    if is_planar and bits_per_sample > 8:  # OpenCV would read the planes as interleaved pixels
        sample_type = SAMPLE_TYPES.get(tags.get(Tag.SampleFormat, (1,))[0], "")
        raise ValueError(
            f"its {sample_type}{bits_per_sample} bands are stored as separate planes. Interleave "
            "them, as in: gdal_translate -co INTERLEAVE=PIXEL IN OUT"
        )
