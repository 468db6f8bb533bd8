"""The single decoding pass over a dataset's images, to validate, fingerprint and cache them."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from weedet_mm.data.image_cache import ImageCache
from weedet_mm.data.issues import DataIssue
from weedet_mm.data.similarity.fingerprints import WORKING_SIZE, Fingerprint, compute_fingerprint
from weedet_mm.runtime.images import ImageDecodeError, Size, decode_image
from weedet_mm.utils.fileio import compute_file_digest
from weedet_mm.utils.threads import build_progress_bar, get_thread_count, map_in_threads

# Fingerprinting 8 images in a row is a quarter faster than alternating with the decoder, which
# evicts the processor's caches.
MAX_BATCH_SIZE = 8
HEAP_RESERVE_BYTES = 8_000_000  # a decoded image of up to 1280x960 pixels, at 3 + 4 bytes each


@dataclass(frozen=True, slots=True)
class ImageScan:
    """The metadata of one decoded image. `size` is EXIF-transposed; `orientation` is EXIF's."""

    digest: str  # of the file's bytes
    size: Size
    orientation: int
    fingerprint: Fingerprint


class _Preview(NamedTuple):
    digest: str
    size: Size
    orientation: int
    image: np.ndarray


@contextmanager
def _disable_opencv_threads() -> Generator[None]:
    """OpenCV's workers spin between calls, on cores that `map_in_threads` already occupies."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def scan_images(
    paths: Sequence[Path],
    cache: ImageCache | None,
    issues: list[DataIssue],
    cached_scans: Mapping[str, ImageScan],
) -> dict[Path, ImageScan]:
    """Return the scan of each readable image, and add the others to `issues`.

    An image is not decoded if `cached_scans` has a scan with keypoints for its digest.
    """

    def load_preview(path: Path) -> _Preview | ImageScan | DataIssue:
        try:
            digest = compute_file_digest(path) if cached_scans else None
            cached_scan = cached_scans.get(digest) if digest else None
            if cached_scan and cached_scan.fingerprint.keypoints is not None:
                return cached_scan
            decoded = decode_image(path)  # rejects an orthomosaic by its header, before hashing
            digest = digest or compute_file_digest(path)
        except OSError as error:
            return DataIssue("unreadable_photo", path, f"cannot be read: {error.strerror}")
        except ImageDecodeError as error:
            return DataIssue("unreadable_photo", path, error.cause)
        if cache is not None:
            cache.store_decoded(path, decoded)
        return _Preview(digest, decoded.size, decoded.orientation, decoded.preview(WORKING_SIZE))

    def scan_batch(batch: Sequence[Path]) -> list[ImageScan | DataIssue]:
        results = [load_preview(path) for path in batch]
        return [_build_scan(item) if isinstance(item, _Preview) else item for item in results]

    # Freeing a block makes glibc keep twice its size. Otherwise it returns each image's buffers to
    # the kernel, and the next image's page faults take a fifth of the scan's time.
    np.empty(HEAP_RESERVE_BYTES, np.uint8)
    batch_size = max(1, min(MAX_BATCH_SIZE, len(paths) // get_thread_count()))
    batches = list(batched(paths, batch_size, strict=False))
    results = chain.from_iterable(map_in_threads(scan_batch, batches))
    scans = {}
    with _disable_opencv_threads(), build_progress_bar("Reading images", len(paths)) as bar:
        for path, result in zip(paths, results, strict=True):
            bar.update()
            if isinstance(result, DataIssue):
                issues.append(result)
            else:
                scans[path] = result
    return scans


def _build_scan(preview: _Preview) -> ImageScan:
    fingerprint = compute_fingerprint(preview.image)
    return ImageScan(preview.digest, preview.size, preview.orientation, fingerprint)
