"""Scenes, leaks and duplicates: three views of the links between images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy  # imports its submodules lazily

from weedet_mm.data.similarity.links import Link, LinkKind, find_content_links, find_links
from weedet_mm.data.structures import ImageRecord


class Leak(NamedTuple):
    """An image that is linked to `seen_image`, of an earlier split."""

    image: ImageRecord
    split_index: int
    seen_image: ImageRecord
    seen_split_index: int  # less than `split_index`
    kind: LinkKind


def group_scenes(
    images: Sequence[ImageRecord], root: Path, keys: Sequence[object] = ()
) -> np.ndarray:
    """Return each image's scene index. Images with equal `keys`, other than None, share one too."""
    scenes = scipy.cluster.hierarchy.DisjointSet(range(len(images)))

    def joins_scenes(link: Link) -> bool:
        return not scenes.connected(link.indices[0], link.indices[-1])

    first_by_key: dict[object, int] = {}
    for index, key in enumerate(keys):
        if key is not None:
            scenes.merge(first_by_key.setdefault(key, index), index)
    for link in find_links(images, root, joins_scenes):
        for index in link.indices[1:]:
            scenes.merge(link.indices[0], index)
    scene_ids: dict[int, int] = {}
    return np.array([scene_ids.setdefault(scenes[index], len(scene_ids)) for index in scenes], int)


def find_split_leaks(splits: Sequence[Sequence[ImageRecord]], root: Path) -> list[Leak]:
    """Return one `Leak` for each image and each earlier split that it is directly linked to."""
    if sum(map(bool, splits)) < 2:
        return []
    images = [image for split in splits for image in split]
    split_indices = [index for index, split in enumerate(splits) for _ in split]
    leaks: dict[tuple[int, int], Leak] = {}  # by seen split and image

    def find_new_leaks(link: Link) -> Iterator[tuple[tuple[int, int], Leak]]:
        members_by_split = defaultdict(list)
        for index in link.indices:
            members_by_split[split_indices[index]].append(images[index])
        is_by_name = link.kind in (LinkKind.SOURCE, LinkKind.NEIGHBOUR)
        for index in link.indices:
            image, split = images[index], split_indices[index]
            for seen_split, members in members_by_split.items():
                if seen_split < split and (seen_split, index) not in leaks:
                    # A file that was replaced shares its name, and nothing else, with the old one.
                    others = (seen for seen in members if not is_by_name or seen.path != image.path)
                    if seen := next(others, None):
                        yield (seen_split, index), Leak(image, split, seen, seen_split, link.kind)

    for link in find_links(images, root, lambda link: any(find_new_leaks(link))):
        if link.kind is not LinkKind.SEQUENCE:
            leaks.update(find_new_leaks(link))
    return [leaks[key] for key in sorted(leaks)]


def find_leaks(
    held_out: Sequence[ImageRecord], seen: Sequence[ImageRecord], root: Path
) -> dict[Path, Path]:
    """Map each `held_out` image that is linked to an image of `seen` to one such image.

    Only scans and names are used, so the files need not exist, and `seen` may lie outside `root`.
    """
    leaks = find_split_leaks([seen, held_out], root)
    return {leak.image.path: leak.seen_image.path for leak in leaks}


def remove_leaks(splits: Sequence[Sequence[ImageRecord]], root: Path) -> list[list[ImageRecord]]:
    """Return `splits` without their leaking images, so that `find_split_leaks` finds none.

    It repeats, because an image is compared with only a few of many similar ones, and removing
    those exposes the next.
    """
    remaining = [list(split) for split in splits]
    while leaks := find_split_leaks(remaining, root):
        leaked = {(leak.split_index, leak.image.path) for leak in leaks}
        remaining = [
            [image for image in split if (index, image.path) not in leaked]
            for index, split in enumerate(remaining)
        ]
    return remaining


def find_duplicates(images: Sequence[ImageRecord]) -> Iterator[tuple[int, int]]:
    """Yield (index, earlier index) once for each image that near-duplicates an earlier one."""
    duplicates: set[int] = set()

    def has_new_duplicate(link: Link) -> bool:
        is_duplicate = link.kind in (LinkKind.IDENTICAL, LinkKind.COPY)
        return is_duplicate and not duplicates.issuperset(sorted(link.indices)[1:])

    for link in filter(has_new_duplicate, find_content_links(images, has_new_duplicate)):
        original, *others = sorted(link.indices)
        yield from ((index, original) for index in others if index not in duplicates)
        duplicates.update(others)
