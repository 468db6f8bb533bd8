"""One weedet_mm or baseline training run on a public dataset, evaluated by pycocotools."""

import contextlib
import io
import json
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean

from measure import BASELINE_SCRIPT, ROOT, run_python, train
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.evaluation.coco_results import from_coco_results
from weedet_mm.evaluation.spraying import (
    BOUND,
    MAX_CROP_HITS,
    compute_spray_curves,
    compute_spraying_metrics,
)
from weedet_mm.utils.fileio import write_json

INPUT_SIZES = dict(soy=320, sesame=320, seedlings=640)
EPOCHS = 40
SPLITS = ("val", "test")
BASELINES = dict(YOLOv8n="yolov8n", YOLO11n="yolo11n", YOLO26n="yolo26n")
AP_METRICS, SPRAY_METRICS = ("AP50-95", "AP50", "weed AP50"), ("weeds hit", "crop hit")
# Each release of a baseline is trained once. Delete a run from this file to train it again.
BASELINE_METRICS_PATH = Path(__file__).with_name("peer_scores.json")

SplitMetrics = dict[str, dict[str, float]]  # by split: those metrics, and each class's AP50


def convert_to_coco(datasets_root: Path, name: str, output_directory: Path) -> Path:
    """Convert a dataset to COCO once, so that both trainers read the same files."""
    source, target = datasets_root / name, output_directory / name
    if not (target / "annotations/test.json").exists():
        run_python("-m", "weedet_mm", "data", "convert", source, "--format=coco", "--out", target)
    return target


@cache
def get_baseline_version(python: str) -> str:
    """Return Ultralytics' version. Its recipe changes, so metrics are stored per release."""
    code = "from importlib.metadata import version; print(version('ultralytics'))"
    return run_python("-c", code, python=python).lines[-1][1].strip()


def train_baseline(model: str, data: Path, seed: int, output_directory: Path, python: str) -> Path:
    """Train an Ultralytics model unless it has finished, and return its directory."""
    work_dir = output_directory / f"peer_{get_baseline_version(python)}_{model}_{data.name}_{seed}"
    if not (work_dir / "test_predictions.json").exists():
        flags = ["--model", BASELINES[model], "--seed", seed, "--size", INPUT_SIZES[data.name]]
        flags += ["--epochs", EPOCHS, "--channels-last", "--resume"]
        run_python(BASELINE_SCRIPT, data, "--out", work_dir, *flags, python=python)
    return work_dir


def evaluate_baseline(
    model: str, data: Path, seed: int, output_directory: Path, python: str
) -> SplitMetrics:
    """Return a baseline's stored metrics, training it first if there are none."""
    key = f"{get_baseline_version(python)}, {model}, {data.name}, seed {seed}"
    if key not in _load_baseline_metrics():
        work_dir = train_baseline(model, data, seed, output_directory, python)
        metrics = _evaluate_predictions(data, work_dir, "{split}_predictions.json")
        write_json(BASELINE_METRICS_PATH, _load_baseline_metrics() | {key: metrics}, indent=1)
    return _load_baseline_metrics()[key]


def train_and_evaluate(
    model: str, data: Path, epochs: int, work_dir: Path, *options: object
) -> tuple[SplitMetrics, float]:
    """Return the metrics and the training command's seconds. A finished run is not repeated."""
    seconds_path, metrics_path = work_dir / "seconds.json", work_dir / "scores.json"
    if not seconds_path.exists():
        process = train(model, data, work_dir, epochs, "--size", INPUT_SIZES[data.name], *options)
        checkpoint = (work_dir / "config.py", work_dir / "best.pth")
        for split in SPLITS:
            flags = ["--split", split, "--work-dir", work_dir / split]
            run_python(ROOT / "tools/test.py", *checkpoint, *flags)
        write_json(seconds_path, process.seconds)
    if not metrics_path.exists():
        write_json(metrics_path, _evaluate_predictions(data, work_dir, "{split}/predictions.json"))
    return json.loads(metrics_path.read_text()), json.loads(seconds_path.read_text())


def train_at_baseline_budget(
    model: str, data: Path, seed: int, output_directory: Path
) -> tuple[SplitMetrics, Path]:
    """Train for the baselines' epochs, and return the metrics and the run's directory."""
    work_dir = output_directory / f"{model}_{data.name}_{seed}"
    metrics, _ = train_and_evaluate(model, data, EPOCHS, work_dir, "--seed", seed, "--resume")
    return metrics, work_dir


def summarize_runs(
    runs: Sequence[SplitMetrics], metric_names: Sequence[str] = AP_METRICS
) -> dict[str, str]:
    """Return table cells with the mean and the range of `runs`."""
    cells = {}
    for split, name in product(SPLITS, metric_names):
        values = [metrics[split][name] for metrics in runs if name in metrics[split]]
        spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
        cells[f"{split} {name}"] = f"{mean(values):.1f}{spread}" if values else "not measured"
    return cells


def _load_baseline_metrics() -> dict[str, SplitMetrics]:
    return json.loads(BASELINE_METRICS_PATH.read_text()) if BASELINE_METRICS_PATH.exists() else {}


def _evaluate_predictions(data: Path, work_dir: Path, name_template: str) -> SplitMetrics:
    paths = {split: work_dir / name_template.format(split=split) for split in SPLITS}
    spraying = _evaluate_spraying(data, paths)
    return {
        split: _evaluate_ap(data / "annotations" / f"{split}.json", path) | spraying[split]
        for split, path in paths.items()
    }


def _evaluate_spraying(data: Path, paths: dict[str, Path]) -> SplitMetrics:
    """Evaluate at the threshold that hits at most 5% of val's crop. Empty if val has no crop."""
    dataset = load_dataset(data)
    roles = [get_role(name) for name in dataset.classes]
    curves = {}
    for split, path in paths.items():
        images, results = dataset.split(split), json.loads(path.read_bytes())
        detections = from_coco_results(images, results, dataset.get_category_ids)
        curves[split] = compute_spray_curves(images, detections, roles, nms_iou=None)
        del curves[split][BOUND]  # the stored baseline metrics use the measured fraction too
    if curves["val"]["crop_hit"] is None:
        return {split: {} for split in paths}
    percentages = {}
    for split in paths:
        point = compute_spraying_metrics(curves[split], curves["val"], MAX_CROP_HITS, 1)
        percentages[split] = {
            name: round(100 * point[name.replace(" ", "_")], 2) for name in SPRAY_METRICS
        }
    return percentages


def get_role(name: str) -> str:
    """Return the role of a class in the public datasets."""
    return "weed" if "weed" in name else "crop"


def _evaluate_ap(annotation_path: Path, predictions: Path) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(annotation_path)
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(predictions)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    names = [ground_truth.cats[category]["name"] for category in evaluation.params.catIds]
    per_class = evaluation.eval["precision"][0, :, :, 0, -1].mean(axis=0)
    class_aps = {name: ap for name, ap in zip(names, per_class, strict=True) if ap >= 0}
    weed_aps = [ap for name, ap in class_aps.items() if get_role(name) == "weed"]
    means = {"AP50-95": evaluation.stats[0], "AP50": evaluation.stats[1]}
    metrics = means | {"weed AP50": sum(weed_aps) / len(weed_aps)} | class_aps
    return {name: round(100 * float(value), 2) for name, value in metrics.items()}
