"""Local features that an image shares with its crops, stretched copies and overlapping tiles.

A keypoint is a blob in one level of an image pyramid, or a row or column near the image's edge.
Both are selected by content, so two images of one area select the same ones. A keypoint's code is
the signs of its low-frequency DCT coefficients, after the flips that make its slope canonical.
"""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

KEYPOINT = np.dtype(
    [
        ("code", "<u8"),
        ("position", "u1", 2),  # x and y, where POSITION_UNITS is the content's width or height
        ("size", "u1", 2),  # the width and height of PATCH_SIZE level pixels, in the same units
        ("orientation", "u1"),  # the sum of the flags below that made the code canonical
        ("is_line", "?"),
    ]
)
FLIP_X, FLIP_Y, TRANSPOSE = 1, 2, 4  # applied in this order
CODE_BITS = 64  # one uint64
POSITION_UNITS = 255  # the range of uint8

# Each level's geometric mean size in pixels, and its blob count. A code tolerates a scale error of
# about 9%, so the ratio between levels is 1.09 ** 2. The range covers crops down to half size.
LEVELS = ((104, 32), (87, 22), (74, 16), (62, 12), (52, 8), (44, 4))
# Square levels, which are the same whatever aspect ratio the image was stretched to.
STRETCHED_LEVELS = ((74, 16),)
MAX_SCALE_ERROR = 1.09  # as above; an image this close to square needs no STRETCHED_LEVELS
MAX_ASPECT_RATIO = 4  # leaves the smallest level 22 pixels high: two margins and some blobs
PATCH_SIZE = 13  # pixels of a level: at the largest level, it fits in tiles' usual 20% overlap
PATCH_SAMPLES = 10  # per axis: the CODE_BITS lowest frequencies reach 8 half periods
MARGIN = 7  # pixels: half of PATCH_SIZE, so that a patch lies within its level
BLOB_SIGMAS = 1.2, 1.6  # applied in turn, they give a difference of Gaussians of 1.2 and 2 pixels
MIN_BLOB_RESPONSE = 0.2  # grey levels; rounding to uint8 gives up to 0.1 in a flat area

# Tiles of one grid share whole rows or columns, even if their overlap is narrower than a patch.
LINE_LENGTH = 128  # pixels: twice CODE_BITS, so that aliasing spares the coded frequencies
LINE_BAND = 18  # pixels from each edge: two bands cover overlaps up to 25%, and blobs larger ones
MAX_LINES = 2 * LINE_BAND  # 4 bands, with an extremum of contrast in up to every second line

MAX_BILINEAR_REDUCTION = 1.2  # to LINE_LENGTH; beyond it, interpolation aliases fine soil texture
ANTIALIASING_SIGMA = 0.4  # output pixels: between a box filter's 0.29 and the usual 0.5

MAX_KEYPOINTS = sum(count for _, count in LEVELS + STRETCHED_LEVELS) + MAX_LINES
PADDING_TOLERANCE = 12  # grey levels: JPEG ringing in padding, after the preview's averaging
FLAT_TOLERANCE = 2  # grey levels: the outermost line of padding is far from that ringing


def _build_cosines(sample_count: int) -> np.ndarray:
    """Return the DCT-II basis, of shape (frequency, sample)."""
    indices = np.arange(sample_count)
    return np.cos(np.pi * np.outer(indices, indices + 0.5) / sample_count).astype(np.float32)


def _build_patch_basis() -> np.ndarray:
    """Return (sample, 2 + CODE_BITS): the x and y slopes, then the coded frequencies, ascending."""
    cosines = _build_cosines(PATCH_SAMPLES)
    frequencies = sorted(np.ndindex(cosines.shape), key=lambda pair: np.hypot(*pair))
    predictable = [(0, 0), (0, 2), (2, 0)]  # these signs only say whether the blob is bright
    coded = [pair for pair in frequencies if pair not in predictable][: 2 + CODE_BITS]
    return np.column_stack([np.outer(cosines[y], cosines[x]).ravel() for y, x in coded])


def orient_array(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the flags in `orientation` to a 2-D array."""
    array = array[:, ::-1] if orientation & FLIP_X else array
    array = array[::-1] if orientation & FLIP_Y else array
    return array.T if orientation & TRANSPOSE else array


_PEAK_WINDOW = np.ones((5, 5), np.uint8)
_PATCH_BASIS = _build_patch_basis()
_SAMPLE_INDICES = np.arange(PATCH_SAMPLES**2).reshape(PATCH_SAMPLES, PATCH_SAMPLES)
_SAMPLE_ORDERS = np.array([orient_array(_SAMPLE_INDICES, flags).ravel() for flags in range(8)])
_SAMPLE_Y, _SAMPLE_X = (
    np.indices(_SAMPLE_INDICES.shape, np.float32).reshape(2, -1) - (PATCH_SAMPLES - 1) / 2
) * (PATCH_SIZE / PATCH_SAMPLES)
# Amplitude falls with frequency, so these weights make each coded frequency count alike.
_LINE_WEIGHTS = np.arange(2 + CODE_BITS, dtype=np.float32)
_LINE_INDICES = np.tile(np.r_[:LINE_BAND, LINE_LENGTH - LINE_BAND : LINE_LENGTH], 2)
_HAS_NEIGHBOURS = _LINE_INDICES[2:] - _LINE_INDICES[:-2] == 2
# By whether the line is a column, is reversed along its length, and descends across it.
_LINE_ORIENTATIONS = np.array(
    [0, FLIP_Y, FLIP_X, FLIP_X + FLIP_Y, 0, FLIP_X, FLIP_Y, FLIP_X + FLIP_Y]
)
_LINE_ORIENTATIONS[4:] += TRANSPOSE


@dataclass(frozen=True)
class _Pyramid:
    """The layout of all levels in one array, so that each filter is called once per image."""

    sizes: np.ndarray  # (level, 2): width and height
    origins: np.ndarray  # (level, 2): x and y
    blob_counts: np.ndarray  # (level,)
    regions: list[tuple[slice, slice]]  # each level's rows and columns
    parents: list[int | None]  # the index of the level that each is resized from
    level_map: np.ndarray  # (height, width): the index of each pixel's level
    min_response: np.ndarray  # (height, width): infinite within MARGIN of a level's edge


def find_content_box(grey: np.ndarray) -> tuple[int, int, int, int]:
    """Return x1, y1, x2, y2 of the part of `grey` inside uniform padding, such as a letterbox's."""
    bounds = []
    for lines in (grey.T, grey):
        start, end = 0, len(lines)
        if min(np.ptp(lines[0]), np.ptp(lines[-1])) <= FLAT_TOLERANCE:
            textured = np.flatnonzero(np.ptp(lines, axis=1) > PADDING_TOLERANCE)
            if len(textured) > len(lines) / MAX_ASPECT_RATIO:
                start, end = int(textured[0]), int(textured[-1]) + 1
        bounds.append((start, end))
    (x1, x2), (y1, y2) = bounds
    return x1, y1, x2, y2


def detect_keypoints(content: np.ndarray) -> np.ndarray:
    """Return at most MAX_KEYPOINTS records of dtype KEYPOINT for a grey image with no padding."""
    content = content.astype(np.float32)
    if (reduction := np.sqrt(content.size) / LINE_LENGTH) > MAX_BILINEAR_REDUCTION:
        content = cv2.GaussianBlur(content, (0, 0), ANTIALIASING_SIGMA * reduction)
    blobs, lines = _detect_blobs(content), _detect_lines(content)
    coefficients, orientations, positions, sizes = map(
        np.concatenate, zip(blobs, lines, strict=True)
    )
    keypoints = np.zeros(len(coefficients), KEYPOINT)
    keypoints["code"] = np.packbits(coefficients > 0, axis=1).view(">u8")[:, 0]
    keypoints["position"] = POSITION_UNITS * positions + 0.5
    keypoints["size"] = POSITION_UNITS * sizes + 0.5
    keypoints["orientation"] = orientations
    keypoints["is_line"][len(blobs[0]) :] = True
    return keypoints


@lru_cache(maxsize=16)
def _build_pyramid(aspect_ratio: float) -> _Pyramid:
    stretch = np.sqrt(np.clip(aspect_ratio, 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO))
    levels = [(round(size * stretch), round(size / stretch), count) for size, count in LEVELS]
    if max(aspect_ratio, 1 / aspect_ratio) > MAX_SCALE_ERROR:
        levels += [(size, size, count) for size, count in STRETCHED_LEVELS]
    table = np.array(levels)
    # The first three levels form the upper row, and the others the lower row.
    origins = np.zeros((len(levels), 2), int)
    for row in (slice(3), slice(3, None)):
        origins[row, 0] = np.cumsum(table[row, 0]) - table[row, 0]
    origins[3:, 1] = table[0, 1]
    level_map = np.zeros((origins + table[:, :2]).max(axis=0)[::-1], np.uint8)
    min_response = np.full(level_map.shape, np.inf, np.float32)
    regions, parents = [], []
    for index, ((width, height, _), (x, y)) in enumerate(
        zip(levels, origins.tolist(), strict=True)
    ):
        regions.append((slice(y, y + height), slice(x, x + width)))
        level_map[regions[-1]] = index
        min_response[regions[-1]][MARGIN:-MARGIN, MARGIN:-MARGIN] = MIN_BLOB_RESPONSE
        # The smallest larger level, because bilinear interpolation aliases at larger ratios.
        larger = np.flatnonzero((table[:index, :2] > (width, height)).all(axis=1)).tolist()
        parents.append(max(larger, default=None))
    return _Pyramid(table[:, :2], origins, table[:, 2], regions, parents, level_map, min_response)


def _detect_blobs(content: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return DCT coefficients, orientations, and positions and sizes as fractions of `content`."""
    pyramid = _build_pyramid(content.shape[1] / content.shape[0])
    atlas = np.zeros(pyramid.level_map.shape, np.float32)
    for region, parent in zip(pyramid.regions, pyramid.parents, strict=True):
        source = content if parent is None else atlas[pyramid.regions[parent]]
        cv2.resize(source, atlas[region].shape[::-1], dst=atlas[region])
    smooth = cv2.GaussianBlur(atlas, (5, 5), BLOB_SIGMAS[0])
    response = cv2.GaussianBlur(smooth, (7, 7), BLOB_SIGMAS[1])
    cv2.absdiff(smooth, response, dst=response)
    cv2.max(cv2.dilate(response, _PEAK_WINDOW, dst=atlas), pyramid.min_response, dst=atlas)
    peaks = np.flatnonzero(response == atlas)
    levels = pyramid.level_map.take(peaks)
    order = np.argsort(256.0 * levels - response.take(peaks))  # responses are below 256
    levels = levels[order]
    is_strong = np.arange(len(peaks)) - levels.searchsorted(levels) < pyramid.blob_counts[levels]
    peaks, levels = peaks[order[is_strong]], levels[is_strong]

    stride = atlas.shape[1]
    centres = np.array([peaks % stride, peaks // stride], np.float32).T
    centres += _interpolate_peaks(response.ravel(), peaks[:, None], np.array([1, stride]))
    x, y = centres[:, :1] + _SAMPLE_X, centres[:, 1:] + _SAMPLE_Y
    patches = cv2.remap(smooth, x, y, cv2.INTER_LINEAR) if len(peaks) else np.empty_like(x)
    slope_x, slope_y = (patches @ _PATCH_BASIS[:, :2]).T
    orientations = FLIP_X * (slope_x < 0) + FLIP_Y * (slope_y < 0)
    orientations += TRANSPOSE * (abs(slope_y) > abs(slope_x))
    row_starts = PATCH_SAMPLES**2 * np.arange(len(patches))
    patches = patches.take(_SAMPLE_ORDERS[orientations] + row_starts[:, None])
    level_sizes = pyramid.sizes[levels]
    positions = (centres + 0.5 - pyramid.origins[levels]) / level_sizes
    # Row by row: one matrix product of this size starts BLAS threads, which then spin.
    coefficients = np.vecmat(patches, _PATCH_BASIS[:, 2:])
    return coefficients, orientations, positions, PATCH_SIZE / level_sizes


def _detect_lines(content: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the same as `_detect_blobs`, for the rows and columns at extrema of contrast."""
    square = cv2.GaussianBlur(cv2.resize(content, (LINE_LENGTH, LINE_LENGTH)), (3, 3), 0)
    bands = [square[:LINE_BAND], square[-LINE_BAND:]]
    bands += [square.T[:LINE_BAND], square.T[-LINE_BAND:]]
    spectra = cv2.dct(np.concatenate(bands), flags=cv2.DCT_ROWS)[:, : 2 + CODE_BITS]
    contrast = abs(spectra) @ _LINE_WEIGHTS
    is_peak = np.diff(np.diff(contrast) > 0)
    peaks = np.flatnonzero(is_peak & _HAS_NEIGHBOURS)[:MAX_LINES] + 1
    offsets = _interpolate_peaks(contrast, peaks, 1)
    slopes = spectra[peaks + 1] - spectra[peaks - 1]
    coefficients = spectra[peaks] + 0.5 * offsets[:, None] * slopes
    is_column, is_reversed = peaks >= 2 * LINE_BAND, coefficients[:, 1] < 0
    coefficients[is_reversed, 1::2] *= -1
    orientations = _LINE_ORIENTATIONS[4 * is_column + 2 * is_reversed + (slopes[:, 0] < 0)]
    across = (_LINE_INDICES[peaks] + offsets + 0.5) / LINE_LENGTH
    positions = np.where(is_column[:, None] == (True, False), across[:, None], 0.5)
    sizes = np.full_like(positions, PATCH_SIZE / LINE_LENGTH)
    return coefficients[:, 2:], orientations, positions, sizes


def _interpolate_peaks(values: np.ndarray, peaks: np.ndarray, step: np.ndarray | int) -> np.ndarray:
    """Return the offset of the vertex of a parabola through each peak and its two neighbours."""
    before, after = values[peaks - step], values[peaks + step]
    return 0.5 * (after - before) / (2 * values[peaks] - before - after + 1e-6)
