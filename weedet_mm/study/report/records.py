"""The records of a study's `results.json`. Metrics are fractions from 0 to 1, and None is NaN."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

from weedet_mm.evaluation.records import ClassMetrics
from weedet_mm.study.directory import RESULTS_FORMAT
from weedet_mm.utils.records import validate_record

# What must be equal for two experiments to be compared. `footnotes.py` has the display text.
Conditions = TypedDict(
    "Conditions",
    {
        "training data": str,
        "scored data": str,
        "roles": NotRequired[str | None],
        "size": int,
        "tile": int | None,
        "epochs": int,
        "patience": int | None,
        "batch": int,
        "recipe": str | None,
        "augmentation": str,
        "score floor": float | None,
        "NMS": float | None,
        "classes a box": str,
        "detection cap": int,
        "weedet_mm": str,
    },
)


class Difference(TypedDict):
    """A metric's difference from the baseline's, and its confidence interval."""

    value: float | None
    low: float | None
    high: float | None


class Differences(TypedDict):
    """An experiment's differences from the baseline."""

    mAP50_95: Difference
    mAP50: Difference
    weed_AP50: Difference | None
    per_class: list[Difference]  # in AP50-95, by label


class RunResult(TypedDict):
    """The metrics of one seed."""

    seed: int
    mAP50: float
    mAP50_95: float
    precision: float | None
    recall: float | None
    f1: float | None
    confidence: float
    per_class: dict[str, ClassMetrics]
    params: int
    gflops: float
    size_mb: float
    latency_ms: float
    fps: float
    clean_mAP50_95: float | None  # without the leaked images
    best_epoch: int
    by_size: list[dict[str, float | None]]  # small, medium and large boxes
    by_tag: dict[str, dict[str, float | None] | None]
    spraying: dict[str, Any] | None  # from `compute_spraying_metrics`
    history: dict[str, list[float | None]]  # columns of `history.csv`


class ExperimentResult(TypedDict):
    """The finished runs of one experiment."""

    name: str
    config: str
    started_from: str | None
    leaked_photos: NotRequired[int]
    optimizer: str
    terms: Conditions
    runs: list[RunResult]
    differences: Differences | None
    curves: NotRequired[dict[str, list[Any]]]  # only if evaluated on the reference's images


class DatasetSummary(TypedDict):
    """The reference experiment's dataset. `photos` and `photos_by_class` are by split."""

    name: str
    classes: list[str]
    roles: dict[str, str]
    photos: dict[str, int]
    photos_by_class: dict[str, list[int]]
    leaked_photos: int
    scenes: int
    blocks: int
    size_limits: list[float]
    boxes_by_size: list[int]
    photos_by_tag: dict[str, int]


class Failure(TypedDict):
    """A failed run, or with no `seed`, an experiment that could not start."""

    name: str
    seed: int | None
    cause: str


class StudyResults(TypedDict):
    """Everything that the report's tables and charts are made from."""

    format_version: int
    title: str
    split: str
    baseline: str
    reference: str  # the baseline, or if it has no finished run, the first experiment that has
    timed_on: str
    data: DatasetSummary
    rows: list[ExperimentResult]
    failures: list[Failure]


def load_results(path: Path) -> StudyResults:
    """Load and validate a `results.json`."""
    return validate_record(RESULTS_FORMAT.load_json(path), StudyResults, path)


def select_with_curves(results: StudyResults) -> dict[int, ExperimentResult]:
    """Return the experiments that were evaluated on the reference's images, by index."""
    return {index: result for index, result in enumerate(results["rows"]) if "curves" in result}
