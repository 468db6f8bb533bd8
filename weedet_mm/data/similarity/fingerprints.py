"""Fingerprints that identify an image's near-duplicates and the images that overlap it."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import scipy  # imports its submodules lazily

from weedet_mm.data.similarity.keypoints import detect_keypoints, find_content_box, orient_array

THUMBNAIL_SIZE = 64
WORKING_SIZE = 160
RINGS, ANGLES = 16, 64
HARMONICS = 24
OVERSAMPLING = 4  # of the correlation over angles
FILL_TOLERANCE = 5  # of 255 levels
CHUNK_SIZE = 512  # images per batch
# Fades a thumbnail's edges, which would otherwise line up in unrelated images.
_RAMP = np.pad(np.ones(THUMBNAIL_SIZE - 14, np.float32), 8, "linear_ramp")[1:-1]
TAPER = np.outer(_RAMP, _RAMP)
DISC_SIZE = 4 * RINGS  # pixels: leaves about 1.4 between rings
_RING_RADII = np.linspace(0.2, 0.88, RINGS)[:, None] * DISC_SIZE / 2
_RING_ANGLES = np.linspace(0, 2 * np.pi, ANGLES, endpoint=False)
_RING_X = ((DISC_SIZE - 1) / 2 + _RING_RADII * np.cos(_RING_ANGLES)).astype(np.float32)
_RING_Y = ((DISC_SIZE - 1) / 2 + _RING_RADII * np.sin(_RING_ANGLES)).astype(np.float32)

# On real images, copies mostly pass 0.9, lookalike rosettes reach 0.46, and most others 0.25.
COPY_CORRELATION, AMBIGUOUS_CORRELATION = 0.55, 0.3
# A watermark across the centre gives a lower quartile of up to 0.69, and copies about 0.95.
MIN_SECTOR_CORRELATION = 0.7
SECTOR_GRID = 2, 8  # radially and around: 64 samples each, for a standard error of about 0.15
# Of unrelated real images, about 1 pair in 10,000 passes 8; frames that overlap reach 10 to 60.
OVERLAP_PEAK = 8
# A caption, a chassis or a rotated copy's border is at the same position in unrelated images too.
UNMOVED_DISCOUNT = 4
# Of the unmoved peak. A watermark's nearly symmetric letters, flipped and shifted, reach 0.66.
MIN_SHIFTED_RATIO = 0.8

Box = tuple[float, float, float, float]  # x1, y1, x2, y2, as fractions of the width and height
FULL_BOX: Box = (0, 0, 1, 1)


@dataclass(frozen=True, eq=False, slots=True)
class Fingerprint:
    """An image's features. All encode only local contrast, which is robust to lighting."""

    thumbnail: np.ndarray  # (64, 64) int8: the whole image
    rings: np.ndarray  # (16, 64) int8: circles about its centre, along which a rotation slides
    keypoints: np.ndarray | None = None  # (n,) KEYPOINT; None if loaded from `scans_v1.npy`
    content_box: Box = FULL_BOX  # the part inside any padding, which `keypoints` refer to


def compute_fingerprint(preview: np.ndarray) -> Fingerprint:
    """Return the fingerprint of `preview`, a uint8 BGR image reduced to about WORKING_SIZE."""
    grey = cv2.cvtColor(preview, cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(grey, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    height, width = grey.shape
    x1, y1, x2, y2 = find_content_box(grey)
    content = grey[y1:y2, x1:x2]
    is_padded = content.size < grey.size
    return Fingerprint(
        _normalize_contrast(thumbnail.astype(np.float32), 3),
        _sample_rings(grey, _find_content_radius(preview)),
        detect_keypoints(content),
        (x1 / width, y1 / height, x2 / width, y2 / height) if is_padded else FULL_BOX,
    )


def get_keypoints(fingerprint: Fingerprint) -> np.ndarray:
    """Return the stored keypoints or, if there are none, the coarser ones of the thumbnail."""
    keypoints = fingerprint.keypoints
    return detect_keypoints(fingerprint.thumbnail) if keypoints is None else keypoints


def _normalize_contrast(grey: np.ndarray, radius: float) -> np.ndarray:
    """Return detail over its local RMS, as int8, so that no bright object outweighs the soil."""
    detail = grey - cv2.GaussianBlur(grey, (0, 0), radius)
    strength = np.sqrt(cv2.GaussianBlur(detail * detail, (0, 0), radius)) + 1
    return np.rint(32 * detail / strength).clip(-127, 127).astype(np.int8)


def _sample_rings(grey: np.ndarray, radius: float) -> np.ndarray:
    """Return (RINGS, ANGLES) int8 polar samples of local contrast, within `radius` pixels."""
    size, scale = DISC_SIZE, DISC_SIZE / radius
    y, x = (size - 0.5 - (length - 1) / 2 * scale for length in grey.shape)
    to_disc = np.array([[scale, 0, x], [0, scale, y]])
    disc = cv2.warpAffine(grey, to_disc, (2 * size, 2 * size), borderMode=cv2.BORDER_REPLICATE)
    disc = cv2.resize(disc, (size, size), interpolation=cv2.INTER_AREA).astype(np.float32)
    disc = _normalize_contrast(cv2.GaussianBlur(disc, (0, 0), 1.0), 2.5).astype(np.float32)
    return np.rint(cv2.remap(disc, _RING_X, _RING_Y, cv2.INTER_LINEAR)).astype(np.int8)


def _find_content_radius(image: np.ndarray) -> float:
    """Return the largest radius that excludes the corner fill of rotation or padding."""
    height, width = image.shape[:2]
    max_radius, indices = min(height, width) / 2, [0, 1, -2, -1]
    corners = image[np.ix_(indices, indices)].reshape(-1, 3) if max_radius > 2 else image[0]
    if np.ptp(corners, axis=0).max() > FILL_TOLERANCE:
        return max_radius
    fill = np.median(corners, axis=0)
    difference = np.abs(image - fill).max(axis=2)
    if difference.max() <= FILL_TOLERANCE:
        return max_radius
    # Halfway up the edge, since compression bleeds colour into the fill.
    is_content = difference > np.median(difference[difference > FILL_TOLERANCE]) / 2
    # The hull, because soil may locally match the fill.
    hull = cv2.convexHull(cv2.findNonZero(is_content.astype(np.uint8)))
    radius = cv2.pointPolygonTest(hull, ((width - 1) / 2, (height - 1) / 2), measureDist=True)
    return radius if 0.4 * max_radius < radius < 0.97 * max_radius else max_radius


def _compute_ring_spectra(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    """Return (image, ring, harmonic) Fourier series, scaled to an autocorrelation of 1."""
    rings = np.stack([fingerprint.rings for fingerprint in fingerprints]).astype(np.float32)
    rings -= rings.mean(axis=2, keepdims=True)
    return scipy.fft.rfft(rings / (np.linalg.norm(rings, axis=(1, 2), keepdims=True) + 1e-6))


def compute_descriptors(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    """Return one rotation- and flip-invariant unit vector per image, to shortlist duplicates."""
    features = np.empty((len(fingerprints), RINGS // 2, HARMONICS), np.float32)
    for start in range(0, len(fingerprints), CHUNK_SIZE):
        spectra = _compute_ring_spectra(fingerprints[start : start + CHUNK_SIZE])
        power = abs(spectra[..., 1 : HARMONICS + 1]) ** 2
        # Blurred, since a small shift moves power to the next ring and harmonic.
        smooth = scipy.ndimage.gaussian_filter(power, (0, 0.8, 0.5))
        features[start : start + CHUNK_SIZE] = smooth[:, ::2] ** 0.25
    for axis in (2, 1, 0):  # a component common to all harmonics, rings or images is uninformative
        features -= features.mean(axis=axis, keepdims=True)
    vectors = features.reshape(len(fingerprints), -1)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-6
    return vectors


def are_duplicates(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> np.ndarray:
    """Return, per pair, whether some rotation, with or without a flip, aligns the two images."""
    spectra, other_spectra = _compute_ring_spectra(first), _compute_ring_spectra(second)
    products = np.stack(
        [(spectra * other).sum(axis=1) for other in (other_spectra, other_spectra.conj())]
    )
    by_angle = OVERSAMPLING * scipy.fft.irfft(products, OVERSAMPLING * ANGLES)
    correlation = by_angle.max(axis=(0, 2))
    is_copy = correlation > COPY_CORRELATION
    if is_copy.any():
        aligned = _align_spectra(other_spectra[is_copy], by_angle[:, is_copy])
        is_copy[is_copy] = _correlate_sectors(spectra[is_copy], aligned) > MIN_SECTOR_CORRELATION
    # A copy that is also shifted aligns poorly about the centre, but well as a thumbnail.
    for index in np.flatnonzero(~is_copy & (correlation > AMBIGUOUS_CORRELATION)).tolist():
        is_copy[index] = _is_shifted_duplicate(first[index], second[index])
    return is_copy


def _is_shifted_duplicate(first: Fingerprint, second: Fingerprint) -> bool:
    oriented = np.stack([orient_array(first.thumbnail, orientation) for orientation in range(8)])
    spectra = _compute_unit_spectra(oriented), compute_phases([second])
    if not are_overlapping(*spectra).any():
        return False
    peaks = _correlate_phases(*spectra).reshape(len(oriented), -1)
    return bool(peaks[:, 1:].max() > MIN_SHIFTED_RATIO * peaks[:, 0].max())


def _align_spectra(spectra: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Flip and rotate ring `spectra` to maximize `correlations`, of shape (2, pair, angle)."""
    angle_count = correlations.shape[2]
    is_unflipped, angles = np.divmod(np.hstack(tuple(correlations)).argmax(axis=1), angle_count)
    flipped = np.where(is_unflipped[:, None, None], spectra, spectra.conj())
    revolutions = angles[:, None, None] / angle_count
    return flipped * np.exp(-2j * np.pi * revolutions * np.arange(spectra.shape[2]))


def _correlate_sectors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, per pair of aligned ring spectra, the lower quartile of its sectors' correlations."""
    rows, columns = SECTOR_GRID
    rings = scipy.fft.irfft([first, second]).reshape(
        2, -1, rows, RINGS // rows, columns, ANGLES // columns
    )
    products, *energies = np.sum([rings[0] * rings[1], *rings**2], axis=(3, 5))
    return np.quantile(products / np.sqrt(energies[0] * energies[1] + 1e-12), 0.25, axis=(1, 2))


def compute_phases(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    """Return the thumbnails' unit-magnitude spectra, of shape (image, 64, 33)."""
    return _compute_unit_spectra(np.stack([fingerprint.thumbnail for fingerprint in fingerprints]))


def _compute_unit_spectra(thumbnails: np.ndarray) -> np.ndarray:
    spectra = scipy.fft.rfft2(thumbnails * TAPER)
    return spectra / (abs(spectra) + 1e-6)


def _correlate_phases(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the correlation at every shift, scaled so that noise has a standard deviation of 1."""
    return THUMBNAIL_SIZE * scipy.fft.irfft2(first * second.conj())


def are_overlapping(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, per pair of `compute_phases` spectra, whether the fields of view overlap."""
    peaks = _correlate_phases(first, second)
    peaks[:, 0, 0] /= UNMOVED_DISCOUNT
    is_overlap = peaks.max(axis=(1, 2)) > OVERLAP_PEAK
    # A repeating watermark peaks at a shift and at its opposite; a moving camera at only one.
    peaks = peaks[is_overlap]
    opposite = np.roll(peaks[:, ::-1, ::-1], 1, axis=(1, 2))
    opposite[:, 0, 0] = 0
    is_overlap[is_overlap] = ((peaks > OVERLAP_PEAK) & (peaks > 2 * opposite)).any(axis=(1, 2))
    return is_overlap
