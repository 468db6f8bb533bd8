"""The `weedet data` commands, as functions."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from weedet_mm.data.file_index import CHECK_REPORT_NAME, SPLIT_MANIFEST_NAME
from weedet_mm.data.issues import DataIssue
from weedet_mm.data.loading.loader import inspect_dataset, load_dataset
from weedet_mm.data.loading.scan_cache import load_cached_scans, update_scan_cache
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.split_manifest import (
    get_list_paths,
    load_manifest,
    load_split_record,
    save_split,
)
from weedet_mm.data.splitting.held_out import add_missing_splits, apply_assignments, assign_splits
from weedet_mm.data.splitting.leakage import find_leak_issues, warn_of_leaks
from weedet_mm.data.splitting.scenes import find_duplicates
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.data.writer import save_dataset
from weedet_mm.errors import UserError
from weedet_mm.utils.atomic_directory import create_directory_atomically, validate_new_directory
from weedet_mm.utils.fileio import atomic_open, compute_file_digest, write_json
from weedet_mm.utils.locking import lock_directory

PREVIEW_PATH = "preview/expansions.jpg"

logger = logging.getLogger(__name__)


def check_dataset(
    path: Path, options: ReadOptions | None = None, out: Path | None = None
) -> dict[str, Any]:
    """Return the check report. `out` gets it with two charts and a contact sheet."""
    cached_scans = load_cached_scans()
    dataset = inspect_dataset(path, options, cached_scans=cached_scans)
    update_scan_cache(dataset, cached_scans)
    report = build_check_report(dataset)
    if out is None:
        return report
    _validate_output_directory(out, dataset)
    from weedet_mm.data.plots import render_report_figures  # Matplotlib is slow to load

    with lock_directory(out):
        figures = render_report_figures(dataset) if dataset.images else {}
        _save_check_report(report, figures, out)
    return report


def split_dataset(
    path: Path,
    output_directory: Path,
    options: ReadOptions | None = None,
    method: SplitOptions | None = None,
    overwrite: bool = False,
) -> AnnotatedDataset:
    """Split all labelled images, and write a directory that works as `--data`.

    If `output_directory` has a split with the same `method`, its images keep their splits.
    """
    options, method = options or ReadOptions(), method or SplitOptions()
    path = path.expanduser().resolve()
    if manifest := load_manifest(path):
        path, options = manifest.source, manifest.options.merge(options)
        if not (method.group_by or method.in_sequence):
            method = replace(method, group_by=manifest.group_by)
    with lock_directory(output_directory):
        _validate_split_directory(output_directory, overwrite)
        cached_scans = load_cached_scans()
        dataset = load_dataset(path, options, resplit=True, cached_scans=cached_scans)
        update_scan_cache(dataset, cached_scans)
        if output_directory.resolve() != dataset.root:
            _validate_output_directory(output_directory, dataset)
        pinned_splits = _load_pinned_splits(output_directory, dataset, method)
        assignments = assign_splits(dataset, dataset.images, method, pinned_splits)
        result = apply_assignments(dataset, dataset.images, assignments)
        if result.unused:
            logger.info(f"{len(result.unused)} images are unused, since they would leak.")
        save_split(output_directory, path, result, options, method)
    return result


def convert_dataset(
    path: Path, output_directory: Path, options: ReadOptions | None, format: str
) -> dict[str, int]:
    """Write the dataset as "coco", "voc" or "yolo", and return the image count of each split."""
    validate_new_directory(output_directory, path)
    dataset = load_dataset(path, options)
    validate_new_directory(output_directory, dataset.root)
    with create_directory_atomically(output_directory) as staging_directory:
        return save_dataset(dataset, staging_directory, format)


def expand_dataset(
    path: Path,
    output_directory: Path,
    options: ReadOptions | None = None,
    format: str = "coco",
    seed: int = 0,
) -> dict[str, int]:
    """Convert the dataset, with six augmentations per training image. Unsplit data is split."""
    from weedet_mm.data.plots import save_augmentation_preview

    validate_new_directory(output_directory, path)
    dataset = add_missing_splits(load_dataset(path, options), SplitOptions(seed=seed))
    validate_new_directory(output_directory, dataset.root)
    warn_of_leaks(dataset)
    with create_directory_atomically(output_directory) as staging_directory:
        save_augmentation_preview(dataset, seed, staging_directory / PREVIEW_PATH)
        return save_dataset(dataset, staging_directory, format, augmentation_seed=seed)


def _save_check_report(
    report: dict[str, Any], figures: dict[str, bytes], output_directory: Path
) -> None:
    """Write the report and its figures, replacing only those that an earlier report lists."""
    report_path = output_directory / CHECK_REPORT_NAME
    digests: dict[str, str] | None = {}  # None if a report lists none, beside its own figures
    with suppress(FileNotFoundError, ValueError):
        digests = json.loads(report_path.read_bytes()).get("figures")
    for path in filter(Path.exists, (output_directory / name for name in figures)):
        if digests is not None and digests.get(path.name) != compute_file_digest(path):
            raise UserError(f"{path} is not from an earlier check. Move it, or change --out.")
    for name, content in figures.items():
        with atomic_open(output_directory / name, "wb") as file:
            file.write(content)
    new_digests = {name: compute_file_digest(output_directory / name) for name in figures}
    write_json(report_path, report | dict(figures=(digests or {}) | new_digests), indent=1)


def _validate_split_directory(output_directory: Path, overwrite: bool) -> None:
    if (output_directory / SPLIT_MANIFEST_NAME).exists():
        if not overwrite:
            raise UserError(
                f"{output_directory} already holds a split. Change --out, or pass --overwrite."
            )
    elif paths := [path for path in get_list_paths(output_directory) if path.exists()]:
        raise UserError(f"{paths[0]} was not written by weedet_mm. Move it, or change --out.")


def _load_pinned_splits(
    output_directory: Path, dataset: AnnotatedDataset, split_options: SplitOptions
) -> dict[Path, str]:
    """Return each image's split in `output_directory`, if that split can be extended."""
    record = None
    with suppress(UserError, OSError, KeyError, ValueError):  # absent, or corrupt and replaced
        record = load_split_record(output_directory, dataset.root, split_options)
    if not record or not (pinned_splits := record.match_images(dataset, dataset.images)):
        return {}
    pinned_dataset = apply_assignments(dataset, dataset.images, pinned_splits)
    if not split_options.in_sequence and find_leak_issues(pinned_dataset):
        logger.warning(f"The split in {output_directory} leaks, so all images are assigned again.")
        return {}
    logger.info(f"{len(pinned_splits)} images keep their splits. Another --seed reassigns them.")
    return pinned_splits


def _validate_output_directory(output_directory: Path, dataset: AnnotatedDataset) -> None:
    """Reject an output among the dataset's files, where it could replace or hide an image."""
    resolved = output_directory.resolve()
    paths = (path for image in dataset.images for path in (image.path, image.source) if path)
    contains_files = any(path.parent.is_relative_to(resolved) for path in paths)
    if contains_files and resolved.is_relative_to(dataset.root):
        raise UserError(f"{output_directory} contains files of the dataset. Change --out.")


def _find_duplicate_issues(dataset: AnnotatedDataset) -> list[DataIssue]:
    images = dataset.images
    return [
        DataIssue("duplicate", images[duplicate].path, f"a copy of {images[original].path}")
        for duplicate, original in sorted(find_duplicates(images))
    ]


def build_check_report(dataset: AnnotatedDataset) -> dict[str, Any]:
    """Return the dataset's totals and issues, as JSON-serializable values."""
    issues = [*dataset.issues, *find_leak_issues(dataset), *_find_duplicate_issues(dataset)]
    box_counts = dataset.count_boxes(dataset.images).tolist()
    return dict(
        photos=len(dataset.images),
        boxes=sum(box_counts),
        classes=dict(zip(dataset.classes, box_counts, strict=True)),
        roles=dataset.roles,
        splits={split: len(images) for split, images in dataset.splits.items()},
        faults=[issue.to_dict() for issue in issues],
    )
