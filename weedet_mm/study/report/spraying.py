"""The report's table and chart of the spraying metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weedet_mm.evaluation.spraying import SPRAY_METRIC_NAMES, THRESHOLDS
from weedet_mm.study.report.cells import Cell, format_mean_sd
from weedet_mm.study.report.footnotes import Footnotes
from weedet_mm.study.report.records import ExperimentResult, RunResult, StudyResults
from weedet_mm.visualization.style import ReportFigure, add_legend, build_panels, get_line_style

HEADINGS = dict(zip(SPRAY_METRIC_NAMES, ("Weeds hit", "Crop hit", "Ground sprayed"), strict=True))


def format_spraying_cells(runs: list[RunResult], with_bound: bool) -> dict[str, Cell]:
    """Return one experiment's cells by heading. `with_bound` adds val's bound on crop hits."""
    records = [run["spraying"] or {} for run in runs]
    columns = dict(threshold="Threshold, %") | HEADINGS
    if with_bound:
        columns["val_crop_hit_bound"] = "Val crop hit, upper bound"
    return {heading: format_mean_sd(records, key) for key, heading in columns.items()}


def format_spraying_notes(experiments: list[ExperimentResult]) -> list[str]:
    """Return the definition of a hit, and each rule by which some run's threshold was chosen."""
    runs_by_rule = defaultdict(list)
    for result in experiments:
        for run in result["runs"]:
            rule = _format_rule(run["spraying"] or {})
            runs_by_rule[rule].append(f"{result['name']} seed {run['seed']}")
    notes = ["Weed boxes above the threshold are sprayed. A plant is hit if its centre is in one."]
    # The most common rule is stated without its list of runs.
    rules = sorted(runs_by_rule, key=lambda rule: len(runs_by_rule[rule]))
    notes += [f"For {', '.join(runs_by_rule[rule])}, the threshold {rule}." for rule in rules[:-1]]
    other = "other " if len(rules) > 1 else ""
    return notes + [f"Each {other}run's threshold {rule}." for rule in rules[-1:]]


def _format_rule(record: Mapping[str, Any]) -> str:
    max_crop_hits = record["max_crop_hits"]
    if shortfall := record.get("too_few_crop_plants"):
        return (
            f"is its confidence, since val's {record['val_crop_plants']} crop plants are too few "
            f"to show a max_crop_hits of {100 * shortfall['max_crop_hits']:g}%, which requires "
            f"{shortfall['required_crop_plants'] or 'infinitely many'}"
        )
    if max_crop_hits is None:
        return "is its confidence, since val has no crop or no weeds to choose it by"
    if "confidence_level" in record:
        limit = (
            f"a {record['confidence_level']:.0%} upper confidence bound of at most "
            f"{100 * max_crop_hits:g}% on the hits to val's {record['val_crop_plants']} crop plants"
        )
    else:
        limit = (
            f"at most {100 * max_crop_hits:g}% of val's crop plants hit, as measured after "
            "per-class NMS and with no confidence bound"
        )
    if record["threshold"] is None:
        return f"is absent, so nothing is sprayed: none hits a val weed with {limit}"
    return f"hits the most val weeds with {limit}"


def plot_spraying_chart(results: StudyResults, footnotes: Footnotes) -> Iterator[ReportFigure]:
    """Plot the spraying metrics against the score threshold. Yields nothing without weeds."""
    curves = {index: result.get("curves", {}) for index, result in enumerate(results["rows"])}
    if not (indices := [index for index in curves if "weeds_hit" in curves[index]]):
        return
    keys = [key for key in SPRAY_METRIC_NAMES if all(key in curves[index] for index in indices)]
    figure, grid = build_panels(len(keys), 3)
    for axes, key in zip(grid, keys, strict=True):
        lines = [
            axes.plot(THRESHOLDS, 100 * np.array(curves[index][key]), **get_line_style(index))[0]
            for index in indices
        ]
        axes.set(xlabel="Threshold", ylabel=f"{HEADINGS[key]}, %", xlim=(0, 1), ylim=(0, None))
    add_legend(figure, lines, [footnotes.labels[results["rows"][i]["name"]] for i in indices])
    caption = f"On the {results['split']} split, averaged over seeds."
    yield ReportFigure("spraying", "Spraying against the score threshold", caption, figure)
