"""Classifying each image with no label file as background, skipped or ambiguous."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from weedet_mm.data.formats.common import RawAnnotations
from weedet_mm.data.issues import DataIssue
from weedet_mm.data.loading.annotation_index import AnnotationIndex
from weedet_mm.data.loading.predefined_splits import Splits
from weedet_mm.utils.text import casefold_name

BACKGROUND_DIRECTORY = re.compile(r"(background|negative)s?([-_ ]?(images|samples))?")
# Exporters write no file for an empty image, and Ultralytics advises up to 10% of those.
MAX_BACKGROUND_FRACTION = 0.1


def add_backgrounds(annotations: AnnotationIndex, splits: Splits, is_stored_split: bool) -> None:
    """Give each background image empty labels, and report every image that has no label file.

    Args:
        is_stored_split: Whether `weedet data split` wrote `splits`. It lists an image with no
            label file only as background.
    """
    setting, image_index = annotations.options.missing_labels, annotations.image_index
    unannotated_images = [
        image
        for image in annotations.file_index.images
        if image not in annotations.processed_images
    ]
    unannotated_counts = Counter(image.parent for image in unannotated_images)
    annotated_counts = Counter(image.parent for image in annotations.labels)
    in_any_split = {image for images in splits.values() for image in images}
    in_annotated_split = {
        image
        for images in splits.values()
        if any(image in annotations.labels for image in images)
        for image in images
    }
    label_files = [labels[0] for labels in annotations.labels.values() if labels[0].name is None]
    empty_file = next((labels.source for labels in label_files if not labels.boxes), None)
    yolo_files = [labels for labels in label_files if labels.is_normalized]
    has_yolo_pseudo_labels = any(labels.has_pseudo_labels for labels in yolo_files)
    has_labels_directory = any(
        "labels" in map(casefold_name, directory.relative_to(annotations.file_index.root).parts)
        for directory in {labels.source.parent for labels in yolo_files}
    )

    @cache
    def is_under_annotated_directory(directory: Path) -> bool:
        """Whether Ultralytics would read `directory` together with labelled images."""
        parents = [parent for parent in directory.parents if parent != annotations.file_index.base]
        return has_labels_directory and any(map(annotated_counts.get, [directory, *parents]))

    def classify_image(image: Path) -> tuple[bool, str | None]:
        """Return whether `image` would be background, and any reason why that is ambiguous."""
        directory, stem = image.parent, casefold_name(image.stem)
        is_expected = image in in_annotated_split or is_under_annotated_directory(directory)
        is_marked = any(map(BACKGROUND_DIRECTORY.fullmatch, image_index.get_location(directory)[1]))
        if setting == "skip":
            return False, None
        if is_stored_split:
            orphan = None if setting else annotations.orphans.get(stem)
            return image in in_any_split, f"{orphan} may be its labels" if orphan else None
        if image in annotations.ambiguous_labels:
            return True, None if setting else annotations.ambiguous_labels[image][1]
        if setting == "background":
            return is_expected or is_marked or not splits, None
        if has_yolo_pseudo_labels and not is_marked:  # the model may just have detected nothing
            return False, None
        if unread_path := annotations.unread_paths.get(stem) or annotations.orphans.get(stem):
            return is_expected, f"{unread_path} may be its labels"
        if is_marked:
            return is_expected or image in in_any_split, None
        if not annotated_counts[directory]:
            return is_expected and has_labels_directory, f"no image in {directory} has any"
        if annotations.orphans:
            return is_expected, f"{next(iter(annotations.orphans.values()))} has no image"
        if empty_file:
            return is_expected, f"other background images have an empty file, such as {empty_file}"
        count = unannotated_counts[directory]
        total = count + annotated_counts[directory]
        is_rare = count <= MAX_BACKGROUND_FRACTION * total
        return is_expected, None if is_rare else f"{count} of {total} in its directory have none"

    for image in unannotated_images:
        is_background, ambiguity = classify_image(image)
        kind, outcome = "unlabelled_photo", "is left out"
        if is_background and ambiguity:
            kind, outcome = "missing_labels", ambiguity
        elif is_background:
            labels, _ = annotations.ambiguous_labels.get(image, (RawAnnotations(image), None))
            annotations.labels[image].append(labels)
            outcome = "is a background image"
        annotations.issues.append(DataIssue(kind, image, f"it has no labels, and {outcome}"))
