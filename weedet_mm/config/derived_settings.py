"""The derived settings, and telling a user's value for one from a stale copy."""

import copy
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

from weedet_mm.data.structures import SPLITS
from weedet_mm.errors import UserError

CHECKSUMS = "derived_checksums"  # in a run's config.py
# For each derived key, the top-level setting that controls it.
SOURCES = dict(
    data_root="data",
    size="size",
    input_side="size",
    tile="tile",
    metainfo="classes",
    num_classes="classes",
    max_detections="max_detections",
)


@dataclass(frozen=True)
class DerivedSetting:
    """One occurrence of a derived key, with the value that it had when it was found."""

    section_path: str
    section: dict[str, Any]
    key: str
    value: Any

    def clear(self) -> None:
        self.section[self.key] = {} if self.key == "metainfo" else None


def find_derived_settings(settings: Mapping[str, Any]) -> list[DerivedSetting]:
    """Return the derived settings that have a value."""
    dataset_paths = [f"{split}_dataloader.dataset" for split in SPLITS]
    derived = []
    for path, section in _walk_sections(dict(settings)):
        if path in dataset_paths:
            keys = ["data_root", "size", "tile", "metainfo"]
        elif path == "train_cfg.augment" or section.get("type") == "Letterbox":
            keys = ["size"]
        elif path == "val_evaluator":
            keys = ["max_detections"]
        elif path == "model.backbone":  # its `num_classes` counts ImageNet's
            keys = ["input_side"]
        else:
            keys = ["input_side", "num_classes"] if path.split(".")[0] == "model" else []
        derived += [
            DerivedSetting(path, section, key, copy.deepcopy(section[key]))
            for key in keys
            if section.get(key) not in (None, {})
        ]
    return derived


def validate_derived_settings(configured: list[DerivedSetting]) -> None:
    """Raise if resolving has replaced a value in `configured` with a different one."""
    for setting in configured:
        value, resolved = setting.value, setting.section[setting.key]
        if setting.key == "data_root":
            is_same = Path(str(value)).expanduser().resolve() == Path(resolved).resolve()
        elif setting.key == "metainfo":
            keys = value.keys() & {"classes", "roles"} if isinstance(value, dict) else None
            is_same = keys is not None and all(list(value[k]) == list(resolved[k]) for k in keys)
        else:
            is_same = value == resolved
        if not is_same:
            raise UserError(
                f"{setting.section_path}.{setting.key}={value} cannot take effect: it is derived, "
                f"and is {resolved} here. Set it to None, and use the top-level setting "
                f"`{SOURCES[setting.key]}` instead."
            )


def compute_checksums(settings: Mapping[str, Any]) -> dict[str, int]:
    """Compute, for each derived key, the checksum of its most common value."""
    checksums = defaultdict(list)
    for setting in find_derived_settings(settings):
        checksums[setting.key].append(_compute_checksum(setting.value))
    return {key: mode(values) for key, values in checksums.items()}


def clear_unedited_settings(settings: dict[str, Any]) -> None:
    """If `settings` are a run's config.py, clear the derived values that nobody has edited since.

    They can then follow other data or another size.
    """
    derived, checksums = find_derived_settings(settings), settings.pop(CHECKSUMS, None)
    if checksums is None:
        if sum(setting.key in ("data_root", "size", "metainfo") for setting in derived) < 10:
            return  # resolving sets those three in three datasets, and the augmenter's size
        checksums = compute_checksums(settings)
        if settings.get("data"):  # if the two differ, either may be the edited one
            del checksums["data_root"]
    for setting in derived:
        is_unedited = checksums.get(setting.key) == _compute_checksum(setting.value)
        if is_unedited or setting.value == settings.get(SOURCES[setting.key]):
            setting.clear()


def _compute_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode())


def _walk_sections(node: object, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each dict inside `node`, with its dotted key."""
    if isinstance(node, dict):
        yield path, node
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk_sections(child, f"{path}.{key}" if path else str(key))
