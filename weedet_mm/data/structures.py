"""The in-memory form of a dataset, independent of its annotation format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from weedet_mm.data.issues import DataIssue
from weedet_mm.data.loading.image_scan import ImageScan
from weedet_mm.errors import UserError

SPLITS = ("train", "val", "test")
UNSPLIT = "unsplit"


@dataclass(frozen=True, eq=False, slots=True)
class ImageRecord:
    """One image with its annotations. Sizes and boxes refer to the EXIF-transposed image."""

    path: Path
    name: str  # COCO's `file_name`; otherwise the file name if unique, or else the relative path
    id: int | str  # COCO's `id`; otherwise the position in the dataset, from 1
    size: tuple[int, int]  # width, height
    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2 in pixels
    labels: np.ndarray  # (n,): indices into the dataset's classes
    crowd: np.ndarray  # (n,) bool: COCO crowd regions, which training and evaluation ignore
    source: Path | None = None  # the label file
    scan: ImageScan | None = None
    has_pseudo_labels: bool = False  # its labels are a model's, and nobody has reviewed them

    @property
    def scanned(self) -> ImageScan:
        """`scan`, which every record from `load_dataset` has."""
        if self.scan is None:
            raise ValueError(f"{self.path} was not read from a file.")
        return self.scan

    def select_boxes(self, mask: np.ndarray) -> ImageRecord:
        """Return a copy with only the boxes that the (n,) boolean `mask` selects."""
        return replace(
            self, boxes=self.boxes[mask], labels=self.labels[mask], crowd=self.crowd[mask]
        )


@dataclass(frozen=True, eq=False)
class AnnotatedDataset:
    """A validated dataset: its classes, its images by split, and the issues found in it."""

    root: Path
    classes: tuple[str, ...]
    splits: dict[str, list[ImageRecord]]  # the predefined splits, or all images under UNSPLIT
    roles: dict[str, str] = field(default_factory=dict)  # "crop" or "weed", where known
    category_ids: dict[Path, dict[str, Any]] = field(default_factory=dict)  # by COCO file and name
    issues: Sequence[DataIssue] = ()
    automatic_splits: tuple[str, ...] = ()  # those that are not predefined
    unused: Sequence[ImageRecord] = ()  # excluded by an automatic split, since they would leak

    @property
    def images(self) -> list[ImageRecord]:
        """Each image once, even if two splits list it."""
        by_path = {image.path: image for images in self.splits.values() for image in images}
        return list(by_path.values())

    def split(self, name: str) -> list[ImageRecord]:
        """Return the images of the split `name`, or raise `UserError` if it has none."""
        if not self.splits.get(name):
            present = " and ".join(split for split in SPLITS if self.splits.get(split))
            raise UserError(
                f"{self.root} has no {name} split, only {present}. "
                "`weedet data split` makes all three; `weedet test --split` evaluates another."
            )
        return self.splits[name]

    def get_relative_path(self, image: ImageRecord) -> str:
        """Return the path of `image` relative to `root`, with forward slashes."""
        return image.path.relative_to(self.root).as_posix()

    def count_boxes(self, images: Iterable[ImageRecord]) -> np.ndarray:
        """Return the number of boxes per class in `images`, with shape (classes,)."""
        return self._count_labels(image.labels for image in images)

    def count_images_by_class(self) -> dict[str, list[int]]:
        """Return, for each split, the number of images that contain each class."""
        return {
            split: self._count_labels(np.unique(image.labels) for image in images).tolist()
            for split, images in self.splits.items()
        }

    def _count_labels(self, label_arrays: Iterable[np.ndarray]) -> np.ndarray:
        labels = np.concatenate([np.zeros(0, int), *label_arrays])
        return np.bincount(labels, minlength=len(self.classes))

    def get_category_ids(self, image: ImageRecord) -> list[Any]:
        """Return each class's category id in `image`'s COCO file, or an unused id if absent."""
        ids = self.category_ids.get(image.source or self.root, {})
        unused_ids = count(max((id for id in ids.values() if isinstance(id, int)), default=0) + 1)
        return [ids[name] if name in ids else next(unused_ids) for name in self.classes]

    def remap_classes(self, classes: Sequence[str], new_names: dict[str, str]) -> AnnotatedDataset:
        """Move each class to its new name in `classes`, and drop the boxes of those with none.

        An image that loses all of its boxes is dropped too, since it is not a background image.
        """
        indices = {name: index for index, name in enumerate(classes)}
        label_map = np.array([indices.get(new_names.get(old, ""), -1) for old in self.classes], int)

        def remap_labels(image: ImageRecord) -> ImageRecord:
            labels = label_map[image.labels]
            return replace(image, labels=labels).select_boxes(labels >= 0)

        def rename_keys(by_name: dict[str, Any]) -> dict[str, Any]:
            return {new_names[name]: by_name[name] for name in by_name if name in new_names}

        if tuple(classes) == self.classes and label_map.tolist() == list(range(len(classes))):
            return self
        splits = {
            split: [
                remap_labels(image)
                for image in images
                if not len(image.labels) or label_map[image.labels].max() >= 0
            ]
            for split, images in self.splits.items()
        }
        roles = rename_keys(self.roles)
        ids = {path: rename_keys(file_ids) for path, file_ids in self.category_ids.items()}
        return replace(self, classes=tuple(classes), splits=splits, roles=roles, category_ids=ids)
