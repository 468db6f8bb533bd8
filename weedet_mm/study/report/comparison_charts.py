"""The charts that compare the experiments' final metrics."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from weedet_mm.data.plots import plot_class_counts
from weedet_mm.study.analysis.statistics import CONFIDENCE_LEVEL
from weedet_mm.study.report.cells import compute_mean_sd
from weedet_mm.study.report.footnotes import Footnotes
from weedet_mm.study.report.records import Difference, StudyResults, select_with_curves
from weedet_mm.visualization.style import (
    ReportFigure,
    add_legend,
    build_panels,
    get_line_style,
    wrap_text,
)

COMPLEXITY_PANELS = {
    "Parameters, millions": ("params", 1e-6),
    "MB": ("size_mb", 1),
    "GFLOPs": ("gflops", 1),
}
MAX_BARS = 200
MAX_NUMBERED_CLASSES, MAX_NAMED_CLASSES = 13, 40


def plot_class_distribution(results: StudyResults) -> ReportFigure:
    """Plot the number of images of each class in each split."""
    figure = plot_class_counts(results["data"]["classes"], results["data"]["photos_by_class"])
    return ReportFigure("classes", "Class distribution", "Images per class, by split.", figure)


def plot_comparison_charts(results: StudyResults, footnotes: Footnotes) -> Iterator[ReportFigure]:
    """Plot the differences, latency, complexity, per-class AP and confusion matrices."""
    if any(result["differences"] for result in results["rows"]):
        yield _plot_differences(results, footnotes)
    for plot in (_plot_latency, _plot_complexity, _plot_per_class, _plot_confusion):
        yield plot(results, footnotes)


def _set_y_labels(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [wrap_text(name, 36) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def _plot_interval(axes: Axes, y: float, difference: Difference, colour: Any) -> None:
    fractions = np.array([difference["value"], difference["low"], difference["high"]], float)
    axes.plot(100 * fractions[1:], [y, y], color=colour)
    axes.plot(100 * fractions[0], y, "o", color=colour, markersize=4)


def _plot_differences(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    compared = [
        (get_line_style(index)["color"], footnotes.labels[result["name"]], result["differences"])
        for index, result in enumerate(results["rows"])
        if result["differences"]
    ]
    figure, grid = build_panels(2, 2, 0.7 + 0.3 * len(compared), sharey=True)
    for axes, metric in zip(grid, ("mAP50-95", "mAP50"), strict=True):
        axes.axvline(0, color="0.6", linewidth=1)
        axes.set_xlabel(f"Change in {metric}, points")
    for y, (colour, _, differences) in enumerate(compared):
        _plot_interval(grid[0], y, differences["mAP50_95"], colour)
        _plot_interval(grid[1], y, differences["mAP50"], colour)
    _set_y_labels(grid[0], [label for _, label, _ in compared])
    caption = f"Lines are {CONFIDENCE_LEVEL:.0%} intervals. One that crosses 0 is within noise."
    return ReportFigure("differences", f"Difference from {results['baseline']}", caption, figure)


def _plot_latency(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    figure, (axes,) = build_panels(1, 1)
    figure.set_size_inches(7, 4.2 + 0.07 * len(results["rows"]))
    points = []
    for index, result in enumerate(results["rows"]):
        x, x_sd = compute_mean_sd(result["runs"], "latency_ms", 1)
        y, y_sd = compute_mean_sd(result["runs"], "mAP50_95")
        style = dict(color=get_line_style(index)["color"], fmt="osD^"[index // 10 % 4])
        points.append(axes.errorbar(x, y, y_sd, x_sd, elinewidth=1, **style)[0])
    low, high = axes.get_xlim()
    if high > 5 * low:
        axes.set_xscale("log")
        axes.autoscale()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.set_xlabel(f"Latency, ms ({results['timed_on']})")
    axes.set_ylabel(f"{results['split'].title()} mAP50-95, %")
    axes.grid(color="0.92")
    add_legend(figure, points, list(footnotes.labels.values()))
    caption = "Up and to the left is better. Bars are one standard deviation over seeds."
    return ReportFigure("accuracy_latency", "Accuracy against measured latency", caption, figure)


def _plot_complexity(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    indices = range(len(results["rows"]))
    figure, grid = build_panels(len(COMPLEXITY_PANELS), 3, 0.7 + 0.3 * len(indices), sharey=True)
    colours = [get_line_style(index)["color"] for index in indices]
    for axes, (label, (key, scale)) in zip(grid, COMPLEXITY_PANELS.items(), strict=True):
        values = [compute_mean_sd(result["runs"], key, scale)[0] for result in results["rows"]]
        axes.bar_label(axes.barh(indices, values, color=colours), fmt="%.3g", padding=3)
        axes.set_xlabel(label)
        axes.margins(x=0.18)
    _set_y_labels(grid[0], list(footnotes.labels.values()))
    caption = "MB is the float32 checkpoint. GFLOPs are 2 x multiply-adds."
    return ReportFigure("cost", "Parameters, size and GFLOPs", caption, figure)


def _plot_per_class(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    experiments, classes = select_with_curves(results), results["data"]["classes"]
    first_metrics = next(iter(experiments.values()))["runs"][0]["per_class"]
    labels = [label for label, name in enumerate(classes) if first_metrics[name]["boxes"]]
    labels, bar_height = labels[: max(1, MAX_BARS // len(experiments))], 0.8 / len(experiments)
    has_differences = any(result["differences"] for result in experiments.values())
    height = 1 + (0.12 + 0.13 * len(experiments)) * len(labels)
    figure, grid = build_panels(1 + has_differences, 2, height, sharey=True)
    bars = []
    for offset, (index, result) in enumerate(experiments.items()):
        colour, runs = get_line_style(index)["color"], result["runs"]
        positions = np.arange(len(labels)) - 0.4 + (offset + 0.5) * bar_height
        by_class = [[run["per_class"][classes[label]] for run in runs] for label in labels]
        means, sds = np.transpose([compute_mean_sd(metrics, "AP50_95") for metrics in by_class])
        style = dict(color=colour, hatch="/" * 4 * (index // 10), error_kw=dict(elinewidth=0.8))
        bars.append(grid[0].barh(positions, means, bar_height, xerr=sds, **style))
        if differences := result["differences"]:
            for y, label in zip(positions, labels, strict=True):
                _plot_interval(grid[1], y, differences["per_class"][label], colour)
    grid[0].set(xlabel="AP50-95, %", xlim=(0, None))
    if has_differences:
        grid[1].axvline(0, color="0.6", linewidth=1)
        grid[1].set_xlabel(wrap_text(f"Change from {results['baseline']}, points", 60))
    _set_y_labels(grid[0], [classes[label] for label in labels])
    add_legend(figure, bars, [footnotes.labels[result["name"]] for result in experiments.values()])
    caption = (
        f"Left: mean and standard deviation over seeds. Right: {CONFIDENCE_LEVEL:.0%} intervals."
    )
    return ReportFigure("per_class", "AP for each class, and its change", caption, figure)


def _plot_confusion(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    experiments = select_with_curves(results).values()
    names = [wrap_text(name, 22) for name in [*results["data"]["classes"], "background"]]
    is_small = len(names) <= 5
    column_count = 3 if is_small and len(experiments) != 4 else 2
    figure, grid = build_panels(len(experiments), column_count, 3 if is_small else 4.8)
    for axes, result in zip(grid, experiments, strict=True):
        counts = np.array(result["curves"]["confusion"])
        fractions = counts / counts.sum(axis=0).clip(min=1e-9)
        axes.imshow(fractions, "Blues", vmin=0, vmax=1)
        for y, x in np.argwhere(counts) if len(names) <= MAX_NUMBERED_CLASSES else ():
            text = f"{fractions[y, x]:.0%}" + (
                f"\n({round(counts[y, x], 1):g})" if is_small else ""
            )
            colour = "white" if fractions[y, x] > 0.55 else "black"
            axes.text(x, y, text, ha="center", va="center", fontsize=7, color=colour)
        if len(names) <= MAX_NAMED_CLASSES:
            axes.set_xticks(range(len(names)), names, rotation=40, ha="right", fontsize=7)
            axes.set_yticks(range(len(names)), names, fontsize=7)
        title = wrap_text(footnotes.labels[result["name"]])
        axes.set(title=title, xlabel="Ground truth", ylabel="Predicted")
    caption = (
        "Normalized by column, with the mean count over seeds, at IoU 0.5 and each run's score "
        "threshold. The background row is false negatives, and its column is false positives."
    )
    return ReportFigure("confusion", "Confusion matrices", caption, figure)
