"""Splitting images into train, val and test so that no scene is in two splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import scipy  # imports its submodules lazily

from weedet_mm.data.options import SplitOptions
from weedet_mm.data.similarity import fingerprints
from weedet_mm.data.similarity.image_names import argsort_by_name, get_subdirectories
from weedet_mm.data.similarity.links import get_fingerprints
from weedet_mm.data.splitting.scenes import find_leaks, group_scenes, remove_leaks
from weedet_mm.data.structures import SPLITS, AnnotatedDataset, ImageRecord
from weedet_mm.errors import UserError

MIN_SEQUENCE_LENGTH = 12  # images; a shorter run is not worth cutting into blocks
MIN_GAP_FRACTION, MAX_GAP_FRACTION = 0.01, 0.1
# Whole groups are kept unless a split would get less than this fraction of its target size.
MIN_IMAGE_FILL = np.array([0.7, 0.5, 0.5])
MIN_BOX_FILL = 0.25  # likewise for boxes, which vary more between scenes
MAX_ASSIGNMENTS = 2000  # over all random trials: with few groups, the best of several is taken

Group = list[ImageRecord]

logger = logging.getLogger(__name__)


class TooFewScenesError(UserError):
    """A split would be empty."""


def split_images(
    dataset: AnnotatedDataset, images: Sequence[ImageRecord], options: SplitOptions
) -> dict[str, list[ImageRecord]]:
    """Return `images` by split. Those in the gaps between a sequence's blocks are in none."""
    ratios = np.array(options.ratios, float) / sum(options.ratios)
    members: list[Group] = [[], [], []]
    if not images:
        _validate_sizes(dataset, members, ratios, 0, 0)
    groups = _group_images(dataset, images, options)
    if not options.in_sequence:
        members = _assign_groups(dataset, groups, members, ratios, options.seed)

    min_length = 0 if options.in_sequence else ratios[ratios > 0].min() * len(images)
    min_length = max(MIN_SEQUENCE_LENGTH, min_length)
    sequences = [group for group in groups if len(group) >= min_length]
    should_cut = sequences and not options.group_by and _is_unbalanced(members, ratios)
    if options.in_sequence or should_cut:
        blocks = [_cut_sequence(dataset, sequence, ratios) for sequence in sequences]
        cut_splits = [[image for block in blocks for image in block[i]] for i in range(3)]
        uncut_groups = [group for group in groups if len(group) < min_length]
        cut_splits = _assign_groups(dataset, uncut_groups, cut_splits, ratios, options.seed)
        cut_splits = remove_leaks(cut_splits, dataset.root)  # a camera may revisit an area
        if options.in_sequence or all(compress(cut_splits, ratios)):
            members = cut_splits

    _validate_sizes(dataset, members, ratios, len(images), len(groups))
    split_by_path = {image.path: SPLITS[index] for index in range(3) for image in members[index]}
    return {split: [i for i in images if split_by_path.get(i.path) == split] for split in SPLITS}


def extend_split(
    dataset: AnnotatedDataset,
    images: Sequence[ImageRecord],
    options: SplitOptions,
    pins: Mapping[Path, str],
    ratios: Sequence[float],
) -> dict[Path, str]:
    """Return each used image's split, moving no pinned image and adding no leak.

    A new image follows the pinned images of its scene, or stays unused if that would leak.

    Args:
        pins: Fixed splits by path. An image that is pinned to any other name stays unused.
        ratios: Of train, val and test, to fill with new scenes. A split at 0 gains no image.
    """
    assignments = {
        image.path: pins[image.path] for image in images if pins.get(image.path) in SPLITS
    }
    if all(image.path in pins for image in images) and tuple(ratios[1:]) == (0, 0):
        return assignments
    groups = _group_images(dataset, images, options)
    new_groups = []
    for group in groups:
        new_images = [image for image in group if image.path not in pins]
        pinned_splits = {assignments[image.path] for image in group if image.path in assignments}
        if not new_images:
            continue
        if not pinned_splits:
            new_groups.append(new_images)
        elif len(pinned_splits) == 1:
            if ratios[SPLITS.index(split := pinned_splits.pop())]:
                assignments |= {image.path: split for image in new_images}
        else:
            separate_images = _select_clear_of_held_out(dataset, group, new_images, assignments)
            assignments |= {image.path: "train" for image in separate_images}
    fractions = np.array(ratios, float) / sum(ratios)
    members = [[image for image in images if assignments.get(image.path) == s] for s in SPLITS]
    members = _assign_groups(dataset, new_groups, members, fractions, options.seed)
    _validate_sizes(dataset, members, fractions, len(images), len(groups))
    return {
        image.path: split for split, group in zip(SPLITS, members, strict=True) for image in group
    }


def _select_clear_of_held_out(
    dataset: AnnotatedDataset, sequence: Group, candidates: Group, assignments: Mapping[Path, str]
) -> Group:
    """Return the `candidates` that are a whole gap away from `sequence`'s val and test frames."""
    frames = _sort_by_name(sequence, dataset.root)
    is_held_out = [assignments.get(frame.path) in SPLITS[1:] for frame in frames]
    is_near = scipy.ndimage.maximum_filter1d(is_held_out, 2 * _compute_gap(frames) + 1)
    excluded = {frame.path for frame in compress(frames, is_near)}
    excluded.update(find_leaks(candidates, [*compress(frames, is_held_out)], dataset.root))
    return [image for image in candidates if image.path not in excluded]


def _is_unbalanced(members: list[Group], ratios: np.ndarray) -> bool:
    """Whether a split has far fewer images, or boxes, than `ratios` assign to it."""
    image_counts = np.array([len(images) for images in members])
    box_counts = np.array([sum(len(image.boxes) for image in images) for images in members])
    return bool(
        (image_counts < MIN_IMAGE_FILL * ratios * image_counts.sum()).any()
        or (box_counts < MIN_BOX_FILL * ratios * box_counts.sum()).any()
    )


def _validate_sizes(
    dataset: AnnotatedDataset,
    members: list[Group],
    ratios: np.ndarray,
    image_count: int,
    group_count: int,
) -> None:
    if any(ratio and not images for ratio, images in zip(ratios, members, strict=True)):
        raise TooFewScenesError(
            f"{dataset.root} cannot be split without a leak: its {image_count} labelled images "
            f"form only {group_count} separate scenes or groups. Label images of other scenes."
        )


def _group_images(
    dataset: AnnotatedDataset, images: Sequence[ImageRecord], options: SplitOptions
) -> list[Group]:
    """Group by scene; or with `options.in_sequence`, by each image's most frequent class."""
    if options.in_sequence:
        keys = [np.bincount(image.labels).argmax() if len(image.labels) else -1 for image in images]
    else:
        user_keys = _get_group_by_keys(dataset, images, options.group_by)
        keys = group_scenes(images, dataset.root, user_keys).tolist()
    groups = defaultdict(list)
    for image, key in zip(images, keys, strict=True):
        groups[key].append(image)
    return list(groups.values())


def _get_group_by_keys(
    dataset: AnnotatedDataset, images: Sequence[ImageRecord], group_by: str | None
) -> list[object]:
    if group_by is None:
        return []
    if group_by == "folder":
        return [get_subdirectories(image, dataset.root) for image in images]
    try:
        matches = [re.search(group_by, image.path.name) for image in images]
    except re.error as error:
        raise UserError(f"{group_by=} is not a regular expression: {error}.") from error
    if not any(matches):
        raise UserError(f"{group_by=} matches no file name, such as {images[0].path.name}.")
    if count := matches.count(None):
        logger.warning(f"Grouping {count} images by scene: their names do not match {group_by=}.")
    return [match and (match.groups() or match[0]) for match in matches]


def _assign_groups(
    dataset: AnnotatedDataset,
    groups: list[Group],
    members: list[Group],
    ratios: np.ndarray,
    seed: int,
) -> list[Group]:
    """Return `members` with each group added where its images and boxes are most lacking."""
    if not groups:
        return members
    counts = np.array([[len(g), *dataset.count_boxes(g)] for g in [*members, *groups]], float)
    counts /= counts.sum(axis=0).clip(min=1)
    initial, fractions = counts[:3], counts[3:]
    weights = np.ones(fractions.shape[1])
    weights[0] = 2 * len(dataset.classes)  # the image count matters more than any one class
    open_splits = np.flatnonzero(ratios)
    targets, rng = ratios[open_splits, None], np.random.default_rng(seed)

    def run_trial() -> tuple[float, np.ndarray]:
        """Return a greedy assignment's weighted squared error, and each group's split index."""
        deficit, choices = targets - initial[open_splits], np.zeros(len(groups), int)
        # Large groups and rare classes first, while small groups remain to balance the splits.
        for index in np.argsort(-(fractions @ weights) * rng.uniform(0.2, 1, len(groups))):
            fraction = fractions[index]
            choices[index] = (((fraction - 2 * deficit) / targets) @ (fraction * weights)).argmin()
            deficit[choices[index]] -= fraction
        for split in np.flatnonzero(initial[open_splits, 0] == 0):
            movable = np.flatnonzero(np.bincount(choices)[choices] > 1)
            if split not in choices and len(movable):
                index = movable[fractions[movable, 0].argmin()]
                deficit[choices[index]] += fractions[index]
                deficit[split] -= fractions[index]
                choices[index] = split
        return float((deficit**2 / targets @ weights).sum()), open_splits[choices]

    trials = (run_trial() for _ in range(np.clip(MAX_ASSIGNMENTS // len(groups), 1, 20)))
    assigned = [list(split) for split in members]
    for group, split in zip(groups, min(trials, key=lambda trial: trial[0])[1], strict=True):
        assigned[split] += group
    return assigned


def _cut_sequence(dataset: AnnotatedDataset, sequence: Group, ratios: np.ndarray) -> list[Group]:
    """Return train, val and test blocks in name order, with a gap before val and before test."""
    frames = _sort_by_name(sequence, dataset.root)
    count, gap = len(frames), _compute_gap(frames)
    usable = count - gap * (np.count_nonzero(ratios) - 1)
    val_count, test_count = (max(1, round(ratio * usable)) if ratio else 0 for ratio in ratios[1:])
    train_count = usable - val_count - test_count
    val_frames = frames[train_count + gap : train_count + gap + val_count]
    return [frames[:train_count], val_frames, frames[count - test_count :]]


def _sort_by_name(images: Group, root: Path) -> Group:
    return [images[index] for index in argsort_by_name(images, root)]


def _compute_gap(frames: Group) -> int:
    """Return how many of `frames`, which are in name order, must separate two splits."""
    count = len(frames)
    max_gap = max(1, int(MAX_GAP_FRACTION * count))
    # Overlap is seen until about half of the field of view has changed, so the gap is twice that.
    starts = (int(fraction * count) for fraction in (0.25, 0.5, 0.75, 0.85))
    distance = max(_find_last_overlap(frames[start : start + max_gap]) for start in starts)
    return min(max_gap, max(1, round(MIN_GAP_FRACTION * count), 2 * distance))


def _find_last_overlap(frames: Group) -> int:
    """Return the index of the last of `frames` that overlaps the first."""
    phases = fingerprints.compute_phases(get_fingerprints(frames[: fingerprints.CHUNK_SIZE]))
    return int(np.flatnonzero(fingerprints.are_overlapping(phases[:1], phases)).max(initial=0))
