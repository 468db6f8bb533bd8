"""One command at a time in an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from weedet_mm.errors import UserError

LOCK_NAME = ".weedet.lock"


class DirectoryLockedError(UserError):
    """Another command holds the lock on an output directory."""


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it, or raise `DirectoryLockedError` without waiting.

    The operating system releases the lock of a killed process. Directories that this call created
    are removed again if they are still empty at the end.
    """
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_NAME
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise DirectoryLockedError(
            f"Another weedet_mm command is writing to {directory}. "
            "Wait for it to end, or choose another output directory."
        ) from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot delete it yet; filelock does on release
                    lock_path.unlink()
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()
