"""Keeping held-out images held out while a dataset grows, moves or gains pseudo-labels."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from weedet_mm.data.options import SplitOptions
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.data.splitting.splitter import TooFewScenesError, extend_split, split_images
from weedet_mm.data.structures import SPLITS, UNSPLIT, AnnotatedDataset, ImageRecord

TRAIN_ONLY = (1, 0, 0)

logger = logging.getLogger(__name__)


def add_missing_splits(
    dataset: AnnotatedDataset, options: SplitOptions, records: Sequence[SplitRecord] = ()
) -> AnnotatedDataset:
    """Take a missing val split out of train, and a test split too if both are missing.

    Args:
        records: Earlier splits. The first one whose held-out images are mostly present is kept,
            and new images go to train. If there is none, the images that the records list keep
            their splits where possible, and val and test are filled from the others.
    """
    predefined = {split: images for split, images in dataset.splits.items() if images}
    images = predefined.get(UNSPLIT) or predefined.get("train")
    if "val" in predefined or not images:
        return dataset
    missing = ("val",) if "test" in predefined or not options.ratios[2] else ("val", "test")
    options = replace(options, ratios=(*options.ratios[:2], options.ratios[2] * len(missing[1:])))

    candidates = [(record, record.match_images(dataset, images)) for record in records]
    reusable_pins = [
        pins for record, pins in candidates if _is_mostly_present(record, pins, missing)
    ]
    if reusable_pins:
        assignments = _add_to_train(dataset, images, options, reusable_pins[0])
        if new_count := len(images) - len(reusable_pins[0]):
            logger.info(
                f"The {' and '.join(missing)} images stay those of the earlier run, and none of "
                f"the {new_count} new images joins them. `weedet data split` makes a new split."
            )
    else:
        pins = {path: split for _, pins in reversed(candidates) for path, split in pins.items()}
        assignments = assign_splits(dataset, images, options, pins)
        counts = Counter(assignments.values())
        summary = ", ".join(f"{counts[split]} {split}" for split in ("train", *missing))
        logger.info(f"The data has no {' or '.join(missing)} split. Split by scene: {summary}.")
    result = apply_assignments(dataset, images, assignments, ("train", *missing))
    splits = {split: result.splits.get(split) or predefined.get(split, []) for split in SPLITS}
    return replace(result, splits=splits, automatic_splits=missing)


def assign_splits(
    dataset: AnnotatedDataset,
    images: Sequence[ImageRecord],
    options: SplitOptions,
    pins: Mapping[Path, str],
) -> dict[Path, str]:
    """Return each used image's split, with no pseudo-labelled image in val or test.

    Args:
        pins: Fixed splits by path, which are kept unless val or test would then be empty.
    """
    reviewed = [image for image in images if not image.has_pseudo_labels]
    assignments = None
    if pins:
        with suppress(TooFewScenesError):
            assignments = extend_split(dataset, reviewed, options, pins, options.ratios)
    if assignments is None:
        splits = split_images(dataset, reviewed, options)
        assignments = {image.path: split for split in splits for image in splits[split]}
    pins = {image.path: assignments.get(image.path, "") for image in reviewed}
    return _add_to_train(dataset, images, options, pins)


def apply_assignments(
    dataset: AnnotatedDataset,
    images: Sequence[ImageRecord],
    assignments: Mapping[Path, str],
    split_names: Sequence[str] = SPLITS,
) -> AnnotatedDataset:
    """Return `dataset` with `images` in their assigned splits, or else under `unused`."""
    splits = {
        split: [image for image in images if assignments.get(image.path) == split]
        for split in split_names
    }
    unused = [image for image in images if assignments.get(image.path) not in split_names]
    return replace(dataset, splits=splits, unused=unused)


def _is_mostly_present(
    record: SplitRecord, pins: Mapping[Path, str], splits: Sequence[str]
) -> bool:
    counts = Counter(pins.values())
    return all(0 < len(record.splits.get(split, ())) < 2 * counts[split] for split in splits)


def _add_to_train(
    dataset: AnnotatedDataset,
    images: Sequence[ImageRecord],
    options: SplitOptions,
    pins: Mapping[Path, str],
) -> dict[Path, str]:
    assignments = extend_split(dataset, images, options, pins, TRAIN_ONLY)
    for image in images:  # a held-out image's labels may have been replaced by pseudo-labels
        if image.has_pseudo_labels and assignments.get(image.path) in SPLITS[1:]:
            del assignments[image.path]
    return assignments
