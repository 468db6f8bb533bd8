"""The structure of `metrics.json`. docs/training.md defines each value."""

from typing import Any, NotRequired, TypedDict


class ClassMetrics(TypedDict):
    """Fractions from 0 to 1, or None for a class with no ground-truth box."""

    AP50: float | None
    AP50_95: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    boxes: int
    false_positives: NotRequired[int]


class EvaluationProtocol(TypedDict):
    """The conditions of a test. The keys that are required are those that programs read back."""

    checkpoint: str
    data: str
    split: str
    size: int
    tile: int | None
    photos: int
    leaked_photos: list[str]
    checkpoint_epoch: int
    test_cfg: dict[str, Any] | None
    max_detections: int
    device: str
    versions: dict[str, str]
    settings: NotRequired[dict[str, Any]]
    predictions_sha256: NotRequired[str]
    timed_with: NotRequired[str]


class Metrics(TypedDict):
    format_version: int
    mAP50: float | None
    mAP50_95: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    confidence: float
    false_positives: NotRequired[int]
    per_class: dict[str, ClassMetrics]
    clean: dict[str, Any] | None
    roles: dict[str, str]
    spraying: NotRequired[dict[str, Any] | None]
    params: int
    params_fused: int
    gflops: float
    size_mb: float
    latency_ms: float
    fps: float
    protocol: EvaluationProtocol
