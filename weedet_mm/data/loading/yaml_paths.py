"""Resolving the paths in a data.yaml: literally where they exist, and otherwise by suffix."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from weedet_mm.data.file_index import SPLIT_WORDS, parse_split_name
from weedet_mm.data.formats.yolo import DataYaml
from weedet_mm.data.loading.image_index import count_common_prefix
from weedet_mm.utils.text import casefold_name

YAML_NULLS = ("", "~", "null", "none")
# Roboflow writes these whether or not it exported them, and wherever its other entries point.
ROBOFLOW_ENTRIES = ("../valid/images", "../test/images")


@dataclass(frozen=True)
class YamlEntry:
    """One path under a split key of a data.yaml."""

    key: str
    written: str
    path: Path | None = None  # None if there is no such directory or list
    # For a match by suffix: the leading parts of the written path and of `path` that differ.
    relocation: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())

    @property
    def split(self) -> str:
        """The split that `key` names."""
        return SPLIT_WORDS[self.key]


def get_base_directory(description: DataYaml) -> Path:
    """Return the directory that `path:` names if it exists, and otherwise the file's own."""
    directory = description.classes.path.parent
    base = _find_literal(_get_written_base(description), directory)
    return base if base and base.is_dir() else directory


def list_literal_entries(description: DataYaml) -> list[YamlEntry]:
    """Return each entry of the split keys, with a `path` where it exists as written."""
    base = get_base_directory(description)
    return [
        YamlEntry(key, written.strip(), _find_literal(written.strip(), base))
        for key, value in description.fields.items()
        if key in SPLIT_WORDS
        for written in (value if isinstance(value, list) else [value])
        if isinstance(written, str) and written.strip().lower() not in YAML_NULLS
    ]


def resolve_entries(description: DataYaml, candidates: Iterable[Path]) -> list[YamlEntry]:
    """Return each entry, with one of `candidates` as its `path` if the dataset has moved.

    A dataset moves as a whole. So an entry that would have moved differently from another, as
    `../farm_b/images/val` beside `images/train`, refers to other data and gets no `path`.
    """
    base, entries = get_base_directory(description), list_literal_entries(description)
    if all(entry.path for entry in entries):
        return entries
    internal_paths = [path for path in candidates if path.is_relative_to(base) and path != base]
    written_base = _get_written_base(description)
    entries = [
        entry if entry.path else _match_suffix(entry, written_base, base, internal_paths)
        for entry in entries
    ]
    located = [
        entry
        for entry in entries
        if entry.path and entry.path.is_relative_to(base) and entry.written not in ROBOFLOW_ENTRIES
    ]

    def is_consistent(entry: YamlEntry) -> bool:
        anchor = PureWindowsPath(entry.written).anchor
        return entry.relocation == ((), ()) or all(
            other.relocation == entry.relocation
            for other in located
            # Absolute paths of two file systems cannot be compared.
            if not anchor or PureWindowsPath(other.written).anchor in ("", anchor)
        )

    return [entry if is_consistent(entry) else replace(entry, path=None) for entry in entries]


def _match_suffix(
    entry: YamlEntry, written_base: str, base: Path, candidates: list[Path]
) -> YamlEntry:
    is_absolute = bool(PureWindowsPath(entry.written).anchor)
    written = _split_path(entry.written if is_absolute else f"{written_base}/{entry.written}")
    matches: dict[int, list[YamlEntry]] = {}
    for path in candidates:
        parts = _split_path(path.relative_to(base).as_posix())
        count = count_common_prefix(written[::-1], parts[::-1])
        removed, added = written[: len(written) - count], parts[: len(parts) - count]
        # Neither does images/ replace a missing test/images, nor farm_a/val a missing farm_b/val.
        is_other_split = (
            removed and parse_split_name(removed[-1]) and not parse_split_name(parts[-1])
        )
        if count and not (removed and added) and not is_other_split:
            is_base = removed in (_split_path(written_base), ())
            if is_base or removed[-1] == casefold_name(base.name):
                removed = ()
            match = replace(entry, path=path, relocation=(removed, added))
            matches.setdefault(count, []).append(match)
    best = matches[max(matches)] if matches else []
    best = [match for match in best if not match.relocation[1]] or best
    return best[0] if len(best) == 1 else entry


def _split_path(written: str) -> tuple[str, ...]:
    parts = PurePosixPath(casefold_name(written).replace("\\", "/")).parts
    return tuple(part for part in parts if part.strip("/") not in ("", ".."))


def _get_written_base(description: DataYaml) -> str:
    written = description.fields.get("path")
    is_specified = isinstance(written, str) and written.lower() not in YAML_NULLS
    return str(written).strip() if is_specified else ""


def _find_literal(written: str, directory: Path) -> Path | None:
    if "\0" in written:
        return None
    expanded = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111
    path = Path(os.path.normpath(directory / expanded))
    if not os.path.exists(path):  # noqa: PTH110
        return None
    return path if path.is_relative_to(directory) else path.resolve()
