"""A dataset's predefined split: from a data.yaml, lists, COCO file names or directory names."""

import filecmp
from collections import defaultdict
from pathlib import Path

from weedet_mm.data.file_index import TRAINVAL, parse_split_name
from weedet_mm.data.formats.common import MAX_LIST_MB, enumerate_lines, read_text
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.loading.annotation_index import AnnotationIndex
from weedet_mm.data.loading.yaml_paths import ROBOFLOW_ENTRIES, YamlEntry, resolve_entries
from weedet_mm.data.structures import SPLITS, UNSPLIT
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import casefold_name

Splits = dict[str, list[Path]]


def find_predefined_splits(annotations: AnnotationIndex, issues: list[DataIssue]) -> Splits:
    """Return the splits of the first source that has any. Lists in `splits/` take precedence."""
    explicit_lists: list[Path] = []
    other_lists: list[Path] = []
    for path in annotations.split_lists:
        parent_name = casefold_name(path.parent.name)
        if casefold_name(path.parent.parent.name) != "imagesets" or parent_name == "main":
            (explicit_lists if parent_name == "splits" else other_lists).append(path)
    return _resolve_trainval(
        _read_lists(explicit_lists, annotations, issues)
        or _read_yamls(annotations, issues)
        or _read_lists(other_lists, annotations, issues)
        or dict(annotations.coco_splits)
        or _group_by_directory(annotations)
    )


def resolve_splits(predefined: Splits, annotations: AnnotationIndex, skipped: set[Path]) -> Splits:
    """Return each split's annotated images in file order, and report those in no split."""
    annotated = [image for image in annotations.file_index.images if image in annotations.labels]
    members = {split: set(predefined.get(split, ())) for split in SPLITS}
    for split in ("val", "test"):
        if members[split] == members["train"]:  # a data.yaml that must name a val, and has none
            members[split] = set()
    splits = {split: [image for image in annotated if image in members[split]] for split in SPLITS}
    splits = {split: images for split, images in splits.items() if images}
    if not splits:
        return {UNSPLIT: annotated}
    assigned = skipped.union(*members.values())
    unassigned = [image for image in annotated if image not in assigned]
    if "train" not in splits and unassigned:
        return dict(train=unassigned) | splits
    message = "it is labelled, but left out"
    annotations.issues += [DataIssue("in_no_split", image, message) for image in unassigned]
    return splits


def read_stored_lists(
    paths: list[Path], annotations: AnnotationIndex, issues: list[DataIssue]
) -> tuple[Splits, bool]:
    """Return the splits that `weedet data split` wrote, and whether every path is as written."""
    index = annotations.image_index
    entries = []
    for path in paths:
        for line, name in _read_lines(path, None, issues):
            image = index.find_literal(name, index.root) or index.find_literal(name, index.base)
            entries.append((path, line, name, image))
    literal_images = {image for *_, image in entries}
    splits: Splits = defaultdict(list)
    for path, line, name, image in entries:
        # An image that has moved is never one that another line names.
        matches = [image] if image else index.find(_clean_entry(name), index.base, path.stem)
        images = [match for match in matches if image or match not in literal_images]
        splits[path.stem] += _require_one_image(images, name, path, line, issues)
    return {split: images for split, images in splits.items() if images}, None not in literal_images


def _resolve_trainval(splits: Splits) -> Splits:
    """Move to train each trainval image that no other split has, by path or as a copy."""
    if TRAINVAL not in splits:
        return splits
    trainval = splits.pop(TRAINVAL)
    assigned = {image for images in splits.values() for image in images}
    by_name_and_size = defaultdict(list)
    for image in assigned:
        by_name_and_size[_get_name_and_size(image)].append(image)

    def is_assigned(image: Path) -> bool:
        others = by_name_and_size[_get_name_and_size(image)]
        return image in assigned or any(
            other.is_file() and filecmp.cmp(image, other, shallow=False) for other in others
        )

    train = splits.get("train", []) + [image for image in trainval if not is_assigned(image)]
    return splits | dict(train=train)


def _get_name_and_size(path: Path) -> tuple[str, int | None]:
    return casefold_name(path.name), path.stat().st_size if path.is_file() else None


def _read_lists(paths: list[Path], annotations: AnnotationIndex, issues: list[DataIssue]) -> Splits:
    splits: Splits = defaultdict(list)
    with_train = {path.parent for path in paths if casefold_name(path.stem) == "train"}
    for path in paths:
        split = str(parse_split_name(path.stem))
        if not (split == TRAINVAL and path.parent in with_train):
            splits[split] += _read_list(path, split, annotations, issues)
    return {split: images for split, images in splits.items() if images}


def _read_list(
    path: Path, split: str, annotations: AnnotationIndex, issues: list[DataIssue]
) -> list[Path]:
    images = []
    for line, text in _read_lines(path, annotations.options.encoding, issues):
        matches = annotations.image_index.find(_clean_entry(text), path.parent, split)
        images += _require_one_image(matches, text, path, line, issues)
    return images


def _read_lines(path: Path, encoding: str | None, issues: list[DataIssue]) -> list[tuple[int, str]]:
    try:
        return enumerate_lines(read_text(path, MAX_LIST_MB, encoding))
    except AnnotationParseError as error:
        issues.append(error.to_issue(path))
        return []


def _clean_entry(text: str) -> str:
    return text.strip(' \t,;"')  # as a spreadsheet or "Copy as path" leaves it


def _require_one_image(
    images: list[Path], text: str, path: Path, line: int, issues: list[DataIssue]
) -> list[Path]:
    name = _clean_entry(text)
    if len(images) == 1:
        return images
    if images:
        message = f"{name} fits both {images[0]} and {images[1]}"
        issues.append(DataIssue("ambiguous_photo", path, message, line))
    elif name and name[0] != "#":
        issues.append(DataIssue("missing_photo", path, f"{name} is not here", line))
    return []


def _read_yamls(annotations: AnnotationIndex, issues: list[DataIssue]) -> Splits:
    if not annotations.yamls:
        return {}
    file_index = annotations.file_index
    by_directory = defaultdict(list)
    for image in file_index.images:
        by_directory[image.parent].append(image)
    by_ancestor: dict[Path, list[Path]] = defaultdict(list)
    for directory, images in by_directory.items():
        for ancestor in (directory, *directory.parents):
            by_ancestor[ancestor] += images
    candidates = sorted({*by_ancestor, *file_index.other_files[".txt"]})

    def list_images(entry: YamlEntry, path: Path) -> list[Path]:
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            image = annotations.image_index.find_literal(path.name, path.parent)
            return [image] if image else []
        if not path.is_dir():
            return _read_list(path, entry.split, annotations, issues)
        images = by_ancestor.get(path) or by_ancestor.get(path.resolve(), [])
        if not images or not path.is_relative_to(file_index.base):
            annotations.image_index.unindexed_paths.add(path)
        return images

    splits: Splits = defaultdict(list)
    first_assignments: dict[Path, tuple[Path, set[str]]] = {}
    absent = []
    for description in annotations.yamls:
        yaml_path = description.classes.path
        assignments = defaultdict(set)
        for entry in resolve_entries(description, candidates):
            if entry.path is None:
                absent.append((yaml_path, entry))
            elif images := list_images(entry, entry.path):
                splits[entry.split] += images
                for image in images:
                    assignments[image].add(entry.split)
            else:
                message = f"`{entry.key}` names {entry.written}, which has no images"
                issues.append(DataIssue("empty_split", yaml_path, message))
        for image, image_splits in assignments.items():
            other, other_splits = first_assignments.setdefault(image, (yaml_path, image_splits))
            if image_splits.isdisjoint(other_splits):
                message = f"{image} is in {min(image_splits)}, and {min(other_splits)} in {other}"
                issues.append(DataIssue("conflicting_splits", yaml_path, message))
                break
    for yaml_path, entry in absent:
        unassigned = (image for image in annotations.labels if image not in first_assignments)
        if entry.written not in ROBOFLOW_ENTRIES or any(
            image.is_relative_to(yaml_path.parent) for image in unassigned
        ):
            message = f"`{entry.key}` names {entry.written}, which does not exist"
            issues.append(DataIssue("missing_directory", yaml_path, message))
    return dict(splits)


def _group_by_directory(annotations: AnnotationIndex) -> Splits:
    splits: Splits = defaultdict(list)
    for image in annotations.file_index.images:
        if split := annotations.image_index.get_location(image.parent)[0]:
            splits[split].append(image)
    return dict(splits)
