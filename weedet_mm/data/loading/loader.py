"""Loading and validating an `AnnotatedDataset`."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from weedet_mm.data.class_mapping import apply_options, reconcile_spellings
from weedet_mm.data.formats.common import RawAnnotations
from weedet_mm.data.image_cache import ImageCache
from weedet_mm.data.issues import ERROR, REPAIRED, WARNING, DataIssue, format_issue_counts
from weedet_mm.data.loading import box_validation
from weedet_mm.data.loading.annotation_index import AnnotationIndex
from weedet_mm.data.loading.backgrounds import add_backgrounds
from weedet_mm.data.loading.ignored_files import report_ignored_files
from weedet_mm.data.loading.image_scan import ImageScan, scan_images
from weedet_mm.data.loading.predefined_splits import Splits, resolve_splits
from weedet_mm.data.loading.pseudo_label_policy import select_pseudo_labels
from weedet_mm.data.loading.source_files import index_source
from weedet_mm.data.options import ROLES, ReadOptions
from weedet_mm.data.split_manifest import load_manifest
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord
from weedet_mm.errors import UserError

MAX_LISTED_ERRORS = 5

logger = logging.getLogger(__name__)


def load_dataset(
    path: Path,
    options: ReadOptions | None = None,
    cache: ImageCache | None = None,
    strict: bool = True,
    resplit: bool = False,
    cached_scans: Mapping[str, ImageScan] | None = None,
) -> AnnotatedDataset:
    """Run `inspect_dataset`, raise `UserError` for any error, and log the other issues."""
    dataset = inspect_dataset(path, options, cache, strict, resplit, cached_scans)
    check_hint = f"`weedet data check {path}` lists every issue."
    if errors := [issue for issue in dataset.issues if issue.severity == ERROR]:
        error_list = "".join(f"\n  {issue}. {issue.fix}" for issue in errors[:MAX_LISTED_ERRORS])
        raise UserError(f"{path} has errors ({len(errors)}). {check_hint}{error_list}")
    if not dataset.images:
        raise UserError(f"{path} has no image with usable labels. {check_hint}")
    for severity, title in ((REPAIRED, "Repaired in memory"), (WARNING, "Warnings")):
        if counts := format_issue_counts(dataset.issues, severity):
            logger.warning(f"{title}: {counts}. {check_hint}")
    return dataset


def inspect_dataset(
    path: Path,
    options: ReadOptions | None = None,
    cache: ImageCache | None = None,
    strict: bool = True,
    resplit: bool = False,
    cached_scans: Mapping[str, ImageScan] | None = None,
) -> AnnotatedDataset:
    """Load the readable part of a dataset, and list the rest in its `issues`. No file is changed.

    Args:
        path: A directory, a split directory, a data.yaml or a COCO file.
        cache: Receives each image as it is decoded.
        strict: Whether to reject options that name a class which the dataset lacks.
        resplit: Whether to load all annotated images as unsplit, ignoring predefined splits.
        cached_scans: Earlier scans, by digest.
    """
    path, options = path.expanduser().resolve(), options or ReadOptions()
    if not path.exists():
        raise UserError(f"{path}: no such file or directory.")
    manifest = load_manifest(path)
    source = manifest.source if manifest else path
    merged_options = manifest.options.merge(options) if manifest else options
    stored_lists = manifest.lists if manifest else None
    annotations, splits = index_source(source, merged_options, stored_lists, resplit)
    file_index, issues = annotations.file_index, annotations.issues
    issues += report_ignored_files(file_index, annotations.orphans)
    has_labels = annotations.labels or annotations.ambiguous_labels
    if not has_labels and not any(issue.severity == ERROR for issue in issues):
        if source.suffix.lower() == ".json" and not annotations.category_ids:
            raise UserError(f"{source} is not a COCO file, which lists `images` and `annotations`.")
        first_issues = {issue.kind: issue for issue in reversed(issues)}.values()
        raise UserError(
            f"{source} has {len(file_index.images)} images, and no Pascal VOC, YOLO, COCO or "
            "LabelMe labels that belong to one. Name the directory that contains both the images "
            "and their labels." + "".join(f"\n  {issue}. {issue.fix}" for issue in first_issues)
        )
    if source.suffix.lower() == ".json":  # it does not concern the images that it does not list
        annotations.processed_images |= set(file_index.images) - annotations.ambiguous_labels.keys()
    select_pseudo_labels(annotations, {} if resplit else splits)
    add_backgrounds(annotations, splits, is_stored_split=manifest is not None)
    skipped = {file_index.root / name for name in manifest.left_out} if manifest else set()
    splits = resolve_splits({} if resplit else splits, annotations, skipped)

    # Training images come first, so that they get the cache's capacity.
    paths = list(dict.fromkeys(image for images in splits.values() for image in images))
    scans = scan_images(paths, cache, issues, cached_scans or {})
    valid_labels = _validate_labels(annotations, scans, keep_emptied=manifest is not None)
    dataset = _build_dataset(annotations, valid_labels, scans, splits)
    # Malformed files hide their classes, and their errors are then the more useful message.
    is_strict = strict and all(issue.severity != ERROR for issue in issues)
    return apply_options(dataset, merged_options, options if is_strict else None)


def _validate_labels(
    annotations: AnnotationIndex, scans: dict[Path, ImageScan], keep_emptied: bool
) -> dict[Path, RawAnnotations]:
    """Return one checked `RawAnnotations` per readable image.

    Args:
        keep_emptied: Whether an image whose boxes all have no area stays, as background.
    """
    issues, exif_frame = annotations.issues, annotations.options.exif_frame
    inferred_frame = box_validation.infer_exif_frame(
        (labels, scan.size)
        for path, scan in scans.items()
        for labels in annotations.labels[path]
        if box_validation.has_exif_clash(labels, scan.size, scan.orientation)
    )
    valid_labels = {}
    for path, scan in scans.items():
        raw_labels, issue_count = annotations.labels.pop(path), len(issues)
        first, *others = (
            replace(
                labels,
                boxes=box_validation.validate_boxes(
                    labels, scan.size, scan.orientation, exif_frame, inferred_frame, issues
                ),
            )
            for labels in raw_labels
        )
        for other in others:
            if not box_validation.are_same_boxes(first.boxes, other.boxes):
                message = f"{first.source} gives {path.name} other boxes"
                issues.append(DataIssue("conflicting_labels", other.source, message))
        has_errors = any(issue.severity == ERROR for issue in issues[issue_count:])
        if raw_labels[0].boxes and not (first.boxes or keep_emptied or has_errors):
            message = f"no box has an area, so {path.name} is left out"
            issues.append(DataIssue("no_box", first.source, message))
        else:
            valid_labels[path] = first
    return valid_labels


def _build_dataset(
    annotations: AnnotationIndex,
    valid_labels: dict[Path, RawAnnotations],
    scans: dict[Path, ImageScan],
    splits: Splits,
) -> AnnotatedDataset:
    root, issues = annotations.file_index.root, annotations.issues
    boxes = ((labels.source, box) for labels in valid_labels.values() for box in labels.boxes)
    class_names = reconcile_spellings(annotations.listed_classes, boxes, root, issues)
    indices = {name: index for index, name in enumerate(dict.fromkeys(class_names.values()))}
    name_counts = Counter(path.name for path in valid_labels)
    images = {}
    for number, path in enumerate(list(valid_labels), 1):
        labels = valid_labels.pop(path)
        name = path.name if name_counts[path.name] == 1 else path.relative_to(root).as_posix()
        images[path] = ImageRecord(
            path,
            labels.name or name,
            number if labels.id is None else labels.id,
            scans[path].size,
            np.array([box.corners for box in labels.boxes], float).reshape(-1, 4),
            np.array([indices[class_names[box.name]] for box in labels.boxes], int),
            np.array([box.crowd for box in labels.boxes], bool),
            labels.source,
            scans[path],
            labels.has_pseudo_labels,
        )

    def rename_keys(by_spelling: dict[str, Any]) -> dict[str, Any]:
        return {class_names[key]: value for key, value in by_spelling.items() if key in class_names}

    images_by_split = {
        split: [images[path] for path in paths if path in images] for split, paths in splits.items()
    }
    roles = rename_keys({name: role for name, role in annotations.roles.items() if role in ROLES})
    category_ids = {path: rename_keys(ids) for path, ids in annotations.category_ids.items()}
    return AnnotatedDataset(root, tuple(indices), images_by_split, roles, category_ids, issues)
