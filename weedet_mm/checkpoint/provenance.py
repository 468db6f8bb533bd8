"""What a checkpoint was trained on, and which images of a dataset it has therefore seen."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from mmengine import Config

from weedet_mm.checkpoint.format import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    CheckpointMeta,
    load_checkpoint,
    locate_checkpoint,
)
from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.data.loading.saved_scans import SCANS_V1, load_scans
from weedet_mm.data.splitting.split_record import DIGEST_LENGTH, ImageIdentity, SplitRecord
from weedet_mm.data.splitting.trained_images import find_trained_images
from weedet_mm.data.structures import SPLITS, AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.weights import is_shipped

# Beside a shipped version 1 checkpoint, whose bytes must stay: studies identify runs by them.
SHIPPED_RECORD = "images.json"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Provenance:
    """A checkpoint's record of its images.

    Args:
        checkpoint: Its path. The run's saved scans are beside it.
        meta: The checkpoint's `meta`.
    """

    checkpoint: Path
    meta: CheckpointMeta
    record: SplitRecord

    @classmethod
    def load(cls, checkpoint: Path, meta: CheckpointMeta | None = None) -> Provenance:
        """`meta` saves reading the checkpoint again."""
        meta = meta or load_checkpoint(checkpoint)["meta"]
        record = SplitRecord.from_dict(meta["images"])
        if not _has_digests(record) and is_shipped(checkpoint.parent):
            record = SplitRecord.from_dict(
                json.loads(checkpoint.with_name(SHIPPED_RECORD).read_bytes())
            )
        elif not _has_digests(record):
            with suppress(UserError, OSError, ValueError, IndexError):  # the run's files are gone
                record = _recover_version_1_record(checkpoint.parent, meta)
        return cls(checkpoint, meta, record)

    @property
    def is_complete(self) -> bool:
        """False for a version 1 checkpoint that lacks its run's other files."""
        return _has_digests(self.record)

    @cached_property
    def scans(self) -> dict[str, ImageScan]:
        """The run's saved scans, by digest."""
        return load_scans(self.checkpoint.parent)

    def find_trained_images(self, dataset: AnnotatedDataset, split: str) -> set[Path]:
        """Return the images of `split` that share a scene with an image that was trained on."""
        return find_trained_images(dataset, split, self.record, self.scans)


def load_run_provenance(work_dir: Path) -> Provenance | None:
    """Return that of the run in `work_dir`, if it has a readable checkpoint."""
    for name in (BEST_CHECKPOINT, LAST_CHECKPOINT):
        with suppress(UserError):
            return Provenance.load(work_dir / name)
    return None


def load_starting_provenance(cfg: Config) -> Provenance | None:
    """Return that of the `load_from` checkpoint, if `cfg` has one."""
    return Provenance.load(locate_checkpoint(cfg.load_from)) if cfg.get("load_from") else None


def warn_of_trained_images(start: Provenance, dataset: AnnotatedDataset) -> None:
    """Log the val and test images of `dataset` that the starting weights were trained on."""
    for split in filter(dataset.splits.get, SPLITS[1:]):
        if paths := start.find_trained_images(dataset, split):
            logger.warning(
                f"The split leaks: the starting weights, {start.checkpoint}, were trained on the "
                f"scenes of {len(paths)} {split} images, such as {min(paths)}."
            )


def _has_digests(record: SplitRecord) -> bool:
    return any(image.digest for image in record.trained_images)


def _recover_version_1_record(run_directory: Path, meta: CheckpointMeta) -> SplitRecord:
    """Join the names in `last.pth` to the digests in the run's scans, which are in their order."""
    last_meta = load_checkpoint(run_directory / LAST_CHECKPOINT)["meta"]
    if last_meta["data_digest"] != meta["data_digest"]:
        raise ValueError(f"{LAST_CHECKPOINT} is another run's")
    record = SplitRecord.from_dict(last_meta["images"])
    if _has_digests(record):  # the run has been resumed since
        return record
    rows = np.lib.format.open_memmap(run_directory / SCANS_V1, "r")["digest"]
    names = dict.fromkeys(image.name for split in SPLITS for image in record.splits.get(split, ()))
    digests = {name: rows[index].decode()[:DIGEST_LENGTH] for index, name in enumerate(names)}

    def identify(split: str) -> Iterator[ImageIdentity]:
        return (image._replace(digest=digests[image.name]) for image in record.splits[split])

    return replace(record, splits={split: [*identify(split)] for split in record.splits})
