"""A split directory: lists of images, and a manifest that locates their dataset."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from weedet_mm.data.file_index import SPLIT_MANIFEST_NAME
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.splitting.split_record import (
    UNUSED,
    ImageIdentity,
    SplitRecord,
    get_short_digest,
)
from weedet_mm.data.structures import SPLITS, AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import format_json, write_texts_atomically
from weedet_mm.utils.versioning import VERSION_1_ENCODING, StoredFormat


def _migrate_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no image digests, and no `encoding` option."""
    return content | dict(digests={}, read=content["read"] | dict(encoding=VERSION_1_ENCODING))


SPLIT_FORMAT = StoredFormat((_migrate_version_1,))


@dataclass(frozen=True)
class Manifest:
    """The validated content of `weedet_split.json`."""

    source: Path  # the dataset that was split
    lists: list[Path]
    options: ReadOptions
    left_out: Sequence[str]  # on purpose, such as the gaps between blocks of a video
    group_by: str | None


def get_list_paths(directory: Path) -> list[Path]:
    """Return the paths of the train, val and test lists of a split directory."""
    return [directory / "splits" / f"{split}.txt" for split in SPLITS]


def save_split(
    directory: Path,
    source: Path,
    dataset: AnnotatedDataset,
    options: ReadOptions,
    split_options: SplitOptions,
) -> None:
    """Write the lists and the manifest of `dataset`, which was read from `source`."""
    list_texts = {
        path: "".join(
            f"{dataset.get_relative_path(image)}\n" for image in dataset.splits.get(path.stem, [])
        )
        for path in get_list_paths(directory)
    }
    # Relative first, so that both directories can move together; absolute, so that this one can.
    sources = [str(source)]
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        sources.insert(0, Path(os.path.relpath(source, directory.resolve())).as_posix())
    content = dict(
        source=sources,
        read=asdict(options),
        split=asdict(split_options),
        left_out=[dataset.get_relative_path(image) for image in dataset.unused],
        digests={
            dataset.get_relative_path(image): get_short_digest(image)
            for image in (*dataset.images, *dataset.unused)
        },
    )
    manifest = format_json(SPLIT_FORMAT.add_version(content), indent=1)
    # Replaced together, since a mixture of old and new lists would leak.
    write_texts_atomically({directory / SPLIT_MANIFEST_NAME: manifest, **list_texts})


def load_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if that is not a split directory."""
    path = directory / SPLIT_MANIFEST_NAME
    if not path.is_file():
        return None
    content = SPLIT_FORMAT.load_json(path)
    try:
        sources = [(directory / source).resolve() for source in content["source"]]
        options, left_out = ReadOptions(**content["read"]), [*map(str, content["left_out"])]
        group_by = content["split"]["group_by"]
    except (KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(f"{path} is corrupt ({error!r}). Run `weedet data split` again.") from error
    for source in sources:
        if source.exists():
            return Manifest(source, get_list_paths(directory), options, left_out, group_by)
    raise UserError(f"{path} has `source` {content['source']}, which does not exist. Correct it.")


def load_split_record(
    directory: Path, root: Path, split_options: SplitOptions
) -> SplitRecord | None:
    """Return the split in `directory` of the dataset at `root`, if made with `split_options`."""
    content = SPLIT_FORMAT.load_json(directory / SPLIT_MANIFEST_NAME)
    if content["split"] != asdict(split_options) | dict(ratios=list(split_options.ratios)):
        return None
    names = {
        path.stem: path.read_text("utf-8-sig").splitlines() for path in get_list_paths(directory)
    }
    splits = {
        split: [ImageIdentity(name, content["digests"].get(name, "")) for name in split_names]
        for split, split_names in (names | {UNUSED: content["left_out"]}).items()
    }
    return SplitRecord(str(root), splits)
