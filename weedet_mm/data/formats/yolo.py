"""YOLO text: a row is a class index, then a box or a polygon in fractions of the image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from weedet_mm.data.file_index import SPLIT_WORDS
from weedet_mm.data.formats.common import (
    RawAnnotations,
    RawBox,
    decode_lossily,
    decode_text,
    enumerate_lines,
    parse_number,
    read_bytes,
    read_text,
)
from weedet_mm.data.formats.geometry import compute_polygon_box
from weedet_mm.data.formats.pseudo_labels import compute_name_code, mark_yolo_rows, read_yolo_marks
from weedet_mm.data.issues import AnnotationParseError, DataIssue
from weedet_mm.data.options import ROLES, ReadOptions
from weedet_mm.data.structures import ImageRecord
from weedet_mm.utils.text import casefold_name, normalize_name

CLASS_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
MAX_CLASSES = 10_000
MAX_YAML_MB = 1


@dataclass(frozen=True)
class ClassList:
    """The class names by index in a data.yaml, or in a text file such as classes.txt."""

    path: Path
    names: dict[int, str]  # empty for a data.yaml with `nc` alone
    has_keypoints: bool = False  # the numbers after a box are then not a polygon
    class_count: int | None = None  # a data.yaml's `nc`
    skipped_line: int | None = None  # the first blank or comment line that may have an index


@dataclass(frozen=True)
class DataYaml:
    """The content of an Ultralytics data.yaml."""

    classes: ClassList
    fields: dict[str, object]  # every field, with keys in lower case and values as text
    roles: dict[str, str]


class _TextLoader(yaml.BaseLoader):
    """Keeps all values as text, so that a class can be called "no" or "007"."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        values: dict[str, object] = {}
        for key_node, value_node in node.value:
            key, value = str(key_node.value).lower(), self.construct_object(value_node, deep=True)
            is_read = key.isdecimal() or key in ("names", "nc", "path", *SPLIT_WORDS)
            if is_read and values.setdefault(key, value) != value:
                raise AnnotationParseError(f"`{key}` has two values", key_node.start_mark.line + 1)
        return super().construct_mapping(node, deep)


def read_class_list(path: Path, encoding: str | None = None) -> ClassList:
    """Parse a text file with one class name per line."""
    lines = enumerate_lines(read_text(path, encoding=encoding))
    # LabelImg strips leading blank lines, and gives each later one an index.
    skipped_lines = [first + 1 for (first, _), (second, _) in pairwise(lines) if second > first + 1]
    skipped_lines += [number for number, line in lines if line.startswith("# ")]
    names = dict(enumerate(normalize_name(line) for _, line in lines))
    return ClassList(path, names, skipped_line=min(skipped_lines, default=None))


def read_data_yaml(path: Path, encoding: str | None = None) -> DataYaml | None:
    """Parse the data.yaml at `path`, or return None if it is other YAML."""
    data = read_bytes(path, MAX_YAML_MB)
    if casefold_name(path.name) == "data.yaml" and not data.strip():
        raise AnnotationParseError("the file is empty")
    keys = {key.lower() for key in re.findall(r"\b(\w+)['\"\s]*:", decode_lossily(data))}
    if "names" not in keys and not ("nc" in keys and keys & SPLIT_WORDS.keys()):
        return None
    try:
        content = yaml.load(decode_text(data, encoding).expandtabs(2), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "too deep")
        raise AnnotationParseError(f"not valid YAML: {problem}", mark and mark.line + 1) from error
    fields = {key.lower(): value for key, value in content.items()} if type(content) is dict else {}
    if "names" not in fields and not ("nc" in fields and fields.keys() & SPLIT_WORDS.keys()):
        return None
    for key in fields.keys() & SPLIT_WORDS.keys():
        entries = fields[key] if isinstance(fields[key], list) else [fields[key]]
        if not all(isinstance(entry, str) for entry in entries):
            raise AnnotationParseError(f"`{key}` must be a path or a list of paths")
    count = fields.get("nc")
    class_count = int(count) if isinstance(count, str) and re.fullmatch(r"\d{1,9}", count) else None
    names = _parse_names(fields["names"]) if "names" in fields else {}
    if "names" in fields and class_count not in (None, len(names)):
        raise AnnotationParseError(f"`nc` is {class_count}, but `names` has {len(names)}")
    classes = ClassList(path, names, "kpt_shape" in fields, class_count)
    return DataYaml(classes, fields, _parse_roles(fields.get("roles")))


def _parse_names(names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", key) and isinstance(name, str) and name.strip()
        for key, name in names.items()
    ):
        raise AnnotationParseError("`names` must list the classes, or map their indices to them")
    return {int(key): normalize_name(names[key]) for key in sorted(names, key=int)}


def _parse_roles(roles: object) -> dict[str, str]:
    if not isinstance(roles, dict):
        return {}
    for name, role in roles.items():
        if not isinstance(role, str) or casefold_name(role) not in ROLES:
            raise AnnotationParseError(f"the role of {name} must be crop or weed")
    return {normalize_name(name): casefold_name(role) for name, role in roles.items()}


def is_yolo_file(path: Path) -> bool:
    """Return whether the file at `path` starts with a class index and four numbers."""
    try:
        text = decode_lossily(read_bytes(path)[:400])
    except AnnotationParseError:
        return False
    return bool(re.match(r"\s*\d+(\.0*)?([\s,;]+[-+.,\deE]+){4}", text[:200]))


def read_yolo(
    path: Path, classes: ClassList | None, options: ReadOptions, issues: list[DataIssue]
) -> RawAnnotations:
    """Parse a YOLO label file. An invalid row is added to `issues`, and the others are kept."""
    labels = RawAnnotations(path, is_normalized=True)
    row_type = "box" if classes and classes.has_keypoints else options.yolo_rows
    rows = enumerate_lines(read_text(path, encoding=options.encoding))
    name_codes = read_yolo_marks([row for _, row in rows])
    labels.has_pseudo_labels = bool(name_codes)
    for index, name_code in name_codes.items():
        if classes and (name := classes.names.get(index)) and compute_name_code(name) != name_code:
            message = f"class {index} was not {name!r} when written, as {classes.path} now says"
            issues.append(DataIssue("rewritten_class_list", path, message))
    for line, row in rows:
        if not (row := row.partition("#")[0].strip(" \t,;")):
            continue
        try:
            index, values = _parse_row(row)
            name = _get_class_name(index, classes)
            box = _build_box(name or "", values, row_type, line)
        except AnnotationParseError as error:
            issues.append(DataIssue("unreadable_labels", path, str(error), line))
            continue
        if name is not None:
            labels.boxes.append(box)
        elif classes:
            count = len(classes.names) or classes.class_count
            message = f"class {index}, but {classes.path} names only {count}"
            issues.append(DataIssue("unknown_class", path, message, line))
    return labels


def report_triangles(directory_labels: list[RawAnnotations]) -> list[DataIssue]:
    """Return an issue per file with rows of six values, unless other rows are longer polygons."""
    if any(box.vertex_count > 3 for labels in directory_labels for box in labels.boxes):
        return []
    message = (
        "6 numbers follow the class: a triangle, or a box with 2 extra columns, such as a "
        "confidence and a track id"
    )
    return [
        DataIssue("ambiguous_yolo_row", labels.source, message, lines[0])
        for labels in directory_labels
        if (lines := [box.line for box in labels.boxes if box.vertex_count])
    ]


def _parse_row(row: str) -> tuple[int, list[float]]:
    fields = re.split(r"\s*;\s*|\s*,\s+|\s+,?", row)  # leaves decimal commas alone
    try:
        index, *values = map(parse_number, row.split(",") if len(fields) == 1 else fields)
    except ValueError as error:
        raise AnnotationParseError(f"expected numbers, got {row[:60]!r}") from error
    if not (index.is_integer() and 0 <= index < MAX_CLASSES):
        message = f"the class index must be an integer from 0 to {MAX_CLASSES - 1}, got {index:g}"
        raise AnnotationParseError(message)
    return int(index), values


def _get_class_name(index: int, classes: ClassList | None) -> str | None:
    if classes and classes.names:
        return classes.names.get(index)
    is_beyond_count = classes and classes.class_count is not None and index >= classes.class_count
    return None if is_beyond_count else str(index)


def _build_box(name: str, values: list[float], row_type: str | None, line: int) -> RawBox:
    count = len(values)
    if count == 4 or (count > 4 and row_type == "box"):
        x, y, width, height = values[:4]
        return RawBox(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), line)
    if count >= 6 and count % 2 == 0:
        return RawBox(name, compute_polygon_box(values), line, vertex_count=count // 2)
    message = f"{count} numbers follow the class: a box has 4, and a polygon has pairs"
    if count > 4:
        message += ". To ignore extra columns, such as a score, set --yolo-rows or yolo_rows='box'"
    raise AnnotationParseError(message)


def format_yolo(image: ImageRecord, classes: Sequence[str]) -> str:
    """Return one row per box: class index, centre x, centre y, width and height, normalized."""
    fractions = (image.boxes / (image.size * 2)).tolist()
    rows = [
        f"{label} {(x1 + x2) / 2:.8f} {(y1 + y2) / 2:.8f} {x2 - x1:.8f} {y2 - y1:.8f}"
        for (x1, y1, x2, y2), label in zip(fractions, image.labels, strict=True)
    ]
    if image.has_pseudo_labels:
        rows = mark_yolo_rows(rows, [classes[label] for label in image.labels])
    return "".join(f"{row}\n" for row in rows)
