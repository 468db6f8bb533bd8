"""Reporting the images and the labelled directories in a dataset that are not read."""

import re
from collections.abc import Collection
from pathlib import Path

from weedet_mm.data.file_index import UNSUPPORTED_IMAGE_SUFFIXES, FileIndex
from weedet_mm.data.issues import DataIssue
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import casefold_name

LABEL_SUFFIXES = (".txt", ".xml", ".json")
COCO_NAME = re.compile(r".*(annotations|instances|coco|labels|train|val|test).*\.json")


def report_ignored_files(file_index: FileIndex, orphan_stems: Collection[str]) -> list[DataIssue]:
    """Return a warning per unsupported image, and per skipped directory with labelled images."""
    issues = [
        DataIssue("unsupported_image", path, f"{suffix} images are not read")
        for suffix in sorted(UNSUPPORTED_IMAGE_SUFFIXES & file_index.other_files.keys())
        for path in file_index.other_files[suffix]
    ]
    contents = {directory: _list_files(directory) for directory in file_index.skipped_directories}
    label_stems = {
        casefold_name(path.stem)
        for paths in contents.values()
        for path in paths
        if path.suffix.lower() in LABEL_SUFFIXES
    }.union(orphan_stems)
    read_images = set(file_index.images) if contents else set()
    for directory, paths in contents.items():
        has_coco_file = any(
            COCO_NAME.fullmatch(casefold_name(path.name))
            for path in paths
            if path.parent in (directory, directory / "annotations")
        )
        image_count = sum(
            path.suffix.lower() in IMAGE_SUFFIXES
            and path not in read_images
            and (has_coco_file or casefold_name(path.stem) in label_stems)
            for path in paths
        )
        if image_count:
            cause = file_index.skipped_directories[directory]
            message = f"it has {image_count} labelled images, but is not read because of {cause}"
            issues.append(DataIssue("skipped_directory", directory, message))
    return issues


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*.*") if not path.name.startswith(".")]
