"""What OpenWeedLocator, which loads a model through Ultralytics, needs beside the NCNN files."""

import logging
import re
from pathlib import Path

import yaml

from weedet_mm.config.settings import STRIDE
from weedet_mm.runtime.bundle import Bundle

SUFFIX = "_ncnn_model"  # this selects the backend
SEGMENTATION = re.compile("[-_]+(?=seg)", re.IGNORECASE)  # in the name, this forces that task

logger = logging.getLogger(__name__)


def format_directory_name(stem: str) -> str:
    """Return a directory name that Ultralytics loads as an NCNN detection model."""
    return SEGMENTATION.sub("", stem) + SUFFIX


def write_metadata(directory: Path, bundle: Bundle) -> None:
    """Write the `metadata.yaml` that Ultralytics reads."""
    content = dict(
        task="detect",
        stride=STRIDE,
        batch=1,
        channels=3,
        imgsz=[bundle.height, bundle.width],
        names=dict(enumerate(map(_normalize_class_name, bundle.classes))),
    )
    (directory / "metadata.yaml").write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")


def print_settings(directory: Path, bundle: Bundle) -> None:
    """Log the lines for OpenWeedLocator's config, or the reason that none would spare the crop."""
    if reason := _get_incompatibility(bundle):
        logger.warning(f"There are no settings for OpenWeedLocator: {reason}")
        return
    name = format_directory_name(directory.name.removesuffix(SUFFIX))
    # No line is indented, since configparser would read it as part of the value above it.
    settings = (
        "[System]\nalgorithm = gog\n\n"
        f"[GreenOnGreen]\nmodel_path = {_escape_interpolation(f'models/{name}')}\n"
        f"confidence = {bundle.threshold:g}\ndetect_classes = {_format_classes(bundle, 'weed')}\n"
    )
    logger.info(
        f"For OpenWeedLocator, copy {directory} to its models/{name}, and set these in its "
        f"config:\n\n{settings}"
    )
    if unassigned := [name for name in bundle.classes if name not in bundle.roles]:
        logger.info(f"These classes have no role, and are not sprayed: {', '.join(unassigned)}.")
    if crop_classes := _format_classes(bundle, "crop"):
        logger.info(
            f"In gog-hybrid mode, detect_classes lists the crop instead: {crop_classes}. "
            "The spraying scores do not describe that mode."
        )


def _get_incompatibility(bundle: Bundle) -> str | None:
    """Return why OpenWeedLocator cannot run `bundle` as it was evaluated, or None if it can."""
    if bundle.tile:
        return (
            f"the model was trained with tile={bundle.tile}, and OpenWeedLocator shrinks the whole "
            "frame instead of cutting tiles. Train without --tile."
        )
    if "weed" not in bundle.roles.values():
        return (
            "no class has the role of weed, and without detect_classes it sprays every class, "
            "crop included. Export with --roles NAME=weed."
        )
    matched_names = {_normalize_class_name(name).lower() for name in bundle.classes} - {""}
    if len(matched_names) < len(bundle.classes):
        return (
            f"it ignores case and splits at commas, so it cannot tell the classes {bundle.classes} "
            "apart. Train with distinct names, by `rename`."
        )
    return None


def _format_classes(bundle: Bundle, role: str) -> str:
    names = [name for name in bundle.classes if bundle.roles.get(name) == role]
    return _escape_interpolation(",".join(map(_normalize_class_name, names)))


def _escape_interpolation(value: str) -> str:
    """Escape configparser's interpolation."""
    return value.replace("%", "%%")


def _normalize_class_name(name: str) -> str:
    """Remove commas: `detect_classes` splits at them, and sprays all classes if none matches."""
    return " ".join(name.replace(",", " ").split())
