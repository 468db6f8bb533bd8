"""Matching a written path or a label file to the one image that it refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from weedet_mm.data.file_index import (
    GENERIC_DIRECTORY_NAMES,
    TRAINVAL,
    split_directory_names,
)
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.utils.text import casefold_name

LABEL_DIRECTORY = re.compile(
    r"label|annot|(?<![a-z])(anns?|gt|b?box(es)?|xmls?|txt|json|yolo|voc)(?![a-z])"
)

Names = tuple[str, ...]


class ImageIndex:
    """Images by file stem and by location.

    A directory's location is its split and its other names, case-folded and without generic
    names such as `images`: both `images/train/plot1` and `train/labels/Plot1` are at
    `("train", ("plot1",))`.

    Args:
        root: A directory that contains every image.
        base: The dataset's directory, if `root` is an ancestor of it.
    """

    def __init__(self, images: Iterable[Path], root: Path, base: Path | None = None) -> None:
        self.root, self.base = root, base or root
        self.unindexed_paths: set[Path] = set()  # referenced and existing, but not in `images`
        self.get_location = cache(self._compute_location)
        self._list_literal_starts = cache(self._compute_literal_starts)
        self._images: dict[str, Path] = {}  # by path as text, which is faster to build
        self._by_name: dict[tuple[str, str | None], list[Path]] = defaultdict(list)
        self._by_location: dict[tuple[str, Names], list[Path]] = defaultdict(list)
        self._directories = set()
        for image in images:
            stem, directory = casefold_name(image.stem), image.parent
            names = self.get_location(directory)[1]
            self._images[str(image)] = image
            self._directories.add(directory)
            self._by_location[stem, names].append(image)
            for name in {None, *names}:
                self._by_name[stem, name].append(image)
        locations = {self.get_location(directory) for directory in self._directories}
        self._splits = {split for split, _ in locations}
        self._prefixes = {names[:end] for _, names in locations for end in range(len(names) + 1)}
        self._suffixes = {names[start:] for _, names in locations for start in range(len(names))}
        self._names = {name for _, names in locations for name in names}

    def find_literal(self, written_path: str, directory: Path) -> Path | None:
        """Return the image at `written_path`, relative to `directory`, if it exists."""
        text = os.path.normpath(os.path.join(directory, written_path.replace("\\", "/")))  # noqa: PTH118
        if text in self._images:
            return self._images[text]
        if not os.path.isfile(text) or (path := Path(text)).suffix.lower() not in IMAGE_SUFFIXES:  # noqa: PTH113
            return None
        for image in self._by_real_path.get(casefold_name(str(path.resolve())), ()):
            if image.samefile(path):  # by a link, or in another letter case
                return image
        self.unindexed_paths.add(path)
        return path

    def find(
        self,
        written_path: str,
        directory: Path,
        split: str | None = None,
        subset: str | None = None,
    ) -> list[Path]:
        """Return the images that `written_path` may mean. Several mean that it is ambiguous.

        A path that exists is used literally. Any other may come from another computer, or lack
        its extension, and matches only images whose directories do not contradict it.

        Args:
            directory: That of the file in which the path is written.
            split: The split of that file, which decides between images of one name.
            subset: Set for a COCO file, to the name of the directory that it may be named for.
                Its images are then also limited to the directories of `split`, if there are any.
        """
        path = PurePosixPath(written_path.replace("\\", "/"))
        parts = [casefold_name(part) for part in path.parent.parts if part not in ("/", "..")]
        written_split, written_names = split_directory_names(parts)
        scope = self._get_scope(directory, subset)
        literal_directory = None
        for start in self._list_literal_starts(directory, () if written_names else scope):
            if image := self.find_literal(written_path, start):
                return [image]
            if parts and not literal_directory and start / path.parent in self._directories:
                literal_directory = start / path.parent

        required_split = written_split or (split if subset and split in self._splits else None)
        candidates = [
            image
            for image in self._match_names(self._get_stem(path.name), written_names, scope)
            if is_compatible_split(required_split, self.get_location(image.parent)[0])
            and literal_directory in (None, image.parent)
        ]
        if len(candidates) < 2:
            return candidates

        def compute_rank(image: Path) -> tuple[int, ...]:
            image_split, names = self.get_location(image.parent)
            return (
                count_common_prefix(parts[::-1], [*map(casefold_name, image.parent.parts[::-1])]),
                image_split == split,
                count_common_prefix(directory.parts, image.parts),
                names == scope + written_names,
                image.name == path.name,
                casefold_name(image.name) == casefold_name(path.name),
            )

        best_rank = max(map(compute_rank, candidates))
        return [image for image in candidates if compute_rank(image) == best_rank]

    def pair(self, label_paths: Iterable[Path]) -> dict[Path, list[Path]]:
        """Return, for each label file of one format, the images that it may belong to."""
        pairs = {path: self._find_at_same_location(path) for path in label_paths}
        paired_images = {image for images in pairs.values() for image in images}
        paired_directories = {image.parent for image in paired_images}
        paired_directories |= {path.parent for path, images in pairs.items() if images}
        # A directory that has a pair already has its counterpart, so its other files are orphans.
        for path in [path for path in pairs if path.parent not in paired_directories]:
            split, names = self.get_location(path.parent)
            stem = self._get_stem(path.stem)
            buckets = [self._by_name.get((stem, name), []) for name in (*names, None)]
            overlaps = {
                image: len({*names} & {*self.get_location(image.parent)[1]})
                for image in min(filter(None, buckets), key=len, default=[])
                if image not in paired_images
                and is_compatible_split(split, self.get_location(image.parent)[0])
                and self._is_counterpart(path.parent, image.parent, paired_directories)
            }
            best_overlap = max(overlaps.values(), default=0)
            pairs[path] = [image for image in overlaps if overlaps[image] == best_overlap]
        return pairs

    def is_label_directory(self, directory: Path) -> bool:
        """Return whether a name in `directory`'s path, such as `labels`, says what it contains."""
        parts = {casefold_name(part) for part in self._get_parts(directory)}
        return bool(parts & GENERIC_DIRECTORY_NAMES) or any(map(LABEL_DIRECTORY.search, parts))

    def _find_at_same_location(self, label_path: Path) -> list[Path]:
        directory = label_path.parent
        location = self.get_location(directory)
        candidates = self._by_location.get((self._get_stem(label_path.stem), location[1]), [])
        images = [image for image in candidates if image.parent == directory] or [
            image for image in candidates if self.get_location(image.parent) == location
        ]
        # plant.jpg.xml selects one of several images, and so does an exact letter case.
        return [image for image in images if label_path.stem in (image.stem, image.name)] or images

    def _is_counterpart(self, labels: Path, images: Path, paired_directories: set[Path]) -> bool:
        """Return whether the directory `labels` can describe `images`, at another location."""
        label_names, image_names = self.get_location(labels)[1], self.get_location(images)[1]
        image_only = [name for name in image_names if name not in label_names]
        label_only = [
            name
            for name in label_names
            if name not in image_names and (name in self._names or not LABEL_DIRECTORY.search(name))
        ]
        if not label_only:
            return True
        if images in paired_directories or self._names.intersection(label_only):
            return False
        if not image_only:
            return True
        # Two siblings with any names, such as etiquetas/ and fotos/, but not plot1/ and plot2/.
        return (
            len(label_only) == len(image_only) == 1
            and not self.is_label_directory(labels)
            and re.sub(r"\d", "", label_only[0]) != re.sub(r"\d", "", image_only[0])
        )

    def _match_names(self, stem: str, written_names: Names, scope: Names) -> list[Path]:
        """Return the images called `stem` whose directory names agree with `written_names`."""
        suffixes = (written_names[start:] for start in range(len(written_names)))
        shared = next((suffix for suffix in suffixes if suffix in self._suffixes), ())
        buckets = [self._by_name.get((stem, name), []) for name in (None, *scope, *shared)]
        matches = [*self._by_location.get((stem, shared), [])] if shared else []
        for image in min(buckets, key=len):
            names = self.get_location(image.parent)[1]
            if (
                names[: len(scope)] == scope
                and names[len(names) - len(shared) :] == shared
                and (shared == written_names or len(names) <= len(scope) + len(shared))
            ):
                matches.append(image)
        return list(dict.fromkeys(matches))

    def _get_scope(self, directory: Path, subset: str | None) -> Names:
        """Return the names of the nearest location at or above `directory` that has images."""
        names = self.get_location(directory)[1] + ((casefold_name(subset),) if subset else ())
        prefixes = (names[:end] for end in range(len(names), 0, -1))
        return next((prefix for prefix in prefixes if prefix in self._prefixes), ())

    def _compute_literal_starts(self, directory: Path, scope: Names) -> list[Path]:
        """Return the directories in `scope` that a path written in `directory` may start from."""
        parents = [parent for parent in directory.parents if parent.is_relative_to(self.root)]
        return [
            start
            for start in dict.fromkeys([directory, *parents, self.base, self.root])
            if start == directory or self.get_location(start)[1][: len(scope)] == scope
        ]

    def _get_stem(self, file_name: str) -> str:
        stem, dot, suffix = casefold_name(file_name).rpartition(".")
        has_suffix = dot + suffix in IMAGE_SUFFIXES and (stem, None) in self._by_name
        return stem if has_suffix else casefold_name(file_name)

    def _get_parts(self, directory: Path) -> Names:
        for top in (self.base, self.root):
            if directory.is_relative_to(top):
                return directory.relative_to(top).parts
        return ()

    def _compute_location(self, directory: Path) -> tuple[str | None, Names]:
        return split_directory_names([casefold_name(part) for part in self._get_parts(directory)])

    @cached_property
    def _by_real_path(self) -> dict[str, list[Path]]:
        by_real_path = defaultdict(list)
        for image in self._images.values():
            by_real_path[casefold_name(str(image.resolve()))].append(image)
        return by_real_path


def is_compatible_split(first: str | None, second: str | None) -> bool:
    """Return whether one image can be in both splits. None is an unknown split."""
    splits = {first, second} - {None}
    return len(splits) < 2 or (TRAINVAL in splits and "test" not in splits)


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    return len(os.path.commonprefix([list(first), list(second)]))  # noqa: RUF071
