"""Where a test writes `metrics.json` and `predictions.json`, without replacing other files."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from weedet_mm.engine.work_dir import METRICS_NAME, PREDICTIONS_NAME
from weedet_mm.errors import UserError
from weedet_mm.evaluation.records import EvaluationProtocol, Metrics
from weedet_mm.utils.fileio import compute_file_digest, format_json, write_texts_atomically
from weedet_mm.utils.locking import DirectoryLockedError, lock_directory
from weedet_mm.utils.records import validate_record
from weedet_mm.utils.versioning import StoredFormat

METRICS_FORMAT = StoredFormat()
# Two results are of the same test if their protocols agree on these keys.
IDENTITY_KEYS = (
    *("checkpoint", "data", "split", "size", "tile"),
    *("settings", "test_cfg", "max_detections"),
)


@contextmanager
def claim_results_directory(directory: Path) -> Iterator[Path]:
    """Lock `directory`, or raise if it holds result files that weedet_mm did not write."""
    with lock_directory(directory):
        if (paths := _list_result_files(directory)) and not load_test_protocol(directory):
            raise UserError(
                f"{paths[0]} is not among weedet_mm's test results, and would be replaced. "
                "Move it, or choose another --work-dir."
            )
        yield directory


@contextmanager
def claim_free_results_directory(
    run_directory: Path, protocol: EvaluationProtocol
) -> Iterator[Path]:
    """Lock `run_directory`, or if it is in use or holds other results, a numbered one inside."""
    for number in count(1):
        directory = run_directory / (f"{protocol['split']}{number}" if number > 1 else "")
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(directory))
            except DirectoryLockedError, FileExistsError:
                continue
            if not _list_result_files(directory) or _holds_same_test(directory, protocol):
                yield directory
                return


def save_test_results(directory: Path, metrics: Metrics, predictions: list[Any]) -> None:
    """Write both files. `metrics` gains the digest by which its predictions are recognized."""
    predictions_text = format_json(predictions)
    digest = hashlib.sha256(predictions_text.encode()).hexdigest()
    metrics["protocol"]["predictions_sha256"] = digest
    texts = {
        directory / METRICS_NAME: format_json(metrics, 2),
        directory / PREDICTIONS_NAME: predictions_text,
    }
    write_texts_atomically(texts)


def load_metrics(directory: Path) -> Metrics:
    """Load and validate the `metrics.json` in `directory`."""
    path = directory / METRICS_NAME
    return validate_record(METRICS_FORMAT.load_json(path), Metrics, path)


def load_test_protocol(directory: Path) -> EvaluationProtocol | None:
    """Return the protocol of the test results in `directory`, if weedet_mm wrote them all."""
    try:
        protocol = load_metrics(directory)["protocol"]
        is_ours = "weedet_mm" in protocol["versions"]
    except UserError, OSError:
        return None
    if (directory / PREDICTIONS_NAME).exists() and "predictions_sha256" in protocol:
        is_ours &= protocol["predictions_sha256"] == compute_file_digest(
            directory / PREDICTIONS_NAME
        )
    return protocol if is_ours else None


def remove_test_results(directory: Path) -> None:
    """Delete `predictions.json` and `metrics.json`, if weedet_mm wrote them."""
    if load_test_protocol(directory):
        for name in (PREDICTIONS_NAME, METRICS_NAME):
            (directory / name).unlink(missing_ok=True)


def _list_result_files(directory: Path) -> list[Path]:
    return [
        directory / name for name in (PREDICTIONS_NAME, METRICS_NAME) if (directory / name).exists()
    ]


def _holds_same_test(directory: Path, protocol: EvaluationProtocol) -> bool:
    earlier = load_test_protocol(directory)
    return bool(earlier and all(earlier.get(key) == protocol.get(key) for key in IDENTITY_KEYS))
