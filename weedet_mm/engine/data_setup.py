"""Loading the dataset that a config names, and identifying its content."""

import hashlib
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmengine import Config

from weedet_mm.checkpoint.provenance import Provenance
from weedet_mm.config.loader import wrap_config_errors
from weedet_mm.config.resolver import replace_settings
from weedet_mm.config.settings import Effect, select_settings
from weedet_mm.data.image_cache import ImageCache
from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.splitting.held_out import add_missing_splits
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.data.synthetic import get_default_field
from weedet_mm.errors import UserError

logger = logging.getLogger(__name__)


class LoadedData(NamedTuple):
    annotations: AnnotatedDataset
    cache: ImageCache  # holds the images that loading decoded


def load_data(
    cfg: Config,
    strict: bool = True,
    records: Sequence[SplitRecord] = (),
    cached_scans: Mapping[str, ImageScan] | None = None,
) -> LoadedData:
    """Load and check the dataset of a validated `cfg`, and split it if it has no val split.

    Args:
        strict: Reject class names in the config that the dataset lacks.
        records: Earlier splits, which an automatic split keeps.
        cached_scans: By digest. These images are not decoded.
    """
    values = select_settings(cfg, Effect.READER)
    with wrap_config_errors(cfg.filename):
        options = ReadOptions(
            **{name: value for name, value in values.items() if value is not None}
        )
        split_options = SplitOptions(**(cfg.auto_split or {}))
    if cfg.data is None:
        logger.info("No data was named, so these images are generated. Use --data for your own.")
    cache = ImageCache(cfg.size, cfg.cache_gb * 1e9, cfg.tile)
    path = get_default_field() if cfg.data is None else Path(cfg.data)
    dataset = load_dataset(path, options, cache, strict, False, cached_scans)
    return LoadedData(add_missing_splits(dataset, split_options, records), cache)


def load_test_data(cfg: Config, provenance: Provenance) -> LoadedData:
    """Load with the checkpoint's automatic split and scans, and cache nothing."""
    return load_data(
        replace_settings(cfg, cache_gb=0), False, [provenance.record], provenance.scans
    )


def find_leaked_images(provenance: Provenance, dataset: AnnotatedDataset, split: str) -> set[Path]:
    """Return the images of a val or test `split` whose scenes the checkpoint was trained on."""
    if split == "train":
        return set()
    if not provenance.is_complete:
        provenance = replace(provenance, record=_load_record_from_data(provenance, dataset))
    return provenance.find_trained_images(dataset, split)


def _load_record_from_data(provenance: Provenance, dataset: AnnotatedDataset) -> SplitRecord:
    """For a version 1 checkpoint alone: its training data as it is now, or else `dataset`."""
    meta, cause = provenance.meta, "has changed"
    try:
        dataset = load_test_data(Config(dict(meta["settings"])), provenance).annotations
        is_unchanged = compute_training_digest(dataset) == meta["data_digest"]
    except UserError, OSError:
        is_unchanged, cause = False, "cannot be read"
    if not is_unchanged:
        logger.warning(
            f"{provenance.checkpoint} does not list its training images, and its training data, "
            f"{meta['settings']['data']}, {cause}. Leaks are searched for in today's train split "
            f"of {dataset.root}, so some may be missed."
        )
    return SplitRecord.from_dataset(dataset)


def validate_has_boxes(dataset: AnnotatedDataset, *splits: str) -> None:
    """Raise unless each of `splits` has a ground-truth box."""
    for split in splits:
        if not any(len(image.boxes) for image in dataset.split(split)):
            raise UserError(f"{dataset.root} has no box in its {split} split.")


def compute_training_digest(dataset: AnnotatedDataset) -> str:
    """Return a digest of the train and val images and their annotations."""
    return hashlib.sha256(
        b"".join(content for _, content in _serialize_images(dataset))
    ).hexdigest()


def compute_image_digests(dataset: AnnotatedDataset) -> dict[str, int]:
    """Return a checksum per train and val image, by stored key, so that a change can be named."""
    return {key: zlib.crc32(content) for key, content in _serialize_images(dataset)}


def _serialize_images(dataset: AnnotatedDataset) -> Iterator[tuple[str, bytes]]:
    for split in ("train", "val"):
        for image in dataset.split(split):
            name = dataset.get_relative_path(image)
            identity = f"{split}/{name}/{image.scanned.digest}".encode(errors="replace")
            arrays = (image.boxes, image.labels, image.crowd)
            yield f"{split} photo {name}", identity + b"".join(array.tobytes() for array in arrays)
