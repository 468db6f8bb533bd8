"""The kinds of issue that a dataset can have, each with its severity and its fix."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ERROR = "error"  # the annotations are ambiguous or unusable, so training stops
REPAIRED = "repaired"  # the repair is unambiguous, and is made only in memory
WARNING = "warning"

ISSUE_KINDS = {
    "unreadable_photo": (ERROR, "Replace the image, or remove it and its labels."),
    "missing_photo": (ERROR, "Restore the image, or remove this entry."),
    "unreadable_labels": (ERROR, "Correct the file, or save it again from the labelling tool."),
    "ambiguous_photo": (ERROR, "Give the images different names."),
    "conflicting_labels": (ERROR, "Keep one of the two, or name a data.yaml or COCO file as PATH."),
    "unknown_class": (ERROR, "Restore the full class list. LabelImg may have rewritten it."),
    "impossible_box": (ERROR, "Correct or delete the box."),
    "size_mismatch": (ERROR, "Use the image that was labelled, or correct the recorded size."),
    "exif_in_doubt": (
        ERROR,
        "Set --exif-frame or exif_frame to the orientation in which the images were annotated: "
        "'stored' (EXIF ignored) or 'upright' (EXIF applied).",
    ),
    "missing_directory": (ERROR, "Correct the path, or remove the key."),
    "conflicting_splits": (ERROR, "Name one of the two data.yaml files as PATH."),
    "ambiguous_class_list": (ERROR, "Put a classes.txt beside these labels, or above them."),
    "class_list_gap": (ERROR, "Delete the line if it has no index, or else put a name on it."),
    "missing_labels": (
        ERROR,
        "Label the image, or set --missing-labels or missing_labels: 'background' if such images "
        "show no plants, or 'skip'.",
    ),
    "ambiguous_iscrowd": (
        ERROR,
        "Set --iscrowd or iscrowd: 'object' to train and evaluate on each as one plant, or "
        "'ignore' if they are crowd regions.",
    ),
    "ambiguous_yolo_row": (
        ERROR,
        "Set --yolo-rows or yolo_rows: 'box' to ignore the extra columns, or 'polygon'.",
    ),
    "rewritten_class_list": (
        ERROR,
        "Restore the model's class list, and check the classes in the files saved since. LabelImg "
        "rewrites the list unless it is started with it: labelImg IMAGES classes.txt.",
    ),
    "image_suffix": (REPAIRED, "Correct the extension in `file_name`."),
    "exif_clash": (REPAIRED, "Save the labels again with a tool that follows EXIF."),
    "missing_size": (REPAIRED, "Record the image's width and height."),
    "box_past_edge": (REPAIRED, "Move the box inside the image."),
    "swapped_corners": (REPAIRED, "Swap the box's minimum and maximum."),
    "empty_box": (REPAIRED, "Delete the box."),
    "class_case": (REPAIRED, "Spell the class one way."),
    "orphan_labels": (WARNING, "Restore the image, or delete the labels."),
    "unlabelled_photo": (WARNING, "Label it. An empty label file marks a background image."),
    "repeated_box": (WARNING, "Delete one of the two."),
    "class_left_out": (WARNING, "Add the class to `classes` to train on it."),
    "no_box": (WARNING, "Give the annotation a bbox or a polygon."),
    "no_class_names": (WARNING, "Add a classes.txt with one name per line."),
    "in_no_split": (WARNING, "Add it to a split, or run `weedet data split`."),
    "label_directory": (WARNING, "If they do belong together, rename it to `labels`."),
    "empty_split": (WARNING, "Add the images, or remove the key."),
    "crowd_region": (WARNING, "Set --iscrowd or iscrowd to 'ignore', or to 'object' for plants."),
    "unsupported_image": (WARNING, "Convert it to JPEG or PNG."),
    "skipped_directory": (WARNING, "Move its images and labels to another directory."),
    "pseudo_label": (WARNING, "Review the boxes, and save the file from the annotation tool."),
    "duplicate": (WARNING, "Keep duplicates in one split, as `weedet data split` does."),
    "leak": (WARNING, "Split again with `weedet data split`."),
}


@dataclass(frozen=True, slots=True)
class DataIssue:
    """One finding of the data check. `kind` is a key of `ISSUE_KINDS`."""

    kind: str
    file: Path
    message: str
    line: int | None = None

    @property
    def severity(self) -> str:
        """`ERROR`, `REPAIRED` or `WARNING`."""
        return ISSUE_KINDS[self.kind][0]

    @property
    def fix(self) -> str:
        """The instruction that tells the user how to resolve it."""
        return ISSUE_KINDS[self.kind][1]

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        """Return the issue as `weedet data check --json` prints it."""
        fields = dict(severity=self.severity, kind=self.kind, file=str(self.file), line=self.line)
        return fields | dict(message=self.message, fix=self.fix)


class AnnotationParseError(Exception):
    """A label file, or one line of it, cannot be parsed."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line

    def to_issue(self, path: Path) -> DataIssue:
        """Return this error as an issue of the label file at `path`."""
        return DataIssue("unreadable_labels", path, str(self), self.line)


class TextDecodeError(AnnotationParseError):
    """A text file that is not valid in `encoding`."""

    def __init__(self, encoding: str, line: int) -> None:
        super().__init__(
            f"not valid {encoding}, the assumed encoding. Save it as UTF-8, or name its codec "
            "with --encoding or the `encoding` setting, such as cp1252, cp1251 or gbk",
            line,
        )


def format_issue_counts(issues: Iterable[DataIssue], severity: str) -> str:
    """Return the count of each kind that has `severity`, such as "empty box (2), leak (1)"."""
    counts = Counter(issue.kind for issue in issues if issue.severity == severity)
    return ", ".join(f"{kind.replace('_', ' ')} ({count})" for kind, count in counts.items())
