"""The record of the files that `weedet predict` wrote, which are all that it may replace."""

import json
import os
from contextlib import suppress
from pathlib import Path

from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import attribute_errors_to, compute_file_digest

MANIFEST_FILE = ".weedet_predict.jsonl"
TABLE_FILES = ("detections.jsonl", "detections.csv", "counts.csv")
PREVIEW_DIRECTORY = "preview"  # a name that is skipped when a directory is searched for images


class ResultFiles:
    """The manifest has a line when a file is created, and one with its digest when it is complete.

    So a killed command's files are recognized, and a file that the user has edited is not.

    Raises:
        UserError: `directory` has earlier results and `overwrite` is false, or a file of the
            user's has the name of a result.
    """

    def __init__(self, directory: Path, overwrite: bool) -> None:
        self.directory = directory
        self.earlier_paths = self._load_unchanged_paths()
        for path in (directory / name for name in TABLE_FILES):
            if os.path.lexists(path) and path not in self.earlier_paths:
                raise UserError(
                    f"{path} has been edited, or has no record of being written by "
                    "`weedet predict`. Move it, or choose another --out."
                )
        if self.earlier_paths and not overwrite:
            raise UserError(
                f"{directory} has results already. Choose another --out, or pass --overwrite."
            )

    def delete_earlier_results(self) -> None:
        """Delete the unedited files that the manifest lists, and then the manifest."""
        for path in self.earlier_paths:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # a directory that is not empty stays
                for parent in path.relative_to(self.directory).parents[:-1]:
                    (self.directory / parent).rmdir()
        (self.directory / MANIFEST_FILE).unlink(missing_ok=True)

    def create_file(self, name: str) -> Path:
        """Create and record an empty file. If `name` exists, a number is appended to it."""
        path = requested_path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        number = 1
        while os.path.lexists(path):
            number += 1
            path = requested_path.with_stem(f"{requested_path.stem} ({number})")
        self._append_record(path, None)
        path.touch(exist_ok=False)
        return path

    def mark_complete(self, path: Path) -> None:
        """Record the digest of `path`, so that a later edit is detected."""
        if path.exists():
            self._append_record(path, compute_file_digest(path))

    def _append_record(self, path: Path, digest: str | None) -> None:
        record = dict(file=path.relative_to(self.directory).as_posix(), sha256=digest)
        manifest_path = self.directory / MANIFEST_FILE
        with attribute_errors_to(manifest_path), manifest_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def _load_unchanged_paths(self) -> set[Path]:
        manifest_path = self.directory / MANIFEST_FILE
        digests = {}
        for line in manifest_path.read_bytes().splitlines() if manifest_path.exists() else ():
            with suppress(KeyError, TypeError, ValueError):  # a full disk leaves half a line
                record = json.loads(line)
                name = Path(record["file"])
                if not name.anchor and ".." not in name.parts:
                    digests[self.directory / name] = record["sha256"]
        return {
            path
            for path, digest in digests.items()
            if path.is_file() and (digest is None or digest == compute_file_digest(path))
        }
