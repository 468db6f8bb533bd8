"""Which images of a split a model has seen in training, wherever they have moved since."""

from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from weedet_mm.data.loading.image_scan import ImageScan, scan_images
from weedet_mm.data.splitting.scenes import find_leaks
from weedet_mm.data.splitting.split_record import (
    DIGEST_LENGTH,
    HASH_GRID,
    ImageIdentity,
    SplitRecord,
    compute_perceptual_hash,
    get_short_digest,
)
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord

# Of 144 bits. Resized copies of field images differ in up to 6, and other scenes in 38 or more.
MAX_HASH_DISTANCE = 20
HASH_BATCH_SIZE = 256  # held-out images compared at once, which bounds the distance matrix


def find_trained_images(
    dataset: AnnotatedDataset, split: str, record: SplitRecord, saved_scans: Mapping[str, ImageScan]
) -> set[Path]:
    """Return the images of `split` that share a scene with one of `record.trained_images`.

    A trained image's fingerprint comes from `dataset`, from `saved_scans`, or from its recorded
    path. Without one, only its identical, resized and recompressed copies are recognized.
    """
    images = dataset.split(split)
    present = {get_short_digest(image): image for image in (*dataset.images, *dataset.unused)}
    scans = {digest[:DIGEST_LENGTH]: scan for digest, scan in saved_scans.items()}
    absent = {
        identity: Path(record.root, identity.name)
        for identity in record.trained_images
        if identity.digest not in present
    }
    unscanned_paths = [path for key, path in absent.items() if key.digest not in scans]
    for scan in scan_images([*filter(Path.is_file, unscanned_paths)], None, [], {}).values():
        scans[scan.digest[:DIGEST_LENGTH]] = scan

    seen = [present[key.digest] for key in record.trained_images if key.digest in present]
    seen += [_build_image(absent[key], scans[key.digest]) for key in absent if key.digest in scans]
    hashed = [key for key in absent if key.digest not in scans and key.perceptual_hash]
    return {*find_leaks(images, seen, dataset.root), *_match_hashes(images, hashed)}


def _build_image(path: Path, scan: ImageScan) -> ImageRecord:
    no_boxes = (np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool))
    return ImageRecord(path, path.name, 0, scan.size, *no_boxes, scan=scan)


def _match_hashes(images: Sequence[ImageRecord], identities: Sequence[ImageIdentity]) -> list[Path]:
    if not identities:
        return []
    trained_signs = _unpack_signs([identity.perceptual_hash for identity in identities])
    matches = []
    for batch in batched(images, HASH_BATCH_SIZE, strict=False):
        similarity = _unpack_signs([*map(compute_perceptual_hash, batch)]) @ trained_signs.T
        distances = (HASH_GRID**2 - similarity.max(axis=1)) / 2
        matches += [batch[i].path for i in np.flatnonzero(distances <= MAX_HASH_DISTANCE)]
    return matches


def _unpack_signs(hashes: Sequence[str]) -> np.ndarray:
    """Return a (len(hashes), 144) array of -1 and 1."""
    bits = np.unpackbits(np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8))
    return 2 * bits.reshape(len(hashes), -1).astype(np.float32) - 1
