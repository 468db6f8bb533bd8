"""The scans of the last large dataset that was checked or split, in the user's cache directory.

Scans are found by the digest of an image's bytes, so an entry cannot be stale.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.data.loading.saved_scans import load_scans, save_scans
from weedet_mm.data.structures import AnnotatedDataset

MIN_CACHED_IMAGES = 200  # fewer are scanned in a second, and should not evict a large dataset
MAX_CACHED_IMAGES = 50_000  # 365 MB, on disk and in memory while it is written


def load_cached_scans() -> dict[str, ImageScan]:
    """Return the cached scans, by digest."""
    return load_scans(_get_cache_directory())


def update_scan_cache(dataset: AnnotatedDataset, cached_scans: Mapping[str, ImageScan]) -> None:
    """Replace the cache with `dataset`'s scans, unless `cached_scans` has them all."""
    scans = [image.scanned for image in dataset.images]
    is_outdated = any(scan.digest not in cached_scans for scan in scans)
    if is_outdated and MIN_CACHED_IMAGES <= len(scans) <= MAX_CACHED_IMAGES:
        with suppress(OSError):  # a read-only or full disk only makes the next command slower
            save_scans(scans, _get_cache_directory())


def _get_cache_directory() -> Path:
    return user_cache_path("weedet_mm") / "scans"
