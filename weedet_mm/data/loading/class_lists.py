"""Selecting the class list that names the class indices in each directory of YOLO labels."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path

from weedet_mm.data.formats.common import decode_lossily, enumerate_lines, read_bytes
from weedet_mm.data.formats.yolo import ClassList
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.loading.image_index import ImageIndex
from weedet_mm.utils.text import casefold_name, normalize_name

# Other tools' names for a class list. They are not read, since some start with extra entries.
OTHER_LIST_NAME = re.compile(
    r".*\.names|(class(es)?|labels?|names?|categories)([-_ ]?(names|list|map))?\.txt"
)


class ClassLists:
    """The class lists of a dataset, by the directory that each applies to.

    Args:
        yaml_lists: Those in data.yaml files. Each applies to every directory beneath it.
        text_lists: Those in files such as classes.txt.
    """

    def __init__(
        self, yaml_lists: list[ClassList], text_lists: list[ClassList], issues: list[DataIssue]
    ) -> None:
        self.names: list[str] = []  # in class order
        self._issues = issues
        self._yaml_lists = yaml_lists
        self._by_directory: dict[Path, ClassList] = {}
        named_yamls = [class_list for class_list in yaml_lists if class_list.names]
        for class_list in [
            *named_yamls,
            *(candidate for candidate in text_lists if candidate.names),
        ]:
            path = class_list.path
            enclosing = (other for other in named_yamls if path.is_relative_to(other.path.parent))
            selected = self._by_directory.get(path.parent) or next(enclosing, class_list)
            self._by_directory[path.parent] = selected
            # A list that LabelImg has truncated is no conflict.
            names = class_list.names
            if any(
                casefold_name(selected.names.get(index, "")) != casefold_name(names[index])
                for index in names
            ):
                message = f"its classes are not those of {selected.path}"
                issues.append(DataIssue("conflicting_labels", path, message))
            self.names += selected.names.values()

    def select(
        self,
        directories: list[Path],
        other_directories: Iterable[Path],
        index: ImageIndex,
        other_paths: Iterable[Path],
    ) -> dict[Path, ClassList | None]:
        """Return the list for each of `directories`, and report each that is ambiguous.

        Args:
            directories: Those that contain YOLO labels.
            other_directories: Those that contain labels in other formats.
            other_paths: Text files that are neither labels nor class lists.
        """
        label_ancestors = {
            ancestor
            for directory in (*directories, *other_directories)
            for ancestor in _list_ancestors(directory)
        }
        selection = {path: self._select_list(path, index, label_ancestors) for path in directories}
        self._report_unread_lists(selection, other_paths)
        gaps = {entry.path: entry.skipped_line for entry in selection.values() if entry}
        message = "a blank or comment line precedes a class; tools differ in whether it counts"
        self._issues += [
            DataIssue("class_list_gap", path, message, line) for path, line in gaps.items() if line
        ]
        return selection

    def _report_unread_lists(
        self, selection: dict[Path, ClassList | None], other_paths: Iterable[Path]
    ) -> None:
        """Report a file such as labels.txt that is nearer than the selected list, and differs."""
        paths_by_directory = defaultdict(list)
        for path in other_paths:
            paths_by_directory[path.parent].append(path)
        read_lines = cache(_read_lines)
        first_unread = None  # the reference for directories whose classes have no names
        for directory, class_list in selection.items():
            names = [*map(casefold_name, class_list.names.values())] if class_list else []
            nearer = takewhile(
                lambda parent: parent not in self._by_directory, _list_ancestors(directory)
            )
            for path in [path for parent in nearer for path in paths_by_directory[parent]]:
                lines = read_lines(path)
                has_list_name = OTHER_LIST_NAME.fullmatch(casefold_name(path.name))
                if not has_list_name and set(lines).isdisjoint(names):
                    continue
                first_unread = first_unread or path
                reference = class_list.path if class_list and names else first_unread
                if lines != (names or read_lines(reference))[: len(lines)]:
                    message = f"it may list the classes of {directory}, and is not like {reference}"
                    self._issues.append(DataIssue("ambiguous_class_list", path, message))

    def _select_list(
        self, directory: Path, index: ImageIndex, annotated_directories: set[Path]
    ) -> ClassList | None:
        for parent in _list_ancestors(directory):
            if parent in self._by_directory:
                return self._by_directory[parent]
        if not self._by_directory:
            message = "classes are named by index"
            self._issues.append(DataIssue("no_class_names", directory, message))
            for class_list in self._yaml_lists:
                if directory.is_relative_to(class_list.path.parent):
                    return class_list
            return None
        # A list applies outside its directory if it has no labels there, if the two directories
        # are splits of one dataset, or if it is in a data.yaml that refers to other directories.
        names = index.get_location(directory)[1]
        is_external = not directory.is_relative_to(index.base)
        shared = [
            class_list
            for parent, class_list in self._by_directory.items()
            if parent not in annotated_directories
            or index.get_location(parent)[1] == names
            or (is_external and parent.is_relative_to(index.base))
        ]
        if not shared:
            other = next(iter(self._by_directory.values()))
            message = f"it has no class list, and {other.path} belongs to other labels"
            self._issues.append(DataIssue("ambiguous_class_list", directory, message))
        elif other_lists := [other for other in shared if other.names != shared[0].names]:
            message = f"it has no class list; {shared[0].path} and {other_lists[0].path} differ"
            self._issues.append(DataIssue("ambiguous_class_list", directory, message))
        return next(iter(shared), None)


def _list_ancestors(directory: Path) -> list[Path]:
    return [directory, *directory.parents]


def _read_lines(path: Path) -> list[str]:
    try:
        text = decode_lossily(read_bytes(path))
    except AnnotationParseError:  # too large for a class list, or not readable
        return []
    return [casefold_name(normalize_name(line)) for _, line in enumerate_lines(text)]
