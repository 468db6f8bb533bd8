"""Arguments that several commands take."""

import argparse
from typing import Any

from weedet_mm.data.options import CHOICES

READING_FLAG_HELP = dict(
    exif_frame="the orientation in which images with an EXIF rotation were annotated",
    encoding="the codec of text files that are neither UTF-8 nor UTF-16, such as cp1252",
    missing_labels="whether an image with no label file is a background image or is skipped",
    iscrowd="whether a COCO annotation with iscrowd=1 is one object or an ignored region",
    yolo_rows="whether a long YOLO row is a box with extra columns or a polygon",
)


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_non_negative_int(text: str) -> int:
    """Parse an integer of at least 0."""
    return 0 if text == "0" else parse_positive_int(text)


def parse_pair(text: str) -> tuple[str, str]:
    """Split NAME=VALUE at the last `=`."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    if not (name and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def _parse_role(text: str) -> tuple[str, str]:
    name, role = parse_pair(text)
    return name, role.lower()


def _parse_fraction(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def add_roles(parser: argparse.ArgumentParser) -> None:
    """Add `--roles`, parsed as a list of (class name, role) pairs."""
    options: dict[str, Any] = dict(nargs="+", action="extend", type=_parse_role, default=[])
    parser.add_argument("--roles", metavar="NAME=ROLE", help="each ROLE is crop or weed", **options)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that resolve ambiguous annotations. Each `dest` is a `ReadOptions` field."""
    for name, help_text in READING_FLAG_HELP.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", choices=CHOICES.get(name), help=help_text
        )


def add_max_crop_hits(parser: argparse.ArgumentParser) -> None:
    """Add `--max-crop-hits`, parsed as a fraction."""
    help_text = "the fraction of crop plants that spraying may hit, as 0.05 or 5%%"
    parser.add_argument("--max-crop-hits", type=_parse_fraction, metavar="FRACTION", help=help_text)


def add_trusted_configs(parser: argparse.ArgumentParser) -> None:
    """Add `--config`, which names the configs that may be executed to load a checkpoint."""
    parser.add_argument(
        "--config",
        dest="configs",
        action="append",
        default=[],
        metavar="FILE",
        help="for a model with custom modules: its config, which is executed to import them",
    )
