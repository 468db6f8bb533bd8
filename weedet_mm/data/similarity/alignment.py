"""Verifying a candidate pair: its keypoints align the thumbnails, which must then correlate."""

import cv2
import numpy as np

from weedet_mm.data.similarity.fingerprints import THUMBNAIL_SIZE, Fingerprint
from weedet_mm.data.similarity.keypoint_search import MIN_VOTES, UNMOVED_TOLERANCE, Candidate
from weedet_mm.data.similarity.keypoints import MAX_SCALE_ERROR, orient_array

# The scale that keypoint sizes give is within one pyramid level of the true scale.
SCALE_TOLERANCE = MAX_SCALE_ERROR**2 - 1
# That scale's weight in the fit: the variance of a position, 0.004 ** 2, over a scale's, 0.09 ** 2.
SCALE_PRIOR_WEIGHT = 0.002
MIN_OVERLAP_WIDTH = 3  # thumbnail pixels, or 5% of an image: the minimum that has texture across it
MIN_OVERLAP_AREA = MIN_OVERLAP_WIDTH * THUMBNAIL_SIZE * 3 // 4  # most of one such strip
# A band-pass filter, in thumbnail pixels. Finer detail is aliased; coarser detail, such as crop
# rows, also correlates in unrelated images.
BAND_SIGMAS = 0.7, 2.0
CELL_AREA = 48  # pixels: gives MIN_OVERLAP_AREA three cells
# Three quarters of the overlap's cells must correlate this well, which a caption or a chassis
# cannot bring about. Real crops and tiles reach about 0.9, and unrelated images 0.3.
MIN_CORRELATION = 0.5
# One similar plant can fill an overlap of fewer cells, such as a corner, and reach 0.6.
MIN_CELL_COUNT, MIN_SMALL_CORRELATION = 8, 0.7
MAX_STRIP_FRACTION = 0.5  # of an image's area; a smaller overlap could lie wholly on a chassis


def is_overlapping(candidate: Candidate, first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether the images show the same content wherever `candidate` makes them overlap."""
    if (transform := _fit_transform(candidate)) is None:
        return False
    scale, offset = transform
    # Boxes have shape (corner, axis), in fractions of each image's content.
    second_box = np.array([offset, offset + scale]).clip(0, 1)
    first_box = (second_box - offset) / scale
    first_thumbnail, second_thumbnail = _crop_padding(first), _crop_padding(second)
    oriented_thumbnail = orient_array(first_thumbnail, candidate.orientation)
    size = np.minimum(
        (first_box[1] - first_box[0]) * oriented_thumbnail.shape[::-1],
        (second_box[1] - second_box[0]) * second_thumbnail.shape[::-1],
    )
    size = np.rint(size).astype(int)
    if size.min() < MIN_OVERLAP_WIDTH or size.prod() < MIN_OVERLAP_AREA:
        return False
    second_patch = _sample_patch(second_thumbnail, second_box, size)
    if not _is_correlated(_sample_patch(oriented_thumbnail, first_box, size), second_patch):
        return False
    if (second_box[1] - second_box[0]).prod() > MAX_STRIP_FRACTION:
        return True
    # A strip that both images also have at the same position is fixed to the camera.
    return not _is_correlated(_sample_patch(first_thumbnail, second_box, size), second_patch)


def _fit_transform(candidate: Candidate) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the per-axis scale and offset that map most first positions to second positions."""
    source, target = candidate.first_positions, candidate.second_positions
    prior_scale = np.sort(candidate.scales, axis=0)[len(source) // 2]
    offsets = target - prior_scale * source
    tolerances = UNMOVED_TOLERANCE + SCALE_TOLERANCE * abs(target - target[:, None])
    agreements = (abs(offsets - offsets[:, None]) < tolerances).all(axis=2)
    is_inlier = agreements[agreements.sum(axis=1).argmax()]
    if is_inlier.sum() < min(MIN_VOTES, len(source)):
        return None
    source, target = source[is_inlier], target[is_inlier]
    centre = source.mean(axis=0)
    deviations = source - centre
    # Ridge regression, because keypoints in a narrow strip say little of the scale across it.
    covariance = (deviations * target).sum(axis=0) + SCALE_PRIOR_WEIGHT * prior_scale
    scale = covariance / ((deviations**2).sum(axis=0) + SCALE_PRIOR_WEIGHT)
    return (scale, target.mean(axis=0) - scale * centre) if scale.min() > 0 else None


def _crop_padding(fingerprint: Fingerprint) -> np.ndarray:
    x1, y1, x2, y2 = (round(THUMBNAIL_SIZE * fraction) for fraction in fingerprint.content_box)
    return fingerprint.thumbnail[y1:y2, x1:x2]


def _sample_patch(thumbnail: np.ndarray, box: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Resample `box` of `thumbnail` to `size` (width, height), and band-pass filter it."""
    start, end = box * thumbnail.shape[::-1]
    step = (end - start) / size
    sigma_x, sigma_y = (BAND_SIGMAS[0] * step).tolist()
    smooth = cv2.GaussianBlur(thumbnail.astype(np.float32, "C"), (0, 0), sigma_x, sigmaY=sigma_y)
    x, y = start + step / 2 - 0.5
    patch = cv2.warpAffine(
        smooth,
        np.array([[step[0], 0, x], [0, step[1], y]]),
        size.tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return patch - cv2.GaussianBlur(patch, (9, 9), BAND_SIGMAS[1])


def _is_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    cell_size = max(CELL_AREA**0.5, CELL_AREA / min(first.shape))
    grid_size = [max(1, int(length / cell_size)) for length in first.shape[::-1]]
    products = cv2.merge([first * second, first * first, second * second])
    moments = cv2.resize(products, grid_size, interpolation=cv2.INTER_AREA).reshape(-1, 3)
    correlations = moments[:, 0] / np.sqrt(moments[:, 1] * moments[:, 2] + 1e-3)
    threshold = MIN_CORRELATION if len(moments) >= MIN_CELL_COUNT else MIN_SMALL_CORRELATION
    return bool(np.sort(correlations)[len(correlations) // 4] > threshold)
