"""The metrics and curves that the report shows for one finished run."""

import csv
import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np

from weedet_mm.data.structures import ImageRecord
from weedet_mm.engine.work_dir import HISTORY_NAME, PREDICTIONS_NAME
from weedet_mm.evaluation.average_precision import compute_precision_curves
from weedet_mm.evaluation.bootstrap import compute_bootstrap_ap
from weedet_mm.evaluation.coco_results import from_coco_results
from weedet_mm.evaluation.matching import compute_confusion_matrix
from weedet_mm.evaluation.metrics import METRIC_NAMES, compute_metrics
from weedet_mm.evaluation.operating_point import OperatingCurves
from weedet_mm.evaluation.spraying import SPRAY_METRIC_NAMES, compute_spraying_metrics
from weedet_mm.study.analysis.averages import CURVE_POINTS, compute_class_mean
from weedet_mm.study.execution.runs import Run
from weedet_mm.study.report.records import RunResult

COMPLEXITY_KEYS = ("params", "gflops", "size_mb", "latency_ms", "fps")

Tags = Mapping[str, set[Path]]  # the image paths of each tag


def compute_box_sizes(image: ImageRecord) -> np.ndarray:
    """Return the square root of each ground-truth box's area, in pixels."""
    return np.sqrt((image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1))


class EvaluatedRun:
    """A finished run, with its saved metrics and its detections for each evaluated image."""

    def __init__(self, run: Run, max_crop_hits: float) -> None:
        dataset = run.experiment.data.annotations
        self.run, self.metrics, self.max_crop_hits = run, run.load_metrics(), max_crop_hits
        self.images, self.classes = dataset.split(run.split), dataset.classes
        self.confidence = self.metrics["confidence"]
        self.max_detections = self.metrics["protocol"]["max_detections"]
        predictions = json.loads((run.results_directory / PREDICTIONS_NAME).read_bytes())
        self.detections = from_coco_results(self.images, predictions, dataset.get_category_ids)
        self.confident_detections = [
            detections[detections.scores.astype(np.float32) > self.confidence]
            for detections in self.detections
        ]

    def build_result(self, size_limits: Sequence[float], tags: Tags) -> RunResult:
        """Return this run's record. `size_limits` separate small, medium and large boxes."""
        metrics: Mapping[str, Any] = self.metrics
        copied_keys = (*METRIC_NAMES, "confidence", "per_class", *COMPLEXITY_KEYS)
        result = dict(
            seed=self.run.seed,
            **{key: metrics[key] for key in copied_keys},
            clean_mAP50_95=metrics["clean"] and metrics["clean"]["mAP50_95"],
            best_epoch=metrics["protocol"]["checkpoint_epoch"],
            by_size=self._evaluate_by_size(size_limits),
            by_tag={tag: self._evaluate_subset(paths) for tag, paths in tags.items()},
            spraying=self._evaluate_spraying(),
            history=self._load_history(),
        )
        return cast(RunResult, result)

    def compute_curves(self) -> dict[str, np.ndarray]:
        """Return the confusion matrix, the spraying curves, and two (classes, 101) curves.

        Those are precision at IoU 0.5 against recall, and F1 against the score threshold.
        """
        class_count = len(self.classes)
        inputs = (self.images, self.detections, class_count)
        precision = compute_precision_curves(*inputs, self.max_detections)[0, :, 0]
        f1 = OperatingCurves(*inputs).compute_at(CURVE_POINTS)[2]
        spray = spraying["curves"] if (spraying := self.metrics.get("spraying")) else {}
        return dict(
            precision=precision,
            f1=np.where(np.isnan(precision), np.nan, f1),
            confusion=compute_confusion_matrix(self.images, self.confident_detections, class_count),
            **{key: np.array(spray[key]) for key in SPRAY_METRIC_NAMES if spray.get(key)},
        )

    def compute_bootstrap_ap(self, blocks: np.ndarray, block_counts: np.ndarray) -> np.ndarray:
        """Return (resamples, classes, IoUs) AP, given (blocks, resamples) `block_counts`."""
        class_count, limit = len(self.classes), self.max_detections
        return compute_bootstrap_ap(
            self.images, self.detections, blocks, block_counts, class_count, limit
        )

    def _evaluate_spraying(self) -> dict[str, Any] | None:
        """Use the saved curves, so that another `max_crop_hits` needs no new evaluation."""
        if not (spraying := self.metrics.get("spraying")):
            return None
        curves, val_curves = spraying["curves"], spraying["val_curves"]
        return compute_spraying_metrics(curves, val_curves, self.max_crop_hits, self.confidence)

    def _evaluate_by_size(self, size_limits: Sequence[float]) -> list[dict[str, np.ndarray]]:
        area_ranges = list(pairwise(np.square([0, *size_limits, np.inf]).tolist()))
        ap_by_size = compute_precision_curves(
            self.images, self.detections, len(self.classes), self.max_detections, area_ranges
        ).mean(-1)
        return [
            dict(mAP50=compute_class_mean(ap[:, 0]), mAP50_95=compute_class_mean(ap.mean(-1)))
            for ap in ap_by_size
        ]

    def _evaluate_subset(self, paths: set[Path]) -> dict[str, float | None] | None:
        indices = [index for index, image in enumerate(self.images) if image.path in paths]
        images = [self.images[index] for index in indices]
        if not any(len(image.boxes) for image in images):
            return None
        detections = [self.detections[index] for index in indices]
        metrics: Mapping[str, Any] = compute_metrics(
            images, detections, self.classes, self.confidence, self.max_detections
        )
        return {key: metrics[key] for key in METRIC_NAMES}

    def _load_history(self) -> dict[str, list[float | None]]:
        with (self.run.directory / HISTORY_NAME).open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        keys = [key for key in rows[0] if key in (*METRIC_NAMES, "photos_seen") or "loss" in key]
        return {key: [float(row[key]) if row[key] else None for row in rows] for key in keys}
