"""A study's output directory: the names in it, and its lock."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weedet_mm.data.file_index import STUDY_MARKER_NAME
from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import write_json
from weedet_mm.utils.locking import lock_directory
from weedet_mm.utils.versioning import StoredFormat

STUDY_FORMAT = StoredFormat()  # of weedet_study.json and each run's inputs.json
RESULTS_FORMAT = StoredFormat()
RUNS, OUTDATED, CACHE = "runs", "outdated", ".cache"
RESULTS, REPORT, TABLES, FIGURES = "results.json", "report.html", "tables", "figures"


@contextmanager
def open_study_directory(directory: Path, allowed_path: Path | None = None) -> Iterator[Path]:
    """Lock `directory` for one study, and yield the path of a temporary directory inside it.

    Raises `UserError` if a study would overwrite another program's file, except `allowed_path`.
    """
    with lock_directory(directory):
        if not (marker_path := directory / STUDY_MARKER_NAME).exists():
            for name in (RUNS, OUTDATED, CACHE, RESULTS, REPORT, TABLES, FIGURES):
                path = directory / name
                if path.exists() and not (allowed_path and allowed_path.samefile(path)):
                    raise UserError(f"{path} was not created by a study. Choose another --out.")
            write_json(marker_path, STUDY_FORMAT.add_version({}))
        STUDY_FORMAT.load_json(marker_path)
        try:
            yield directory / CACHE
        finally:
            shutil.rmtree(directory / CACHE, ignore_errors=True)
