"""Plot test AP against latency, for weedet_mm and Ultralytics models trained on one dataset.

It trains whichever runs --out lacks. Nothing else may run once they are there.
"""

import argparse
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from measure import MODELS, add_baseline_python_argument, print_table
from scored_runs import (
    BASELINES,
    INPUT_SIZES,
    convert_to_coco,
    evaluate_baseline,
    train_at_baseline_budget,
    train_baseline,
)
from side_by_side import LatencyComparison

BACKEND, SEED = "OpenVINO, float32", 0
STYLES = {"weedet_mm": ("#1b7837", "o"), "Ultralytics": ("#762a83", "s")}

Points = dict[str, tuple[float, float]]  # by model: ms, and AP


def plot_ap_against_latency(trainers: dict[str, Points], title: str, path: Path) -> None:
    """Save a scatter plot with one colour per trainer."""
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for trainer, points in trainers.items():
        colour, marker = STYLES[trainer]
        axes.scatter(*zip(*points.values(), strict=True), c=colour, marker=marker, label=trainer)
        for name, point in points.items():
            axes.annotate(name, point, (6, -3), textcoords="offset points", color=colour)
    axes.margins(0.15)
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])  # margin for the last label
    axes.set(xlabel=f"ms from file to boxes ({BACKEND})", ylabel="test AP50-95", title=title)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets_root", type=Path, help="contains the dataset")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument("--set", dest="dataset", choices=INPUT_SIZES, default="sesame")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add_baseline_python_argument(parser)
    args = parser.parse_args()
    data = convert_to_coco(args.datasets_root, args.dataset, args.work_dir)
    size = INPUT_SIZES[args.dataset]
    checkpoints, baseline_weights, metrics = {}, {}, {}
    for name in args.models:
        key = "weedet_mm", name
        metrics[key], run_directory = train_at_baseline_budget(name, data, SEED, args.work_dir)
        checkpoints[key] = run_directory / "best.pth"
    for name in BASELINES:
        job = (name, data, SEED, args.work_dir, args.baseline_python)
        baseline_weights["Ultralytics", name] = train_baseline(*job) / "run/weights/best.pt"
        metrics["Ultralytics", name] = evaluate_baseline(*job)

    exports = args.work_dir / "exports"
    comparison = LatencyComparison(checkpoints, baseline_weights, exports, args.baseline_python)
    trainers: dict[str, Points] = {trainer: {} for trainer in STYLES}
    rows = []
    for (trainer, name), timing in comparison(data, size, BACKEND).items():
        ms, ap = median(timing["ms"]), metrics[trainer, name]["test"]["AP50-95"]
        trainers[trainer][name] = ms, ap
        rows.append({"Trainer": trainer, "Model": name, "ms": f"{ms:.1f}", "AP50-95": f"{ap:.1f}"})
    print_table(rows)
    title = f"{args.dataset.capitalize()} at {size} px, from scratch, one seed"
    plot_ap_against_latency(trainers, title, args.work_dir / "accuracy_and_latency.png")


if __name__ == "__main__":
    main()
