"""Loading user-defined image tags, such as near and far, from a CSV file."""

import csv
import fnmatch
import io
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from weedet_mm.data.formats.common import read_text
from weedet_mm.data.issues import AnnotationParseError
from weedet_mm.data.loading.image_index import ImageIndex
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.utils.text import casefold_name, normalize_name

MAX_TAGS = 100
SAMPLED_ROWS = 200
IMAGE_HEADING = re.compile(
    r"(photo|image|img|picture|file|name|path)s?([-_ ]?(file|name|path|id))*"
)

logger = logging.getLogger(__name__)


def load_tags(
    path: Path, dataset: AnnotatedDataset, encoding: str | None = None
) -> dict[str, set[Path]]:
    """Return the images of each tag. A row names an image, or several with `*`, and its tags.

    A header row, if there is one, names the columns.
    """
    find_images = _build_image_finder(dataset)
    rows = _move_image_column_first(_load_rows(path, encoding), find_images)
    matches = [find_images(row[0]) for row in rows]
    first_match = next((index for index, images in enumerate(matches) if images), 0)
    header_index = _find_header(rows, first_match, path)
    headings = [] if header_index is None else rows[header_index][1:]
    start = 0 if header_index is None else header_index + 1
    tags: dict[str, set[Path]] = defaultdict(set)
    spellings: dict[str, str] = {}
    unmatched = []
    for (name, *cells), images in zip(rows[start:], matches[start:], strict=True):
        if len(images) > 1 and "*" not in name:
            first, second, *_ = sorted(images)
            raise UserError(
                f"{path}: {name!r} matches both {first} and {second}. Give its path, or use `*`."
            )
        if not images:
            unmatched += [name] if any(cells) else []
            continue
        for column, cell in enumerate(cells):
            heading = headings[column] if column < len(headings) else ""
            if cell:
                tag = f"{heading}: {cell}" if heading else cell
                key = casefold_name(unicodedata.normalize("NFKC", tag)).removesuffix(".")
                tags[spellings.setdefault(key, tag)] |= images
    if not tags:
        raise UserError(
            f"{path} tags no image of {dataset.root}. Each row needs an image's name, such "
            f"as {dataset.images[0].path.name}, and its tags."
        )
    if len(tags) > MAX_TAGS:
        raise UserError(f"{path} has {len(tags)} different tags, and the limit is {MAX_TAGS}.")
    if unmatched:
        logger.warning(f"{path}: {len(unmatched)} rows name no image, such as {unmatched[0]!r}.")
    return {tag: tags[tag] for tag in sorted(tags, key=casefold_name)}


def _load_rows(path: Path, encoding: str | None) -> list[list[str]]:
    try:
        text = read_text(path, encoding=encoding)
        # `csv.Sniffer` finds no delimiter under a title line, or in rows of unequal length.
        delimiter = max(",;\t|", key=lambda char: sum(char in line for line in text.splitlines()))
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        rows = [[normalize_name(cell) for cell in row] for row in reader]
    except (AnnotationParseError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    return [row for row in rows if any(row)]


def _find_header(rows: list[list[str]], first_match: int, path: Path) -> int | None:
    """Return the index of the header, among the rows before the first that names an image.

    Those can also be titles, or tags of images that the dataset lacks.
    """
    values = {
        (column, casefold_name(cell))
        for row in rows[first_match:]
        for column, cell in enumerate(row)
        if cell
    }
    leading = [(index, row) for index, row in enumerate(rows[:first_match]) if any(row[1:])]
    for index, (name, *_) in reversed(leading):
        if IMAGE_HEADING.fullmatch(casefold_name(name)):
            return index
    candidates = [
        index
        for index, row in leading
        if not re.search(r"[\d*/\\]|\.\w", row[0])
        and values.isdisjoint(
            (column, casefold_name(cell)) for column, cell in enumerate(row) if column
        )
    ]
    if len(candidates) > 1:
        first, second = (rows[index] for index in candidates[:2])
        raise UserError(
            f"{path}: the header may be {first} or {second}. Name its image column `image`."
        )
    return next(iter(candidates), None)


def _move_image_column_first(
    rows: list[list[str]], find_images: Callable[[str], set[Path]]
) -> list[list[str]]:
    """Move the column that matches the most images to the front of each row."""
    counts = Counter(
        column
        for row in rows[:SAMPLED_ROWS]
        for column, cell in enumerate(row)
        if find_images(cell)
    )
    index = max(sorted(counts), key=counts.__getitem__, default=0)
    return [[row[index], *row[:index], *row[index + 1 :]] for row in rows if len(row) > index]


def _build_image_finder(dataset: AnnotatedDataset) -> Callable[[str], set[Path]]:
    """Return a function from a name, a path or a pattern to the images that it matches."""
    paths = {image.path for image in dataset.images}
    index = ImageIndex(sorted(paths), dataset.root)
    by_name = defaultdict(set)
    for image in dataset.images:
        relative_path = dataset.get_relative_path(image)
        for name in (relative_path, image.name, image.path.name, image.path.stem):
            by_name[casefold_name(name)].add(image.path)

    def find_images(name: str) -> set[Path]:
        key = casefold_name(name.replace("\\", "/"))
        if "*" in key:
            return {path for match in fnmatch.filter(by_name, key) for path in by_name[match]}
        if dataset.root / name in paths:
            return {dataset.root / name}
        if key in by_name or "/" not in key:
            return by_name.get(key, set())
        return paths.intersection(index.find(name, dataset.root))

    return find_images
