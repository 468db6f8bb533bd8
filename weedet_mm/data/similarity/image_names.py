"""Parsing an image's origin from its file name: its Roboflow source, tiled image or video."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from weedet_mm.data.file_index import parse_directory
from weedet_mm.data.structures import ImageRecord
from weedet_mm.utils.text import casefold_name, compute_natural_key

# All patterns apply to a stem after `_normalize_stem`, which makes every separator one underscore.
ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp|heic|avif))?\.rf\.[0-9a-z]+")
TILE_NAMES = (
    re.compile(r"(.+?)(?:_tile)?_[xy]_?(\d+)_?[xy]_?(\d+)(?:_w\d+_h\d+)?"),
    re.compile(r"(.+?)(?:_tile)?_r(?:ow)?_?(\d+)_?c(?:ol)?_?(\d+)"),
    re.compile(r"(.+?)(?:_tile)?_c(?:ol)?_?(\d+)_?r(?:ow)?_?(\d+)"),
    re.compile(r"(.+?)_(?:tile|slice|chip)_?(\d+)(?:_(\d+))?"),
    re.compile(r"(.*\d)_patch_?(\d+)(?:_(\d+))?"),  # a numbered source, unlike `weed_patch_3`
)
DOTA_NAME = re.compile(r"(.+)__[\d.]+__(\d+)___(\d+)")  # before normalization
SAHI_NAME = re.compile(r"(.+)" + 4 * r"_(0|[1-9]\d*)")  # x1, y1, x2, y2
OFFSET_NAME = re.compile(r"(.+)_(\d+)_(\d+)")  # a tile only if its series forms a grid
VIDEO_FRAME = re.compile(r"(.*(?:frame|mp4|mov|avi))_?(\d+)")
NUMBERED_NAME = re.compile(r"(.*?)(\d+)\)?")  # before normalization
MIN_TILE_SIZE = 64  # pixels: above any month, day, hour or minute in a name
# A name with more digits than a date's 8, such as a timestamp, means one source in any directory.
MIN_UNIQUE_DIGITS = 9
MAX_SKIPPED_NUMBERS = 5  # within a run: a few images that were deleted or left unlabelled

Position = tuple[int, ...]


@dataclass
class Series:
    """Images with one named origin."""

    is_temporal: bool  # frames, of which only neighbours overlap; otherwise parts of one image
    indices: list[int] = field(default_factory=list)
    # For each index: a frame's number, a tile's coordinates, or () for the whole source.
    positions: list[Position] = field(default_factory=list)

    def append(self, index: int, position: Position) -> None:
        """Add the image at `index`, which lies at `position` in the series."""
        self.indices.append(index)
        self.positions.append(position)


def get_subdirectories(image: ImageRecord, root: Path) -> tuple[str, ...]:
    """Return the directories between `root` and `image`, except for those that name a split."""
    parent = image.path.parent
    return parse_directory(root, parent)[1] if parent.is_relative_to(root) else parent.parts


def argsort_by_name(images: Sequence[ImageRecord], root: Path) -> list[int]:
    """Return the indices of `images` by name, across the directories of different splits."""
    names = ["/".join([*get_subdirectories(image, root), image.path.stem]) for image in images]
    keys = [(compute_natural_key(name), str(images[i].path)) for i, name in enumerate(names)]
    return sorted(range(len(images)), key=keys.__getitem__)


def find_named_series(images: Sequence[ImageRecord], root: Path) -> list[Series]:
    """Return each source image and video that the names of several `images` refer to."""
    series_by_key: dict[tuple, Series] = {}
    offset_series: dict[tuple, Series] = defaultdict(lambda: Series(is_temporal=False))
    stem_keys = []
    for index, image in enumerate(images):
        directories, name = get_subdirectories(image, root), _normalize_stem(image.path.stem)
        stem_keys.append(_build_key(directories, name, False))
        origins = list(_parse_sources(name, image.size))
        name = origins[-1][0] if origins else name
        keys = [(_build_key(directories, source, False), position) for source, position in origins]
        if match := VIDEO_FRAME.match(name):
            keys.append((_build_key(directories, match[1], True), (int(match[2]),)))
        if match := OFFSET_NAME.fullmatch(name):
            key = _build_key(directories, match[1], False)
            offset_series[key].append(index, (int(match[2]), int(match[3])))
        for key, position in keys:
            series_by_key.setdefault(key, Series(is_temporal=key[0])).append(index, position)
    for key, grid in offset_series.items():
        if _is_tile_grid(grid.positions, images[grid.indices[0]].size):
            series = series_by_key.setdefault(key, Series(is_temporal=False))
            series.indices += grid.indices
            series.positions += grid.positions
    for index, key in enumerate(stem_keys):  # the source image itself
        if key in series_by_key:
            series_by_key[key].append(index, ())
    return [series for series in series_by_key.values() if len(series.indices) > 1]


def find_numbered_runs(images: Sequence[ImageRecord], root: Path) -> list[Series]:
    """Return the runs of nearly consecutive numbers in `images`, sorted by `argsort_by_name`."""
    runs: list[Series] = []
    last_prefix, last_number = None, 0
    for index, image in enumerate(images):
        if match := NUMBERED_NAME.fullmatch(image.path.stem):
            prefix, number = (get_subdirectories(image, root), match[1]), int(match[2])
            if prefix != last_prefix or number - last_number > MAX_SKIPPED_NUMBERS:
                runs.append(Series(is_temporal=True))
            runs[-1].append(index, (number,))
            last_prefix, last_number = prefix, number
    return [run for run in runs if len(run.indices) > 1]


def _normalize_stem(stem: str) -> str:
    """Unify case and separators, which Roboflow rewrites, and spell DOTA's offsets as x and y."""
    parts = DOTA_NAME.sub(r"\1_x\2_y\3", casefold_name(stem)).split(".rf.")
    return ".rf.".join(re.sub(r"[\W_]+", "_", part).strip("_") for part in parts)


def _build_key(directories: tuple[str, ...], name: str, is_temporal: bool) -> tuple:
    digit_count = sum(map(len, re.findall(r"[1-9]\d*", name)))
    return is_temporal, () if digit_count >= MIN_UNIQUE_DIGITS else directories, name


def _parse_sources(name: str, size: tuple[int, int]) -> Iterator[tuple[str, Position]]:
    """Strip one suffix after another, and yield each remaining name with the suffix's position."""
    position: Position
    if match := ROBOFLOW_NAME.fullmatch(name):
        source, position = match[1], ()
    elif match := _match_tile(name, size):
        source, position = match[1], tuple(int(text) for text in match.groups()[1:3] if text)
    else:
        return
    yield source, position
    yield from _parse_sources(source, size)


def _match_tile(name: str, size: tuple[int, int]) -> re.Match | None:
    if match := SAHI_NAME.fullmatch(name):
        x1, y1, x2, y2 = map(int, match.groups()[1:])
        # A square may have been resized since it was cut.
        if (x2 - x1, y2 - y1) == size or x2 - x1 == y2 - y1 >= MIN_TILE_SIZE:
            return match
    return next(filter(None, (pattern.fullmatch(name) for pattern in TILE_NAMES)), None)


def _is_tile_grid(positions: Sequence[Position], size: tuple[int, int]) -> bool:
    """Whether both numbers start at 0 and rise by a stride that tiles of `size` could have."""
    for values in zip(*positions, strict=True):
        strides = [second - first for first, second in pairwise(sorted({0, *values}))]
        if 0 not in values or not strides or not MIN_TILE_SIZE <= strides[0] <= 4 * max(size):
            return False
    return True
