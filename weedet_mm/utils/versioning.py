"""Versions of the stored formats, and the migrations that bring older files up to date."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weedet_mm.errors import UserError

VERSION_1_ENCODING = "cp1252"  # the class names in version 1 files come from text read as this

Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class StoredFormat:
    """A file format and its migration table. Migrations run in memory and never rewrite a file.

    Args:
        migrations: The function at index `n` converts version `n + 1` to version `n + 2`.
        version_key: The top-level key that holds a file's version.
    """

    migrations: tuple[Migration, ...] = ()
    version_key: str = "format_version"

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def add_version(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return `content` marked with the current version."""
        return {self.version_key: self.version, **content}

    def migrate(self, content: Any, path: Path) -> dict[str, Any]:
        """Return `content`, which was loaded from `path`, in the current version."""
        try:
            version = content[self.version_key]
            if version > self.version:
                raise UserError(
                    f"{path} comes from a newer weedet_mm: it has version {version}, and this "
                    f"release reads up to {self.version}. Upgrade to read it."
                )
            start = range(1, self.version + 1).index(version)
            for migration in self.migrations[start:]:
                content = migration(content)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise _build_corrupt_file_error(path) from error
        return content | {self.version_key: self.version}

    def load_json(self, path: Path) -> dict[str, Any]:
        """Load a JSON file of this format, in the current version."""
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise _build_corrupt_file_error(path) from error
        return self.migrate(content, path)


def _build_corrupt_file_error(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or is not one of weedet_mm's files.")
