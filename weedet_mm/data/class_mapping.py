"""Class names: one spelling each, their roles, and choosing or renaming them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from weedet_mm.data.formats.common import RawBox
from weedet_mm.data.issues import DataIssue
from weedet_mm.data.options import ReadOptions, normalize_class_name
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.utils.text import compute_natural_key


def reconcile_spellings(
    listed_names: Sequence[str],
    sourced_boxes: Iterable[tuple[Path, RawBox]],
    root: Path,
    issues: list[DataIssue],
) -> dict[str, str]:
    """Map each spelling to its canonical class name: `listed_names` first, then by name."""
    counts: Counter[str] = Counter()
    first_lines: dict[tuple[str, Path], int | None] = {}
    for path, box in sourced_boxes:
        counts[box.name] += 1
        first_lines.setdefault((box.name, path), box.line)
    canonical_names: dict[str, str] = {}
    for name in [*listed_names, *sorted(counts, key=lambda name: (-counts[name], name))]:
        canonical_names.setdefault(name.casefold(), name)
    unused = dict.fromkeys((name, root) for name in listed_names if not counts[name])
    for (name, path), line in (first_lines | unused).items():
        if (canonical := canonical_names[name.casefold()]) != name:
            issues.append(DataIssue("class_case", path, f"{name!r} is read as {canonical!r}", line))
    names = [*listed_names, *sorted(counts, key=compute_natural_key)]
    return {name: canonical_names[name.casefold()] for name in names}


def parse_role(name: str) -> str | None:
    """Return the role in WeedCOCO's `weed: lolium rigidum` or in `crop`. A species has none."""
    normalized = unicodedata.normalize("NFKC", name)  # full-width letters and punctuation
    match = re.fullmatch(r"(crop|weed)s?\s*([:(].*|\.)?", normalized, re.IGNORECASE)
    return match[1].lower() if match else None


def apply_options(
    dataset: AnnotatedDataset, options: ReadOptions, required: ReadOptions | None = None
) -> AnnotatedDataset:
    """Rename and select classes, and set their roles.

    Args:
        required: Those of `options` in which a class name that the data lacks is an error.
    """

    def validate_names(setting: str, names: Iterable[str], valid_names: Sequence[str]) -> None:
        for name in names:
            if find_class_name(name, valid_names) is None:
                raise UserError(
                    f"{setting} names {name!r}, which {dataset.root} does not have. It lists "
                    f"{list(getattr(required, setting))}, and the data has {list(valid_names)}."
                )

    new_names = {name: name for name in dataset.classes}
    for old, new in options.rename.items():
        if match := find_class_name(old, dataset.classes):
            new_names[match] = new
    classes = list(dict.fromkeys(new_names.values()))
    if required:
        unapplied = [
            old for old, new in required.rename.items() if not find_class_name(new, classes)
        ]
        validate_names("rename", unapplied, dataset.classes)
        validate_names("roles", required.roles, classes)
        validate_names("classes", required.classes or (), classes)
    role_overrides = {find_class_name(name, classes): role for name, role in options.roles.items()}
    file_roles: dict[str, set[str]] = {name: set() for name in classes}
    for name, role in dataset.roles.items():
        new_name = new_names[name]
        file_roles[new_name].add((new_name != name and parse_role(new_name)) or role)
    if options.classes is not None:
        selected = (find_class_name(name, classes) for name in options.classes)
        classes = list(dict.fromkeys(filter(None, selected))) or classes
    box_counts = zip(dataset.classes, dataset.count_boxes(dataset.images), strict=True)
    issues = [
        DataIssue("class_left_out", dataset.root, f"{name} is not in `classes` ({count} boxes)")
        for name, count in box_counts
        if count and new_names[name] not in classes
    ]
    new_names = {old: new for old, new in new_names.items() if new in classes}
    dataset = dataset.remap_classes(classes, new_names)
    roles = {
        name: role_overrides.get(name)
        or (min(file_roles[name]) if len(file_roles[name]) == 1 else parse_role(name))
        for name in classes
    }
    resolved_roles = {name: role for name, role in roles.items() if role}
    return replace(dataset, roles=resolved_roles, issues=[*dataset.issues, *issues])


def reorder_classes(
    dataset: AnnotatedDataset, classes: Sequence[str], model_name: str
) -> AnnotatedDataset:
    """Renumber the labels, by name, to a model's classes, which must include all that occur."""
    new_names = {old: new for old in dataset.classes if (new := find_class_name(old, classes))}
    box_counts = zip(dataset.classes, dataset.count_boxes(dataset.images), strict=True)
    if any(count and name not in new_names for name, count in box_counts):
        raise UserError(
            f"The classes differ. {model_name} has {list(classes)}, and {dataset.root} has "
            f"{list(dataset.classes)}. The `rename` and `classes` settings can match them."
        )
    return dataset.remap_classes(classes, new_names)


def find_class_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the one of `candidates` that equals `name`, up to case, spaces and underscores."""
    key = normalize_class_name(name)
    matches = [other for other in candidates if normalize_class_name(other) == key]
    return name if name in matches else matches[0] if len(matches) == 1 else None
