"""Finding the files of a dataset, including those that it refers to in other directories."""

from collections.abc import Iterable
from pathlib import Path

from weedet_mm.data.file_index import FileIndex, parse_split_name
from weedet_mm.data.formats.yolo import CLASS_LISTS, read_data_yaml
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.loading.annotation_index import AnnotationIndex
from weedet_mm.data.loading.predefined_splits import (
    Splits,
    find_predefined_splits,
    read_stored_lists,
)
from weedet_mm.data.loading.yaml_paths import get_base_directory, list_literal_entries
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError
from weedet_mm.utils.text import casefold_name


def index_source(
    source: Path, options: ReadOptions, stored_lists: list[Path] | None, resplit: bool
) -> tuple[AnnotationIndex, Splits]:
    """Return the annotations and the predefined splits of `source`.

    Args:
        source: A directory, a data.yaml or a COCO file.
        stored_lists: The lists of a split directory, which replace the splits of `source`.
        resplit: Whether the caller discards the splits, so that their issues do not matter.
    """
    base, referenced = _locate_source(source, options.encoding)
    include_base, source_file = not referenced, source if source.is_file() else None
    while True:
        issues: list[DataIssue] = []
        file_index = FileIndex(base, _add_label_paths(referenced), include_base)
        annotations = AnnotationIndex(file_index, source_file, options, issues)
        if stored_lists is None:
            splits = find_predefined_splits(annotations, [] if resplit else issues)
        else:
            splits, is_literal = read_stored_lists(stored_lists, annotations, issues)
            if not is_literal:  # the lists may include directories that only `source` names
                find_predefined_splits(annotations, [])
        if annotations.image_index.unindexed_paths <= referenced:
            return annotations, splits
        referenced |= annotations.image_index.unindexed_paths


def _locate_source(source: Path, encoding: str | None) -> tuple[Path, set[Path]]:
    """Return the base directory of `source`, and its directories if all are elsewhere."""
    if source.is_dir():
        return source, set()
    directory, suffix = source.parent, source.suffix.lower()
    if suffix == ".json":
        is_nested = casefold_name(directory.name) in ("annotations", "labels")
        return directory.parent if is_nested else directory, set()
    try:
        description = read_data_yaml(source, encoding) if suffix in (".yaml", ".yml") else None
    except AnnotationParseError as error:
        raise UserError(str(error.to_issue(source))) from error
    if description is None:
        raise UserError(
            f"{source} is neither a directory, a data.yaml with `names` or `nc`, nor a COCO file."
        )
    base = get_base_directory(description)
    paths = [entry.path for entry in list_literal_entries(description)]
    external = [path for path in paths if path and not path.is_relative_to(base)]
    return base, set(external) if len(external) == len(paths) else set()


def _add_label_paths(image_paths: Iterable[Path]) -> list[Path]:
    """Return `image_paths`, images or directories, with their label files and class lists."""
    paths, directories = set(), set()
    for path in image_paths:
        is_directory = path.is_dir()
        image_directory = path if is_directory else path.parent
        label_directory, top = _find_label_directory(image_directory)
        if is_directory:
            paths |= {path, label_directory}
        else:
            paths |= {path, label_directory / f"{path.stem}.txt"}
            paths |= {path.with_suffix(suffix) for suffix in (".txt", ".xml", ".json")}
        for directory in (image_directory, label_directory):
            directories |= {
                parent for parent in (directory, *directory.parents) if parent.is_relative_to(top)
            }
    paths |= {directory / name for directory in directories for name in (*CLASS_LISTS, "data.yaml")}
    return sorted(path for path in paths if path.exists())


def _find_label_directory(image_directory: Path) -> tuple[Path, Path]:
    """Return Ultralytics' label directory for `image_directory`, and the dataset's directory."""
    for parent in (image_directory, *image_directory.parents):
        if casefold_name(parent.name) == "images":
            top = parent.parent
            labels = top / "labels" / image_directory.relative_to(parent)
            return labels, top.parent if parse_split_name(top.name) else top
    return image_directory, image_directory
