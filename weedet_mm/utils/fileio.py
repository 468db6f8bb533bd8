"""Atomic file writes, file digests and unique names."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

RETRY_SECONDS = 0.05
REPLACE_TIMEOUT, DURABLE_REPLACE_TIMEOUT = 1.0, 10.0  # seconds

logger = logging.getLogger(__name__)


class FileInUseError(PermissionError):
    """A file cannot be replaced. On Windows, that is so while another program has it open."""


def replace_file(source: Path, target: Path, timeout: float) -> None:
    """Rename `source` to `target`, retrying while a virus scanner or a reader has either open."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                message = "It cannot be replaced. Close any program that has it open"
                raise FileInUseError(error.errno, message, str(target)) from error
            time.sleep(RETRY_SECONDS)


@contextmanager
def skip_if_in_use(advice: str) -> Iterator[None]:
    """Log a warning that ends in `advice`, instead of raising `FileInUseError`."""
    try:
        yield
    except FileInUseError as error:
        logger.warning(f"{error.filename} is open in another program, so it is outdated. {advice}")


@contextmanager
def attribute_errors_to(path: Path, temporary_name: str | None = None) -> Iterator[None]:
    """Set `path` as the `filename` of an `OSError` that has none, as on a full disk.

    It also replaces a `filename` that contains `temporary_name`, which the user does not know.
    """
    try:
        yield
    except OSError as error:
        name = error.filename2 or error.filename
        if error.errno and (name is None or (temporary_name and temporary_name in str(name))):
            error.filename = str(path)
            del error.filename2
        raise


@contextmanager
def atomic_open(path: Path, mode: str = "w", durable: bool = False) -> Iterator[IO[Any]]:
    """Open a temporary file beside `path` that replaces it only if the block succeeds.

    With `durable`, it is first synced to disk, so that a power loss leaves the old file or the new.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    text_options: dict[str, Any] = {} if "b" in mode else dict(encoding="utf-8", newline="")
    try:
        with attribute_errors_to(path, temporary_name=temporary_path.name):
            with temporary_path.open(mode, **text_options) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            timeout = DURABLE_REPLACE_TIMEOUT if durable else REPLACE_TIMEOUT
            replace_file(temporary_path, path, timeout)
    finally:
        with suppress(OSError):  # it was renamed, or was never created
            temporary_path.unlink()


def write_texts_atomically(texts: Mapping[Path, str]) -> None:
    """Write files that must be consistent: none is replaced until all have been written."""
    with ExitStack() as stack:
        for path, text in texts.items():
            file = stack.enter_context(atomic_open(path))
            file.write(text)
            file.flush()


def format_json(content: object, indent: int | None = None) -> str:
    """Return `content` as JSON, with a final newline."""
    return json.dumps(content, indent=indent) + "\n"


def write_json(path: Path, content: object, indent: int | None = None) -> None:
    """Write `content` to `path` as JSON, atomically."""
    write_texts_atomically({path: format_json(content, indent)})


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_unused_name(name: str, is_used: Callable[[str], bool], separator: str = "") -> str:
    """Return `name` if it is unused, and otherwise append `separator` and a number from 2."""
    candidates = (f"{name}{separator}{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if not is_used(candidate))


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, and otherwise the first such path with a number."""
    return path.with_name(find_unused_name(path.name, lambda name: path.with_name(name).exists()))
