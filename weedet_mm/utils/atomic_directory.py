"""Creating a directory atomically, so that it appears complete or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import attribute_errors_to

TEMPORARY_SUFFIX, LOCK_NAME, STAGING_NAME = ".weedet_partial", "lock", "set"


def validate_new_directory(directory: Path, source: Path) -> None:
    """Raise `UserError` unless `directory` is absent or empty, and outside `source`."""
    if directory.is_file():
        raise UserError(f"{directory} is a file. Choose a new directory.")
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"{directory} is not empty. Choose a new directory.")
    if source.is_dir() and directory.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{directory} is inside {source}, which would then have each image twice.")


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a hidden staging directory, and rename it to `directory` if the block succeeds."""
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{directory.name}."
    # A staging directory is created only after its lock is acquired.
    for existing in directory.parent.glob(f".*{TEMPORARY_SUFFIX}/{STAGING_NAME}"):
        if existing.parent.name.startswith(prefix):
            _remove_if_abandoned(existing.parent)
    with (
        attribute_errors_to(directory, temporary_name=prefix),
        tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, prefix, directory.parent) as temporary_path,
        FileLock(Path(temporary_path, LOCK_NAME)),
    ):
        staging_directory = Path(temporary_path, STAGING_NAME)
        staging_directory.mkdir()
        yield staging_directory
        if directory.exists():
            directory.rmdir()
        staging_directory.rename(directory)


def _remove_if_abandoned(temporary_directory: Path) -> None:
    """Remove the temporary directory of a killed process, which may occupy gigabytes."""
    with suppress(OSError):  # it is in use, or another user's
        FileLock(temporary_directory / LOCK_NAME).acquire(timeout=0).lock.release()
        shutil.rmtree(temporary_directory, ignore_errors=True)
