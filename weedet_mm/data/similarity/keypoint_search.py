"""Finding the pairs of images that share keypoints, in time that is near-linear in their count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from weedet_mm.data.similarity.keypoints import (
    CODE_BITS,
    FLIP_X,
    FLIP_Y,
    KEYPOINT,
    POSITION_UNITS,
    TRANSPOSE,
    orient_array,
)

# Locality-sensitive hashing: each table groups the codes that agree on a random subset of bits.
# With 8% of bits wrong, a key of 24 bits survives in 14% of tables, and in one of 16 with 90%.
TABLE_COUNT = 16
KEY_BIT_RANGE = 36  # keys come from this many lowest frequencies, which are the most repeatable
SPARE_KEY_BITS = 4  # beyond log2 of the keypoint count; bits correlate, which costs about 3
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 over the golden ratio
# A code with more matches than twice the 7 versions of `weedet data expand` is not distinctive: it
# is on a caption, a chassis or a common leaf shape.
MAX_MATCHES = 14
BUCKET_WINDOW = 8  # following codes that each is compared with: one per flip and 90° rotation
MAX_DISTANCE = 13  # bits; 1 in 100,000 pairs of codes from unrelated real images are this close
MIN_VOTES = 2  # a blob is one vote. A line is two, since its bits are nearly independent
# Per image, among later images. A tile has 8 neighbours. Matches at equal positions are ranked
# separately, so that a caption cannot displace an overlap.
MAX_MOVED_CANDIDATES, MAX_UNMOVED_CANDIDATES = 8, 4
UNMOVED_TOLERANCE = 0.015  # of the image's size: two pixels of the largest pyramid level
MAX_CAPTION_SPAN = 0.25  # of the image's size: three lines of large text
BATCH_SIZE = 65_536  # keys or matches per step; voting takes about 250 bytes per match, or 16 MB


@dataclass(frozen=True, slots=True)
class Candidate:
    """Two images, and their matching keypoints. Coordinates are fractions of each content box."""

    first: int
    second: int
    orientation: int  # the flags that orient the first image as the second is
    is_unmoved: bool  # the keypoints are at equal positions, as in a copy of the whole image
    first_positions: np.ndarray  # (n, 2), after `orientation`
    second_positions: np.ndarray  # (n, 2)
    scales: np.ndarray  # (n, 2): each keypoint's size in the second image over that in the first


def _build_relative_orientations() -> np.ndarray:
    """Return the table whose entry [a, b] is the orientation that, followed by b, equals a."""
    pattern, table = np.arange(4).reshape(2, 2), np.zeros((8, 8), np.int64)
    for first, second, relative in product(range(8), repeat=3):
        composed = orient_array(orient_array(pattern, relative), second)
        if np.array_equal(composed, orient_array(pattern, first)):
            table[first, second] = relative
    return table


_RELATIVE_ORIENTATIONS = _build_relative_orientations()


def find_candidates(keypoints_by_image: Sequence[np.ndarray]) -> Iterator[Candidate]:
    """Yield the pairs that are worth aligning, with `first` < `second`, ordered by `first`."""
    counts = [len(keypoints) for keypoints in keypoints_by_image]
    if np.count_nonzero(counts) < 2:
        return
    matches = _match_codes(np.concatenate([keypoints["code"] for keypoints in keypoints_by_image]))
    # Only now, to lower peak memory. As bytes, since NumPy compares structured dtypes slowly.
    keypoints = np.frombuffer(b"".join(keypoints_by_image), KEYPOINT)
    ends, match_counts = np.cumsum(counts), np.zeros(len(keypoints), np.int16)
    np.add.at(match_counts, matches.view(np.int32), np.int16(1))  # both halves of each match
    is_distinctive = match_counts <= MAX_MATCHES
    # Each batch has all matches of its first images.
    batch_images = ends.searchsorted(matches[BATCH_SIZE::BATCH_SIZE] >> 32, "right")
    bounds = matches.searchsorted(ends[batch_images] << 32).tolist()
    for start, end in pairwise([0, *bounds, len(matches)]):
        indices = np.array(np.divmod(matches[start:end], 1 << 32))
        images = ends.searchsorted(indices, "right")
        is_pair = (images[0] != images[1]) & is_distinctive[indices].all(axis=0)
        yield from _select_candidates(images[:, is_pair], keypoints[indices[:, is_pair]])


def _match_codes(codes: np.ndarray) -> np.ndarray:
    """Return pairs of indices of similar codes, as sorted values of `first << 32 | second`."""
    index_bits = len(codes).bit_length()
    rng, masks = np.random.default_rng(0), np.zeros(TABLE_COUNT, np.uint64)
    keys, matches = np.empty(len(codes), np.uint64), [np.zeros(0, np.int64)]
    for table in range(TABLE_COUNT):
        bits = rng.permutation(KEY_BIT_RANGE)[: index_bits + SPARE_KEY_BITS].tolist()
        masks[table] = sum(1 << (CODE_BITS - 1 - bit) for bit in bits)
        # The hash is in the high bits and the index in the low bits: `sort` outruns `argsort`.
        for start in range(0, len(codes), BATCH_SIZE):
            hashes = (codes[start : start + BATCH_SIZE] & masks[table]) * HASH_MULTIPLIER
            indices = np.arange(start, start + len(hashes), dtype=np.uint64)
            keys[start : start + BATCH_SIZE] = hashes >> index_bits << index_bits | indices
        keys.sort()
        for first, second in _find_collisions(keys, index_bits):
            differences = codes[first] ^ codes[second]
            similar = np.flatnonzero(np.bitwise_count(differences) <= MAX_DISTANCE)
            is_new = (differences[similar, None] & masks[:table]).all(axis=1)
            matches.append(first[similar[is_new]] << 32 | second[similar[is_new]])
    all_matches = np.concatenate(matches)
    all_matches.sort()
    return all_matches


def _find_collisions(keys: np.ndarray, index_bits: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of pairs of sorted `keys` that have equal hashes."""
    index_mask = np.uint64((1 << index_bits) - 1)
    starts = keys.searchsorted(keys[::BATCH_SIZE] & ~index_mask).tolist()  # between buckets
    for start, end in pairwise([*starts, len(keys)]):
        batch = keys[start:end]
        positions = np.flatnonzero((batch[1:] ^ batch[:-1]) <= index_mask)
        # A bucket of n keys is a run of n - 1 consecutive positions.
        run_starts = np.flatnonzero(np.diff(positions, prepend=-2) > 1)
        run_lengths = np.diff(run_starts, append=len(positions))
        remaining = np.repeat(run_starts + run_lengths, run_lengths) - np.arange(len(positions))
        # Smaller buckets remain, so that their codes are seen to exceed MAX_MATCHES.
        remaining[np.repeat(run_lengths > 2 * MAX_MATCHES, run_lengths)] = 0
        for offset in range(1, BUCKET_WINDOW + 1):
            firsts = positions[remaining >= offset]
            first, second = (batch[[firsts, firsts + offset]] & index_mask).view(np.int64)
            yield first, second


def _select_candidates(images: np.ndarray, keypoints: np.ndarray) -> Iterator[Candidate]:
    """Count the votes of matches. `images` and `keypoints` have shape (2, match)."""
    orientations = _RELATIVE_ORIENTATIONS[*keypoints["orientation"]]
    positions, sizes = keypoints["position"] / POSITION_UNITS, keypoints["size"].astype(float)
    is_flipped = orientations[:, None] & [FLIP_X, FLIP_Y] > 0
    positions[0, is_flipped] = 1 - positions[0, is_flipped]
    is_transposed = orientations & TRANSPOSE > 0
    for values in (positions[0], sizes[0]):
        values[is_transposed] = values[is_transposed, ::-1]
    is_unmoved = (abs(positions[0] - positions[1]) < UNMOVED_TOLERANCE).all(axis=1)
    # A single line suffices for tiles, but not at equal positions, where it may be a chassis.
    is_tile_line = keypoints["is_line"].all(axis=0) & ~is_unmoved

    # One integer per candidate: from the high bits, first, is_unmoved, second and orientation.
    rankings = images[0] << 1 | is_unmoved
    keys = rankings << 32 | images[1] << 3 | orientations
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    ends = np.append(starts[1:], len(keys))
    votes = np.add.reduceat(np.where(is_tile_line, MIN_VOTES, 1)[order], starts)
    # A copy of the whole image matches all over it, and a caption in one band.
    spans = np.maximum.reduceat(positions[1, order], starts)
    spans -= np.minimum.reduceat(positions[1, order], starts)
    is_caption = is_unmoved[order[starts]] & (spans < MAX_CAPTION_SPAN).any(axis=1)
    selected = np.flatnonzero((votes >= MIN_VOTES) & ~is_caption)
    selected = selected[np.lexsort((-votes[selected], rankings[order[starts[selected]]]))]
    rankings = rankings[order[starts[selected]]]
    limits = np.where(rankings & 1, MAX_UNMOVED_CANDIDATES, MAX_MOVED_CANDIDATES)
    scales = sizes[1] / sizes[0]
    for index in selected[np.arange(len(selected)) - rankings.searchsorted(rankings) < limits]:
        rows = order[starts[index] : ends[index]]
        yield Candidate(
            first=int(images[0, rows[0]]),
            second=int(images[1, rows[0]]),
            orientation=int(orientations[rows[0]]),
            is_unmoved=bool(is_unmoved[rows[0]]),
            first_positions=positions[0, rows],
            second_positions=positions[1, rows],
            scales=scales[rows],
        )
