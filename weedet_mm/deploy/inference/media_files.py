"""Classifying a directory's files as images, videos or other, and reporting every skipped one."""

import mimetypes
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from weedet_mm.data.file_index import (
    MAX_FILES,
    OUTPUT_MARKERS,
    SKIPPED_DIRECTORY_NAMES,
    UNSUPPORTED_IMAGE_SUFFIXES,
)
from weedet_mm.errors import UserError, format_error
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import compute_natural_key

VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".m4v", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".flv", ".wmv", ".asf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".ogv", ".mxf"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
}
ANNOTATION_SUFFIXES = {".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".md"}
SYSTEM_NAMES = {"lost+found", "System Volume Information", "__MACOSX", ".DS_Store", "Thumbs.db"}
MAX_NAMED_FILES = 3


@dataclass
class MediaFiles:
    """The result of `find_media_files`."""

    images: list[Path] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # inputs that cannot be processed
    warnings: list[str] = field(default_factory=list)  # skipped paths that are probably not inputs


def find_media_files(root: Path) -> MediaFiles:
    """Search `root` recursively for images and videos."""
    media = MediaFiles()
    other_paths: dict[str, list[Path]] = defaultdict(list)  # by suffix
    for path in _list_files(root, media):
        suffix = path.suffix.lower()
        if path.name.startswith("."):
            if _is_media(path):
                media.warnings.append(f"Skipped {path}: it is hidden.")
        elif suffix in IMAGE_SUFFIXES:
            media.images.append(path)
        elif suffix in VIDEO_SUFFIXES:
            media.videos.append(path)
        elif _is_media(path):
            media.errors.append(format_unsupported_type(path))
        elif suffix not in ANNOTATION_SUFFIXES:
            other_paths[suffix].append(path)
    for paths in other_paths.values():
        names = ", ".join(map(str, paths[:MAX_NAMED_FILES]))
        if len(paths) > MAX_NAMED_FILES:
            names += f" and {len(paths) - MAX_NAMED_FILES} more of that type"
        media.warnings.append(f"Skipped {names}: not a known image or video type.")
    media.videos.sort()
    return media


def format_unsupported_type(path: Path) -> str:
    """Return the error message for a file whose type cannot be decoded."""
    return f"{path}: this file type is not supported. Convert it to JPEG, PNG, TIFF or MP4."


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        return True
    return mimetypes.types_map.get(suffix, "").startswith(("image/", "video/"))


def _list_files(root: Path, media: MediaFiles) -> list[Path]:
    """List the files under `root`, and report skipped or unreadable directories in `media`."""
    paths: list[Path] = []
    visited: dict[Path, Path] = {}  # by resolved path
    for name, directory_names, file_names in os.walk(
        root, onerror=lambda error: media.errors.append(format_error(error)), followlinks=True
    ):
        directory = Path(name)
        first_path = visited.setdefault(directory.resolve(), directory)
        reason = None if directory == root else _get_skip_reason(directory, first_path, file_names)
        if reason:
            directory_names.clear()
            if _contains_media(directory):
                media.warnings.append(f"Skipped {directory}: {reason}. To process it, name it.")
            continue
        directory_names[:] = sorted(set(directory_names) - SYSTEM_NAMES)
        paths += [
            directory / file_name
            for file_name in sorted(file_names, key=compute_natural_key)
            if file_name not in SYSTEM_NAMES and not file_name.startswith("._")  # macOS metadata
        ]
        if len(paths) > MAX_FILES:
            raise UserError(f"{root} has more than the limit of {MAX_FILES:,} files.")
    return paths


def _get_skip_reason(directory: Path, first_path: Path, file_names: list[str]) -> str | None:
    if first_path != directory:
        return f"it is the same directory as {first_path}"
    if directory.name.startswith((".", "$")):
        return "it is hidden"
    if directory.name.casefold() in SKIPPED_DIRECTORY_NAMES:
        return "its name is that of masks or previews"
    return "it is weedet_mm's output" if OUTPUT_MARKERS.intersection(file_names) else None


def _contains_media(directory: Path) -> bool:
    return any(_is_media(Path(name)) for _, _, names in os.walk(directory) for name in names)
