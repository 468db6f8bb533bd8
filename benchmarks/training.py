"""weedet_mm against Ultralytics: metrics at an equal budget, and time to reach its YOLOv8n's AP.

Run it again to resume. Nothing else may run during the "time" part.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from measure import BASELINE_SCRIPT, MODELS, add_baseline_python_argument, print_table, run_python
from scored_runs import (
    AP_METRICS,
    BASELINES,
    EPOCHS,
    INPUT_SIZES,
    SPRAY_METRICS,
    SplitMetrics,
    convert_to_coco,
    evaluate_baseline,
    get_baseline_version,
    summarize_runs,
    train_and_evaluate,
    train_at_baseline_budget,
)

from weedet_mm.device import has_fast_bfloat16

SEEDS = dict(soy=[0, 1, 2], sesame=[0, 1, 2], seedlings=[0])  # of BEST_BASELINE and timed runs
BUDGET_SEEDS = SEEDS | dict(sesame=[0])  # of weedet_mm's runs at the baseline's budget
BEST_BASELINE = "YOLOv8n"  # the other baselines have one seed
# weedet_mm's epoch count is the first of these to beat the baseline's val AP50-95 by the margin.
EPOCH_CANDIDATES = dict(soy=[6, 8, 12, 16, 24], sesame=[12, 16, 24], seedlings=[8, 12, 16, 24])
VAL_MARGIN = 3.0  # val also picks the checkpoint, and seeds differ by about 2 points on test
BASELINE_CLOSE_MOSAIC_EPOCHS = 10  # its default number of last epochs without mosaic
TIMED_EPOCHS = 2


def evaluate_baseline_seeds(model: str, data: Path, args: argparse.Namespace) -> list[SplitMetrics]:
    seeds = SEEDS[data.name] if model == BEST_BASELINE else [0]
    python = args.baseline_python
    return [evaluate_baseline(model, data, seed, args.work_dir, python) for seed in seeds]


def measure_accuracy(
    data: Path, args: argparse.Namespace, metric_names: tuple = AP_METRICS
) -> list[dict]:
    """Return one row per model, trained for the same number of epochs."""
    runs = {
        f"Ultralytics {model}": evaluate_baseline_seeds(model, data, args) for model in args.peers
    }
    for model in args.models:
        seeds = BUDGET_SEEDS[data.name]
        runs[model] = [
            train_at_baseline_budget(model, data, seed, args.work_dir)[0] for seed in seeds
        ]
    return [
        {"Dataset": data.name, "Model": name, **summarize_runs(runs[name], metric_names)}
        for name in runs
    ]


def estimate_baseline_seconds(data: Path, seed: int, args: argparse.Namespace) -> float:
    """Time a short run, and add the remaining epochs at its minimum with and without mosaic."""
    version = get_baseline_version(args.baseline_python)
    cache_path = args.work_dir / f"peer_seconds_{version}_{data.name}_{seed}.json"
    if not cache_path.exists():
        with tempfile.TemporaryDirectory() as work_dir:
            command = [BASELINE_SCRIPT, data, "--out", work_dir, "--size", INPUT_SIZES[data.name]]
            run_python(*command, "--copy-only", python=args.baseline_python)
            command += ["--epochs", 2 * TIMED_EPOCHS, "--close-mosaic", TIMED_EPOCHS, "--time-only"]
            short_run_seconds = run_python(*command, python=args.baseline_python).seconds
            epochs = json.loads(Path(work_dir, "seconds.json").read_text())
        mosaic = (EPOCHS - BASELINE_CLOSE_MOSAIC_EPOCHS - TIMED_EPOCHS) * min(epochs[:TIMED_EPOCHS])
        closed = (BASELINE_CLOSE_MOSAIC_EPOCHS - TIMED_EPOCHS) * min(epochs[TIMED_EPOCHS:])
        cache_path.write_text(json.dumps(short_run_seconds + mosaic + closed))
    return json.loads(cache_path.read_text())


def measure_time_to_accuracy(data: Path, args: argparse.Namespace) -> list[dict]:
    """Return one row per trainer, with its time to reach the best baseline's AP."""
    baseline = evaluate_baseline_seeds(BEST_BASELINE, data, args)

    def compute_mean_ap(runs: Iterable[SplitMetrics], split: str) -> float:
        return mean(metrics[split]["AP50-95"] for metrics in runs)

    def run_timed(epochs: int, precision: str, seed: int) -> tuple[SplitMetrics, float]:
        work_dir = args.work_dir / f"timed_{data.name}_{epochs}_{precision}_{seed}"
        options = ["--seed", seed, "--cfg-options", f"optim_wrapper.precision={precision}"]
        return train_and_evaluate("YOLOv8n", data, epochs, work_dir, "--overwrite", *options)

    for epochs in EPOCH_CANDIDATES[data.name]:
        val_ap = run_timed(epochs, "auto", 0)[0]["val"]["AP50-95"]
        if round(val_ap - compute_mean_ap(baseline, "val"), 1) >= VAL_MARGIN:
            break
    precisions = {"weedet_mm": "auto"}
    if has_fast_bfloat16(torch.device("cpu")):
        precisions["weedet_mm, bfloat16 off"] = "float32"
    by_trainer = defaultdict(list)
    for seed, metrics in zip(SEEDS[data.name], baseline, strict=True):
        baseline_seconds = estimate_baseline_seconds(data, seed, args)
        by_trainer["Ultralytics", EPOCHS].append((metrics, baseline_seconds))
        for trainer, precision in precisions.items():
            by_trainer[trainer, epochs].append(run_timed(epochs, precision, seed))

    rows, reference = [], median(seconds for _, seconds in by_trainer["Ultralytics", EPOCHS])
    for (trainer, epochs), results in by_trainer.items():
        runs, seconds = zip(*results, strict=True)
        is_reached = compute_mean_ap(runs, "test") >= compute_mean_ap(baseline, "test")
        prefix = "" if is_reached else "not reached; "
        rows.append(
            {"Dataset": data.name, "Trainer": trainer, "Epochs": epochs}
            | summarize_runs(runs, ["AP50-95"])
            | {"Seconds": f"{median(seconds):.0f}"}
            | {"Speedup": f"{prefix}{reference / median(seconds):.1f}x"}
        )
    return rows


def main() -> None:
    parts = dict(
        accuracy=measure_accuracy,
        spraying=partial(measure_accuracy, metric_names=SPRAY_METRICS),
        time=measure_time_to_accuracy,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets_root", type=Path, help="contains soy/, sesame/ and seedlings/")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument(
        "--sets", dest="datasets", nargs="+", choices=INPUT_SIZES, default=list(INPUT_SIZES)
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["YOLOv8n"])
    parser.add_argument("--peers", nargs="*", choices=BASELINES, default=["YOLOv8n"])
    add_baseline_python_argument(parser)
    args = parser.parse_args()
    for part in args.parts:
        rows = []
        for name in args.datasets:
            data = convert_to_coco(args.datasets_root, name, args.work_dir)
            rows += parts[part](data, args)
        print_table(rows)
        print()


if __name__ == "__main__":
    main()
