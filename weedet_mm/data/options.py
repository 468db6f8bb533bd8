"""The user's options for reading and splitting a dataset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from weedet_mm.errors import UserError

ROLES = ("crop", "weed")
# The valid values of each `ReadOptions` field that selects one reading of ambiguous annotations.
CHOICES = dict(
    exif_frame=("stored", "upright"),
    missing_labels=("background", "skip"),
    iscrowd=("object", "ignore"),
    yolo_rows=("box", "polygon"),
)


def normalize_class_name(name: str) -> str:
    """Return `name` without its letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass(frozen=True)
class ReadOptions:
    """How to read annotations. The field names are keys of `weedet_split.json`."""

    classes: Sequence[str] | None = None  # those to keep, in order, after renaming
    rename: Mapping[str, str] = field(default_factory=dict)  # two names may merge into one
    roles: Mapping[str, str] = field(default_factory=dict)
    exif_frame: str | None = None  # the orientation in which EXIF-rotated images were annotated
    encoding: str | None = None  # of text files that are neither UTF-8 nor UTF-16
    missing_labels: str | None = None  # what an image with no label file is
    iscrowd: str | None = None  # what a COCO annotation with iscrowd=1 is
    yolo_rows: str | None = None  # what a YOLO row with more than four coordinates is

    def __post_init__(self) -> None:
        if not isinstance(self.rename, Mapping) or not isinstance(self.roles, Mapping):
            raise UserError(f"rename and roles must be dicts, got {self.rename!r}, {self.roles!r}.")
        if not isinstance(self.classes, list | tuple | None):
            raise UserError(f"classes must be a list of class names, got {self.classes!r}.")
        names = [*(self.classes or ()), *self.rename, *self.rename.values(), *self.roles]
        if not all(isinstance(name, str) for name in names):
            raise UserError(f"Class names must be strings, got {names}. Quote any number.")
        for name, role in self.roles.items():
            if role not in ROLES:
                raise UserError(f"roles[{name!r}] must be crop or weed, got {role!r}.")
        for setting, choices in CHOICES.items():
            if (value := getattr(self, setting)) not in (None, *choices):
                raise UserError(f"{setting} must be {' or '.join(choices)}, got {value!r}.")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(
                    f"encoding must name a text codec, such as cp1252, got {self.encoding!r}."
                ) from error

    def merge(self, overrides: "ReadOptions") -> "ReadOptions":
        """Return a copy in which each option that `overrides` sets wins. Dicts merge by key.

        A class that `overrides` renames keeps its role and its index in `classes`.
        """
        renamed = {normalize_class_name(name) for name in self.rename}
        new_names = {normalize_class_name(old): new for old, new in overrides.rename.items()}

        def get_new_name(name: str) -> str:
            key = normalize_class_name(name)
            return name if key in renamed else new_names.get(key, name)

        classes = self.classes and [get_new_name(name) for name in self.classes]
        rename = {old: get_new_name(new) for old, new in self.rename.items()}
        roles = {get_new_name(name): role for name, role in self.roles.items()}
        inherited = replace(self, classes=classes)
        values = {name: value for name, value in vars(overrides).items() if value is not None}
        values |= dict(rename=rename | {**overrides.rename}, roles=roles | {**overrides.roles})
        return replace(inherited, **values)


@dataclass(frozen=True)
class SplitOptions:
    """How to assign images to splits. The field names are keys of `weedet_split.json`."""

    ratios: Sequence[float] = (8, 1, 1)  # train, val, test
    seed: int = 0
    group_by: str | None = None  # "folder", or a regular expression for the file name
    in_sequence: bool = False  # split each class's images in file name order

    def __post_init__(self) -> None:
        ratios = [
            ratio for ratio in self.ratios if isinstance(ratio, int | float) and 0 <= ratio < inf
        ]
        if not len(ratios) == len(self.ratios) == 3 or not (ratios[0] and ratios[1]):
            raise UserError(
                f"ratios must be three positive numbers, such as 8:1:1, got {self.ratios}. "
                "Only the last, for test, may be 0."
            )
        if self.seed < 0:
            raise UserError(f"seed must not be negative, got {self.seed}.")
        if self.in_sequence and self.group_by:
            raise UserError(f"in_sequence cannot be combined with group_by={self.group_by!r}.")
