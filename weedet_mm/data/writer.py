"""Writing a dataset as a self-contained directory, optionally with offline augmentation."""

import logging
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import yaml

from weedet_mm.data.formats.coco import build_coco_dict
from weedet_mm.data.formats.voc import format_voc
from weedet_mm.data.formats.yolo import format_yolo
from weedet_mm.data.offline_augmentation import OFFLINE_AUGMENTATIONS
from weedet_mm.data.similarity.image_names import get_subdirectories
from weedet_mm.data.structures import UNSPLIT, AnnotatedDataset, ImageRecord
from weedet_mm.runtime.images import load_image
from weedet_mm.utils.fileio import find_unused_name, write_json
from weedet_mm.utils.text import casefold_name
from weedet_mm.utils.threads import map_in_threads

JPEG_QUALITY = 95
STEM_SUFFIXES = ("", *(f"~{name}" for name in OFFLINE_AUGMENTATIONS))

Entries = list[tuple[str, ImageRecord]]  # each image with its path inside the image directory

logger = logging.getLogger(__name__)


def save_dataset(
    dataset: AnnotatedDataset, directory: Path, format: str, augmentation_seed: int | None = None
) -> dict[str, int]:
    """Copy the images, write their annotations, and return the image count of each split.

    With `augmentation_seed`, each training image is followed by its six augmentations.
    """
    stems = _assign_unique_stems(dataset)
    entries_by_split: dict[str, Entries] = {}
    for split, images in dataset.splits.items():
        subdirectory = "" if format != "yolo" or split == UNSPLIT else split
        image_directory = directory / ("JPEGImages" if format == "voc" else "images") / subdirectory
        seed = augmentation_seed if split == "train" else None
        if format != "coco":  # without its crowd regions, such an image would be background
            images = [image for image in images if not (image.crowd.size and image.crowd.all())]
        if images:
            save_image = partial(_save_image, image_directory, stems, seed)
            entries_by_split[split] = list(chain(*map_in_threads(save_image, images, split)))
    if format == "coco":
        for split, entries in entries_by_split.items():
            path = directory / "annotations" / f"{'all' if split == UNSPLIT else split}.json"
            write_json(path, build_coco_dict(entries, dataset.classes, dataset.roles))
    else:
        _save_label_files(dataset, entries_by_split, directory, format)
    return {split: len(entries) for split, entries in entries_by_split.items()}


def generate_augmented_images(
    record: ImageRecord, seed: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each augmentation's name, its BGR image, and its (n, 4) boxes in pixels."""
    image = load_image(record.path)[0]
    rng = np.random.default_rng([seed, zlib.crc32(record.name.encode(errors="replace"))])
    for name, augment in OFFLINE_AUGMENTATIONS.items():
        yield name, *augment(image, record.boxes, rng)


def _assign_unique_stems(dataset: AnnotatedDataset) -> dict[Path, str]:
    """Number duplicate names. Subdirectories are kept, since they may name a class or a plot."""
    stems: dict[Path, str] = {}
    used_stems: set[str] = set()

    def list_variants(stem: str) -> set[str]:
        return {casefold_name(stem + suffix) for suffix in STEM_SUFFIXES}

    for image in dataset.images:
        stem = "/".join([*get_subdirectories(image, dataset.root), image.path.stem])
        stem = find_unused_name(stem, lambda name: bool(list_variants(name) & used_stems), "_")
        used_stems.update(list_variants(stem))
        stems[image.path] = stem
    return stems


def _save_image(
    directory: Path, stems: dict[Path, str], augmentation_seed: int | None, record: ImageRecord
) -> Entries:
    stem = stems[record.path]
    entries = [(stem + record.path.suffix, record)]
    (directory / stem).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(record.path, directory / entries[0][0])
    if augmentation_seed is None:
        return entries
    for augmentation, image, boxes in generate_augmented_images(record, augmentation_seed):
        name = f"{stem}~{augmentation}.jpg"
        encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
        (directory / name).write_bytes(encoded.tobytes())
        entries.append((name, replace(record, size=(image.shape[1], image.shape[0]), boxes=boxes)))
    return entries


def _save_label_files(
    dataset: AnnotatedDataset, entries_by_split: dict[str, Entries], directory: Path, format: str
) -> None:
    def save_text(name: str, text: str) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")

    if crowd_count := sum(image.crowd.sum() for image in dataset.images):
        logger.warning(
            f"{crowd_count} crowd regions, and any image that has no other box, are left out: "
            "only COCO can store them."
        )
    classes = dataset.classes
    description: dict[str, object] = dict(names=dict(enumerate(classes)))
    for split, entries in entries_by_split.items():
        subdirectory = "" if split == UNSPLIT else split
        stems = [name.rpartition(".")[0] for name, _ in entries]
        for stem, (name, image) in zip(stems, entries, strict=True):
            image = image.select_boxes(~image.crowd)
            if format == "voc":
                save_text(f"Annotations/{stem}.xml", format_voc(image, Path(name).name, classes))
            else:
                save_text(f"labels/{subdirectory}/{stem}.txt", format_yolo(image, classes))
        if subdirectory and format == "voc":
            save_text(f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in stems))
        elif subdirectory:
            description[split] = f"images/{split}"
    # VOC gets a data.yaml too: its XML cannot store the order of the classes, or their roles.
    description |= dict(roles=dataset.roles) if dataset.roles else {}
    save_text("data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
