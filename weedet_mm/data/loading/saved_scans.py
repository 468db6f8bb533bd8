"""A run saves its images' scans, so that a later leak check decodes only changed images."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.data.similarity.fingerprints import ANGLES, RINGS, THUMBNAIL_SIZE, Fingerprint
from weedet_mm.data.similarity.keypoints import KEYPOINT, MAX_KEYPOINTS
from weedet_mm.utils.fileio import atomic_open

# A change to `compute_fingerprint` or `decode_image` needs the next version.
SCANS_FILE_NAME = "scans_v2.npy"
SCANS_V1 = "scans_v1.npy"  # written by 0.3.0; it has no keypoints
RECORD_V1 = np.dtype(
    [
        ("digest", "S64"),
        ("size", "<i4", 2),
        ("orientation", "i1"),
        ("thumbnail", "i1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),
        ("rings", "i1", (RINGS, ANGLES)),
    ]
)
RECORD = np.dtype(
    [
        *RECORD_V1.descr,
        ("content_box", "<f8", 4),
        ("keypoint_count", "<i2"),
        ("keypoints", KEYPOINT, MAX_KEYPOINTS),
    ]
)
NO_KEYPOINTS = -1  # the `keypoint_count` of a scan from SCANS_V1; a uniform image has 0


def save_scans(scans: Iterable[ImageScan], directory: Path) -> None:
    """Write `scans` to `SCANS_FILE_NAME` in `directory`."""
    with atomic_open(directory / SCANS_FILE_NAME, "wb") as file:
        np.save(file, np.fromiter(map(_build_record, scans), RECORD))


def load_scans(directory: Path) -> dict[str, ImageScan]:
    """Return the scans of both versions, by digest. A missing or corrupt file contributes none."""
    records = [
        *_load_records(directory / SCANS_V1, RECORD_V1),
        *_load_records(directory / SCANS_FILE_NAME, RECORD),
    ]
    return {scan.digest: scan for scan in map(_build_scan, records)}


def _load_records(path: Path, dtype: np.dtype) -> Iterable[np.void]:
    try:
        # Mapping it checks the length that its header claims, before any memory is allocated.
        records = np.array(np.lib.format.open_memmap(path, "r"))
    except Exception:  # a corrupt header raises five exception types
        return []
    return records if records.dtype == dtype and records.ndim == 1 else []


def _build_record(scan: ImageScan) -> tuple:
    fingerprint = scan.fingerprint
    keypoints, keypoint_count = np.zeros(MAX_KEYPOINTS, KEYPOINT), NO_KEYPOINTS
    if fingerprint.keypoints is not None:
        keypoint_count = len(fingerprint.keypoints)
        keypoints[:keypoint_count] = fingerprint.keypoints
    parts = fingerprint.thumbnail, fingerprint.rings, fingerprint.content_box
    return scan.digest, scan.size, scan.orientation, *parts, keypoint_count, keypoints


def _build_scan(record: np.void) -> ImageScan:
    fingerprint = Fingerprint(record["thumbnail"], record["rings"])
    if record.dtype == RECORD and record["keypoint_count"] != NO_KEYPOINTS:
        fingerprint = replace(
            fingerprint,
            keypoints=record["keypoints"][: record["keypoint_count"]],
            content_box=tuple(record["content_box"].tolist()),
        )
    digest, size = record["digest"].decode("latin-1"), tuple(record["size"].tolist())
    return ImageScan(digest, size, int(record["orientation"]), fingerprint)
