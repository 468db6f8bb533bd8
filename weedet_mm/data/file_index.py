"""Listing a dataset's files, and interpreting the names of its directories."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from weedet_mm.errors import UserError
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import casefold_name, compute_natural_key

UNSUPPORTED_IMAGE_SUFFIXES = {
    *(".gif", ".jxl", ".jp2", ".j2k", ".jpe", ".psd", ".tga", ".exr", ".hdr"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
    *(".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
MAX_FILES = 1_000_000
SPLIT_MANIFEST_NAME = "weedet_split.json"
CHECK_REPORT_NAME = "weedet_check.json"
STUDY_MARKER_NAME = "weedet_study.json"
# A subdirectory with one of these holds figures that were made from the dataset.
OUTPUT_MARKERS = {CHECK_REPORT_NAME, STUDY_MARKER_NAME}
SKIPPED_DIRECTORY_NAMES = {"segmentationclass", "segmentationobject", "masks", "preview"}
TRAINVAL = "trainval"  # the union of train and val
# Directory names that give the file type, and nothing about where the images were taken.
GENERIC_DIRECTORY_NAMES = {
    *("images", "image", "imgs", "img", "photos", "jpegimages"),
    *("labels", "label", "annotations", "annotation", "xml", "xmls", "txt"),
}
SPLIT_WORDS = dict(
    train="train",
    training="train",
    trainval=TRAINVAL,
    val="val",
    valid="val",
    validation="val",
    test="test",
    testing="test",
)


def parse_split_name(name: str) -> str | None:
    """Return the split that a directory or a list is named for. `test_plot_3` names none."""
    pattern = r"(?:obj_|images_)?([a-z]+?)(?:[-_ ]?(?:\d{4}|data|set|list|images|labels))?"
    match = re.fullmatch(pattern, casefold_name(name))
    return SPLIT_WORDS.get(match[1]) if match else None


@lru_cache(maxsize=4096)
def parse_directory(root: Path, directory: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return the split and the other names: `images/train/plot1` gives "train", ("plot1",)."""
    return split_directory_names(directory.relative_to(root).parts)


def split_directory_names(parts: Iterable[str]) -> tuple[str | None, tuple[str, ...]]:
    """Return the last split that `parts` name, and those that are not generic like `images`."""
    split, names = None, []
    for part in parts:
        if named_split := parse_split_name(part):
            split = named_split
        elif casefold_name(part) not in GENERIC_DIRECTORY_NAMES:
            names.append(part)
    return split, tuple(names)


class FileIndex:
    """Every file under `root` that may matter, in a fixed order.

    Args:
        root: Is kept as `base`. The attribute `root` is the common ancestor of all that is listed.
        extra_paths: Other files and directories to list.
        include_root: Whether to list `root` itself.
    """

    def __init__(
        self, root: Path, extra_paths: Sequence[Path] = (), include_root: bool = True
    ) -> None:
        top_paths = [root, *extra_paths] if include_root else [*extra_paths]
        self.base = root
        self.root = _find_common_directory(top_paths) if extra_paths else root
        self.images: list[Path] = []
        self.other_files: dict[str, list[Path]] = defaultdict(list)  # by suffix, in lower case
        self.skipped_directories: dict[Path, str] = {}  # with the cause
        self._visited: set[Path] = set()
        paths = (
            path for top in top_paths for path in ([top] if top.is_file() else self._walk(top))
        )
        for path in dict.fromkeys(paths):
            suffix = path.suffix.lower()
            (self.images if suffix in IMAGE_SUFFIXES else self.other_files[suffix]).append(path)

    def _walk(self, top: Path) -> Iterator[Path]:
        def raise_error(error: OSError) -> None:
            if Path(error.filename).name not in ("lost+found", "System Volume Information"):
                raise error

        file_count = 0
        for current, children, file_names in os.walk(top, onerror=raise_error, followlinks=True):
            directory = Path(current)
            markers = (
                set()
                if directory == top
                else {SPLIT_MANIFEST_NAME, *OUTPUT_MARKERS} & {*file_names}
            )
            if markers & OUTPUT_MARKERS:
                self.skipped_directories[directory] = f"its {min(markers & OUTPUT_MARKERS)}"
            if markers & OUTPUT_MARKERS or directory.resolve() in self._visited:
                children.clear()
                continue
            self._visited.add(directory.resolve())
            skipped = {name for name in children if casefold_name(name) in SKIPPED_DIRECTORY_NAMES}
            self.skipped_directories |= {directory / child: "its name" for child in sorted(skipped)}
            if SPLIT_MANIFEST_NAME in markers:  # its lists apply only when it is itself the path
                skipped.add("splits")
            children[:] = sorted(
                child
                for child in children
                if child[0] not in ".$"
                and casefold_name(child) != "__macosx"
                and child not in skipped
            )
            if (file_count := file_count + len(file_names)) > MAX_FILES:
                raise UserError(f"{top} holds more than the limit of {MAX_FILES:,} files.")
            for file_name in sorted(file_names, key=compute_natural_key):
                if file_name[0] != ".":
                    yield directory / file_name


def _find_common_directory(paths: list[Path]) -> Path:
    try:
        return Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    except ValueError as error:
        drives = " and ".join(sorted({path.drive for path in paths}))
        raise UserError(f"A dataset must be on one drive, but it has paths on {drives}.") from error
