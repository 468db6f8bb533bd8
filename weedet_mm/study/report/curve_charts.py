"""The charts with one line per experiment: by epoch, by recall and by score threshold."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from weedet_mm.study.analysis.averages import CURVE_POINTS, compute_class_mean
from weedet_mm.study.report.footnotes import Footnotes
from weedet_mm.study.report.records import RunResult, StudyResults, select_with_curves
from weedet_mm.visualization.style import (
    ReportFigure,
    add_legend,
    build_panels,
    get_line_style,
    wrap_text,
)

METRICS = {"Precision": "precision", "Recall": "recall", "mAP50": "mAP50", "mAP50-95": "mAP50_95"}
MAX_CLASS_PANELS = 15


def plot_curve_charts(results: StudyResults, footnotes: Footnotes) -> Iterator[ReportFigure]:
    """Plot the val metrics and the losses by epoch, and the PR and F1 curves."""
    yield _plot_val_metrics(results, footnotes)
    yield _plot_losses(results, footnotes)
    caption = f"On the {results['split']} split at IoU 0.5, averaged over seeds."
    figure = _plot_class_curves(results, footnotes, "precision", "Recall", "Precision, %")
    yield ReportFigure("pr_curves", "Precision against recall", caption, figure)
    figure = _plot_class_curves(results, footnotes, "f1", "Score threshold", "F1, %")
    yield ReportFigure("f1_curves", "F1 against the score threshold", caption, figure)


def _stack_history(runs: list[RunResult], key: str) -> tuple[np.ndarray, np.ma.MaskedArray]:
    """Return the epochs in which some seed has a value, and the (those epochs, seeds) values."""
    by_epoch = zip_longest(*(run["history"].get(key, []) for run in runs))
    values = np.ma.masked_invalid(np.array(list(by_epoch), float).reshape(-1, len(runs)))
    indices = np.flatnonzero(values.count(axis=1))
    return indices + 1, values[indices]


def _plot_by_epoch(axes: Any, epochs: np.ndarray, values: Any, **style: Any) -> Line2D:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("Epoch")
    marker = "." if len(epochs) < 3 else ""
    return axes.plot(epochs, values.mean(axis=1), marker=marker, **style)[0]


def _plot_val_metrics(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    figure, grid = build_panels(len(METRICS), 2)
    for axes, (label, key) in zip(grid, METRICS.items(), strict=True):
        lines = []
        for index, result in enumerate(results["rows"]):
            (epochs, values), style = _stack_history(result["runs"], key), get_line_style(index)
            lines.append(_plot_by_epoch(axes, epochs, 100 * values, **style))
            band = 100 * values.min(axis=1), 100 * values.max(axis=1)
            axes.fill_between(epochs, *band, color=style["color"], alpha=0.15, linewidth=0)
        axes.set(ylabel=f"Val {label}, %", ylim=(0, None))
    add_legend(figure, lines, list(footnotes.labels.values()))
    caption = "On the val split. Lines are means over seeds, and bands are their range."
    return ReportFigure("scores_by_epoch", "Metrics by epoch", caption, figure)


def _plot_losses(results: StudyResults, footnotes: Footnotes) -> ReportFigure:
    experiments = results["rows"]
    figure, grid = build_panels(len(experiments), 2 if len(experiments) == 4 else 3)
    colours: dict[str, Any] = {}
    for axes, result in zip(grid, experiments, strict=True):
        for key in result["runs"][0]["history"]:
            if "loss" in key:
                name = key.removeprefix("val_")
                colour = colours.setdefault(name, get_line_style(len(colours))["color"])
                style = dict(color=colour, linestyle="-" if name == key else "--")
                _plot_by_epoch(axes, *_stack_history(result["runs"], key), **style)
        axes.set(title=wrap_text(footnotes.labels[result["name"]]), yscale="log", ylabel="Loss")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        if 4 * low < high < 100 * low:
            axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.yaxis.set_minor_formatter("{x:g}" if high < 100 * low else "")
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    handles += [Line2D([], [], color="black", linestyle=dashes) for dashes in ("-", "--")]
    names = [name.removeprefix("loss_") if name != "loss" else "total" for name in colours]
    add_legend(figure, handles, [*names, "train", "val"])
    caption = (
        "Means over seeds. Training images are augmented, and val uses the EMA weights. "
        "Models with different loss functions cannot be compared by these values."
    )
    return ReportFigure("losses", "Train and val losses", caption, figure)


def _plot_class_curves(
    results: StudyResults, footnotes: Footnotes, key: str, x_label: str, y_label: str
) -> Figure:
    classes, experiments = results["data"]["classes"], select_with_curves(results)
    curves = {i: 100 * np.array(result["curves"][key], float) for i, result in experiments.items()}
    gt_labels = np.flatnonzero(np.isfinite(next(iter(curves.values()))[:, 0])).tolist()
    panels = [("Class mean", gt_labels)] if len(gt_labels) > 1 else []
    panels += [(classes[label], [label]) for label in gt_labels[:MAX_CLASS_PANELS]]
    figure, grid = build_panels(len(panels), 3 if len(panels) in (3, 5, 6, 9) else 4)
    for axes, (title, labels) in zip(grid, panels, strict=True):
        lines = []
        for index, class_curves in curves.items():
            mean_curve = compute_class_mean(class_curves[labels], axis=0)
            lines += axes.plot(CURVE_POINTS, mean_curve, **get_line_style(index))
        axes.set(title=wrap_text(title), xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 101))
    add_legend(figure, lines, [footnotes.labels[result["name"]] for result in experiments.values()])
    return figure
