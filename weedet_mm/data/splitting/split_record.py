"""The images of each split, identified by content, as a checkpoint stores them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from weedet_mm.data.structures import SPLITS, AnnotatedDataset, ImageRecord

UNUSED = "unused"  # in no split on purpose, such as the frames between two blocks of a video
INHERITED = "inherited"  # trained on by the starting weights
DIGEST_LENGTH = 16  # hex digits: a collision probability of 1e-7 between two full datasets
HASH_GRID = 12  # the perceptual hash has one bit per cell of this square grid


class ImageIdentity(NamedTuple):
    """An image without its pixels. A field is empty where a version 1 checkpoint lacks it."""

    name: str  # relative to the record's root; absolute for an inherited image
    digest: str = ""  # the start of the file's SHA-256
    perceptual_hash: str = ""  # in hex; it survives resizing and recompression


def get_short_digest(image: ImageRecord) -> str:
    """Return the first DIGEST_LENGTH hex digits of the image file's SHA-256."""
    return image.scanned.digest[:DIGEST_LENGTH]


def compute_perceptual_hash(image: ImageRecord) -> str:
    """Return the signs of the local contrast on a coarse grid, in hex."""
    thumbnail = image.scanned.fingerprint.thumbnail.astype(np.float32)
    cells = cv2.resize(thumbnail, (HASH_GRID, HASH_GRID), interpolation=cv2.INTER_AREA)
    return np.packbits(cells > np.median(cells)).tobytes().hex()


@dataclass(frozen=True)
class SplitRecord:
    """Which images a run trained on, held out and left unused.

    Args:
        root: The dataset's directory when the record was made.
        splits: Images by split name, and under `UNUSED` and `INHERITED`.
    """

    root: str = ""
    splits: Mapping[str, Sequence[ImageIdentity]] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, dataset: AnnotatedDataset) -> SplitRecord:
        """Record the splits and unused images of `dataset`."""

        def build_identity(image: ImageRecord, split: str) -> ImageIdentity:
            perceptual_hash = compute_perceptual_hash(image) if split == "train" else ""
            return ImageIdentity(
                dataset.get_relative_path(image), get_short_digest(image), perceptual_hash
            )

        splits = {
            split: [build_identity(image, split) for image in images]
            for split, images in {**dataset.splits, UNUSED: dataset.unused}.items()
        }
        return cls(str(dataset.root), splits)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> SplitRecord:
        """Restore a record from the result of `to_dict`."""
        splits = {
            split: [ImageIdentity(*map(str, row)) for row in rows]
            for split, rows in content["splits"].items()
        }
        return cls(str(content["root"]), splits)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as built-in types, for a checkpoint's `meta`."""
        splits = {split: [*map(list, images)] for split, images in self.splits.items()}
        return dict(root=self.root, splits=splits)

    @property
    def trained_images(self) -> list[ImageIdentity]:
        """Every image that the weights were trained on, in this run or before it."""
        return [*self.splits.get("train", ()), *self.splits.get(INHERITED, ())]

    def with_ancestor(self, ancestor: SplitRecord | None) -> SplitRecord:
        """Return a copy that also lists the images that `ancestor` was trained on."""
        if ancestor is None:
            return self
        digests = {image.digest for image in self.splits["train"]} | {""}
        inherited = [
            image._replace(name=Path(ancestor.root, image.name).as_posix())
            for image in ancestor.trained_images
            if image.digest not in digests
        ]
        return replace(self, splits={**self.splits, INHERITED: inherited})

    def match_images(
        self, dataset: AnnotatedDataset, images: Iterable[ImageRecord]
    ) -> dict[Path, str]:
        """Return the recorded split, or `UNUSED`, of each of `images` that the record lists.

        Content decides, so an image may have moved. A name decides for an image that was edited
        in the recorded directory, or that was recorded without a digest.
        """
        is_same_root = self.root == str(dataset.root)
        by_identity: dict[tuple[str, str], str] = {}
        by_digest: dict[str, str] = {}
        by_name: dict[str, str] = {}
        # Of two entries for one image, the trained one is kept.
        for split in (UNUSED, *reversed(SPLITS), INHERITED):
            target = "train" if split == INHERITED else split
            for name, digest, _ in self.splits.get(split, ()):
                by_identity[name, digest] = by_digest[digest] = target
                if is_same_root or not digest:
                    by_name[name] = target
        matches = {}
        for image in images:
            name, digest = dataset.get_relative_path(image), get_short_digest(image)
            if match := by_identity.get((name, digest), by_digest.get(digest, by_name.get(name))):
                matches[image.path] = match
        return matches
