"""The links between images. Both scene grouping and leak checks are built on `find_links`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
import scipy  # imports its submodules lazily

from weedet_mm.data.similarity import fingerprints
from weedet_mm.data.similarity.alignment import is_overlapping
from weedet_mm.data.similarity.fingerprints import Fingerprint
from weedet_mm.data.similarity.image_names import (
    Position,
    Series,
    argsort_by_name,
    find_named_series,
    find_numbered_runs,
)
from weedet_mm.data.similarity.keypoint_search import find_candidates
from weedet_mm.data.similarity.ring_search import find_rotated_duplicates
from weedet_mm.data.structures import ImageRecord
from weedet_mm.utils.threads import map_in_threads

NEIGHBOUR_COUNT = 8  # following images that are compared; 7 versions of a frame may lie in between
FRAME_BATCH_SIZE = 64  # their spectra take 1 MB, which fits a processor's cache
MAX_RUN_FRACTION = 0.1  # a longer run is more likely a dataset numbered in order than one pass
MOVING_CAMERA_FRACTION = 0.2  # of consecutive images overlap: about half in passes, 0 in stills
# A 20-megapixel image makes 77 tiles at a stride of 512 pixels. A source with more than this is an
# orthomosaic, which can be cut into blocks as a video can.
MAX_SOURCE_TILES = 100
NEIGHBOUR_RADIUS = 1.9  # median steps: omitting one frame or tile leaves a gap of 2


class LinkKind(Enum):
    """The evidence that images show one scene."""

    IDENTICAL = auto()  # equal bytes
    COPY = auto()  # the whole image, transformed
    OVERLAP = auto()  # a common area: crops, overlapping tiles and frames
    SOURCE = auto()  # by name: tiles or augmentations of one image
    NEIGHBOUR = auto()  # by name: consecutive frames, or adjacent tiles of an orthomosaic
    SEQUENCE = auto()  # by name: one video, pass or orthomosaic. One scene, but not itself a leak


class Link(NamedTuple):
    """Images that show one scene, by their indices in the searched sequence."""

    kind: LinkKind
    indices: Sequence[int]  # two or more images, each of which is linked to all the others


def find_links(
    images: Sequence[ImageRecord], root: Path, is_needed: Callable[[Link], bool]
) -> Iterator[Link]:
    """Yield the links between `images`, which do not depend on their order. No file is opened.

    Args:
        is_needed: Called before each costly verification; False skips that link. It may depend on
            the links yielded so far.
    """
    order = argsort_by_name(images, root)
    sorted_images = [images[index] for index in order]

    def restore_indices(link: Link) -> Link:
        return Link(link.kind, [order[index] for index in link.indices])

    def find_sorted_links() -> Iterator[Link]:
        yield from find_content_links(sorted_images, lambda link: is_needed(restore_indices(link)))
        overlaps = _find_frame_overlaps(get_fingerprints(sorted_images))
        yield from (Link(LinkKind.OVERLAP, pair) for pair in overlaps)
        passes = _select_passes(find_numbered_runs(sorted_images, root), overlaps, len(images))
        for series in [*find_named_series(sorted_images, root), *passes]:
            yield from _link_series(series, sorted_images)

    return map(restore_indices, find_sorted_links())


def find_content_links(
    images: Sequence[ImageRecord], is_needed: Callable[[Link], bool]
) -> Iterator[Link]:
    """Yield the links that do not depend on names. `is_needed` is as for `find_links`."""
    indices_by_digest = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_digest[image.scanned.digest].append(index)
    groups = list(indices_by_digest.values())
    yield from (Link(LinkKind.IDENTICAL, group) for group in groups if len(group) > 1)
    distinct = get_fingerprints([images[group[0]] for group in groups])
    for first, second in find_rotated_duplicates(distinct):
        yield Link(LinkKind.COPY, groups[first] + groups[second])
    for candidate in find_candidates(list(map(fingerprints.get_keypoints, distinct))):
        first, second = candidate.first, candidate.second
        kind = LinkKind.COPY if candidate.is_unmoved else LinkKind.OVERLAP
        link = Link(kind, groups[first] + groups[second])
        if is_needed(link) and is_overlapping(candidate, distinct[first], distinct[second]):
            yield link


def get_fingerprints(images: Sequence[ImageRecord]) -> list[Fingerprint]:
    """Return the fingerprint of each scanned image."""
    return [image.scanned.fingerprint for image in images]


def _find_frame_overlaps(frames: Sequence[Fingerprint]) -> list[tuple[int, int]]:
    """Compare each frame with the next NEIGHBOUR_COUNT, which tolerates blur and parallax."""

    def compare_batch(start: int) -> list[tuple[int, int]]:
        end = start + FRAME_BATCH_SIZE + NEIGHBOUR_COUNT
        phases = fingerprints.compute_phases(frames[start:end])
        pairs = []
        for step in range(1, min(NEIGHBOUR_COUNT + 1, len(phases))):
            following = phases[step : step + FRAME_BATCH_SIZE]
            is_overlap = fingerprints.are_overlapping(phases[: len(following)], following)
            pairs += [(i, i + step) for i in (start + np.flatnonzero(is_overlap)).tolist()]
        return pairs

    return [*chain(*map_in_threads(compare_batch, range(0, len(frames), FRAME_BATCH_SIZE)))]


def _select_passes(
    runs: Sequence[Series], overlaps: Sequence[tuple[int, int]], image_count: int
) -> list[Series]:
    """Return the short `runs`, if enough of their steps overlap to indicate a moving camera.

    Between two of its frames it may have rotated or moved too far for an overlap to be detected.
    """
    short_runs = [run for run in runs if len(run.indices) <= MAX_RUN_FRACTION * image_count]
    steps = {step for run in short_runs for step in pairwise(run.indices)}
    is_moving = len(steps.intersection(overlaps)) > MOVING_CAMERA_FRACTION * len(steps)
    return short_runs if is_moving else []


def _link_series(series: Series, images: Sequence[ImageRecord]) -> Iterator[Link]:
    yield Link(LinkKind.SEQUENCE, series.indices)
    if _has_reused_names([images[index] for index in series.indices]):
        return
    indices_by_position: dict[Position, list[int]] = defaultdict(list)
    for index, position in zip(series.indices, series.positions, strict=True):
        indices_by_position[position].append(index)
    if not series.is_temporal and len(indices_by_position) <= MAX_SOURCE_TILES:
        yield Link(LinkKind.SOURCE, series.indices)
        return
    dimension = max(map(len, indices_by_position))
    positions = [position for position in indices_by_position if len(position) == dimension]
    for first, second in _find_adjacent_positions(positions):
        yield Link(LinkKind.NEIGHBOUR, indices_by_position[first] + indices_by_position[second])


def _has_reused_names(images: Sequence[ImageRecord]) -> bool:
    """Whether one name has different content in two directories, so names do not identify it.

    For example, `train/frame_1.jpg` and `test/frame_1.jpg` come from two videos.
    """
    first_by_name: dict[str, ImageRecord] = {}
    for image in images:
        first = first_by_name.setdefault(image.path.name, image)
        if first.scanned.digest != image.scanned.digest and first.path != image.path:
            return True
    return False


def _find_adjacent_positions(positions: Sequence[Position]) -> list[tuple[Position, Position]]:
    steps = [
        median_low([second - first for first, second in pairwise(sorted(set(values)))] or [1])
        for values in zip(*positions, strict=True)
    ]
    tree = scipy.spatial.KDTree(np.array(positions, float) / np.array(steps, float))
    pairs = sorted(tree.query_pairs(NEIGHBOUR_RADIUS, p=np.inf))
    return [(positions[first], positions[second]) for first, second in pairs]
