"""The content of each of the report's tables."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import mean
from typing import Any

from weedet_mm.study.analysis.statistics import CONFIDENCE_LEVEL, RESAMPLE_COUNT
from weedet_mm.study.report.cells import (
    MISSING_TEXT,
    Cell,
    Table,
    format_difference,
    format_mean_sd,
    format_number,
    format_text,
    get_verdict,
)
from weedet_mm.study.report.footnotes import Footnotes, format_condition
from weedet_mm.study.report.records import Difference, ExperimentResult, RunResult, StudyResults
from weedet_mm.study.report.spraying import format_spraying_cells, format_spraying_notes

METRICS = {"P": "precision", "R": "recall", "F1": "f1", "mAP50": "mAP50", "mAP50-95": "mAP50_95"}
SIZE_NAMES = ("Small", "Medium", "Large")
NOTED_CONDITIONS = ("recipe", "score floor", "NMS", "classes a box", "detection cap", "weedet_mm")
MEAN_SD_NOTE = "Percent: the mean ± the standard deviation over seeds."

TableContent = tuple[str, list[dict[str, Cell]], list[str]]  # the title, rows and notes


class Tables:
    """Iterates over the tables that have rows. A public method's name is its table's file name.

    To add a table, add a method, list it in `__iter__`, and place it in `report.html`.
    """

    def __init__(self, results: StudyResults, footnotes: Footnotes) -> None:
        self.results, self.footnotes, self.experiments = results, footnotes, results["rows"]
        self.dataset, self.split = results["data"], results["split"]
        self.comparable = [result for result in self.experiments if "curves" in result]
        classes, roles = self.dataset["classes"], self.dataset["roles"]
        weeds = [name for name in classes if roles.get(name) == "weed"]
        self.weed_classes = weeds if len(weeds) < len(classes) else []  # else weed AP50 is mAP50

    def __iter__(self) -> Iterator[Table]:
        for build_table in (
            *(self.accuracy, self.differences, self.cost, self.per_class),
            *(self.spraying, self.by_size, self.by_tag, self.protocol, self.runs),
        ):
            title, rows, notes = build_table()
            if rows:
                yield Table(build_table.__name__, title, rows, [*notes, *self.footnotes.notes])

    def accuracy(self) -> TableContent:
        """Each experiment's main metrics."""
        leak_counts = {
            result["name"]: result.get("leaked_photos", self.dataset["leaked_photos"])
            for result in self.experiments
        }
        leaks = [f"{count} for {name}" for name, count in leak_counts.items() if count]
        if leaks and len({*leak_counts.values()}) == 1:
            leaks = [f"{max(leak_counts.values())} for every model"]
        rows = []
        for result in self.experiments:
            runs = result["runs"]
            cells = dict(Seeds=format_number(len(runs))) | _format_metrics(runs, METRICS)
            if self.weed_classes:
                cells["Weed AP50"] = format_mean_sd(map(self._average_weeds, runs), "AP50")
            if leaks:
                cells["Clean mAP50-95"] = format_mean_sd(runs, "clean_mAP50_95")
            rows.append(self._format_model(result) | cells)
        notes = [
            "Each run's checkpoint, and its score threshold for P, R and F1, are chosen on val."
        ]
        if leaks:
            notes.append(
                "The split leaks: some images share a scene with training images "
                f"({', '.join(leaks)}). Clean omits them."
            )
        if failed := dict.fromkeys(failure["name"] for failure in self.results["failures"]):
            notes.append(f"Failed runs are left out: {', '.join(failed)}.")
        title = f"Accuracy on the {self.split} split of {self.dataset['name']}"
        return title, rows, [MEAN_SD_NOTE, *notes]

    def differences(self) -> TableContent:
        """Each experiment's differences from the baseline, with confidence intervals."""
        baseline, rows = self.results["baseline"], []
        metrics = {"mAP50-95": "mAP50_95", "mAP50": "mAP50"}
        metrics |= {"Weed AP50": "weed_AP50"} if self.weed_classes else {}
        for label, key in metrics.items():
            for result in self.experiments:
                if result["name"] != baseline and baseline == self.results["reference"]:
                    differences: Mapping[str, Any] = result["differences"] or {}
                    rows.append(
                        dict(Score=format_text(label))
                        | self._format_model(result)
                        | self._format_change(
                            result, differences.get(key), "not comparable: other images"
                        )
                    )
        scene_count, block_count = self.dataset["scenes"], self.dataset["blocks"]
        reason = ", since videos are cut into blocks of frames" if block_count > scene_count else ""
        note = (
            f"{CONFIDENCE_LEVEL:.0%} confidence intervals cover both the seeds and the choice of "
            f"{self.split} images. Those {self.dataset['photos'][self.split]} images form "
            f"{scene_count} scenes and {block_count} blocks{reason}. The blocks are resampled "
            f"{RESAMPLE_COUNT} times, identically for both models. An interval requires two seeds "
            "of each model and two blocks. Intervals are not corrected for multiple comparisons, "
            "and do not cover other fields or seasons."
        )
        return f"Difference from {baseline}, in points", rows, [note]

    def cost(self) -> TableContent:
        """Each model's parameters, FLOPs, file size and latency."""
        rows = [
            self._format_model(result)
            | {
                "Parameters": format_number(result["runs"][0]["params"]),
                "GFLOPs": format_number(mean(run["gflops"] for run in result["runs"]), 2),
                "MB": format_number(result["runs"][0]["size_mb"], 1),
                "Latency, ms": format_mean_sd(result["runs"], "latency_ms", 1),
                "FPS": format_mean_sd(result["runs"], "fps", 1),
            }
            for result in self.experiments
        ]
        note = (
            "GFLOPs are 2 x multiply-adds at the training size. MB is the float32 checkpoint. "
            "Latency is from a letterboxed image to boxes, in PyTorch at batch 1 and float32, "
            f"one model at a time, on: {self.results['timed_on']}."
        )
        return "Complexity and latency", rows, [note]

    def per_class(self) -> TableContent:
        """Each class's AP, and its difference from the baseline's."""
        rows = []
        for label, name in enumerate(self.dataset["classes"]):
            for result in self.comparable:
                metrics = [run["per_class"][name] for run in result["runs"]]
                differences = result["differences"]
                rows.append(
                    dict(Class=format_text(name), Boxes=format_number(metrics[0]["boxes"]))
                    | self._format_model(result)
                    | _format_metrics(metrics, {"AP50": "AP50", "AP50-95": "AP50_95"})
                    | self._format_change(result, differences and differences["per_class"][label])
                )
        baseline = self.results["baseline"]
        note = f"Change is in AP50-95, from {baseline}, with its {CONFIDENCE_LEVEL:.0%} interval."
        return "Each class", rows, [MEAN_SD_NOTE, note]

    def spraying(self) -> TableContent:
        """The spraying metrics, if some class is a weed."""
        experiments = [result for result in self.comparable if result["runs"][0]["spraying"]]
        records = [run["spraying"] or {} for result in experiments for run in result["runs"]]
        with_bound = any(record.get("val_crop_hit_bound") for record in records)
        rows = [
            self._format_model(result) | format_spraying_cells(result["runs"], with_bound)
            for result in experiments
        ]
        return "Spraying", rows, [MEAN_SD_NOTE, *format_spraying_notes(experiments)]

    def by_size(self) -> TableContent:
        """mAP50-95 for small, medium and large boxes."""
        rows = [
            self._format_model(result)
            | {
                name: format_mean_sd((run["by_size"][index] for run in result["runs"]), "mAP50_95")
                for index, name in enumerate(SIZE_NAMES)
            }
            for result in self.comparable
        ]
        (low, high), counts = self.dataset["size_limits"], self.dataset["boxes_by_size"]
        note = (
            f"Thirds of the ground-truth boxes, by the square root of their area: under {low:.0f} "
            f"px ({counts[0]} boxes), to {high:.0f} px ({counts[1]}), and above ({counts[2]})."
        )
        return "mAP50-95 by plant size", rows, [MEAN_SD_NOTE, note]

    def by_tag(self) -> TableContent:
        """The main metrics on each tag's images."""
        rows = [
            dict(Tag=format_text(tag), Photos=format_number(image_count))
            | self._format_model(result)
            | _format_metrics([run["by_tag"][tag] or {} for run in result["runs"]], METRICS)
            for tag, image_count in self.dataset["photos_by_tag"].items()
            for result in self.comparable
        ]
        note = f"{MISSING_TEXT} marks a tag with no {self.split} box."
        return "Metrics by tag", rows, [MEAN_SD_NOTE, note]

    def protocol(self) -> TableContent:
        """Each experiment's config and training budget."""
        rows, note = [], ""
        for result in self.experiments:
            conditions: Mapping[str, Any] = result["terms"]
            images_seen = mean(run["history"]["photos_seen"][-1] or 0 for run in result["runs"])
            rows.append(
                self._format_model(result)
                | dict(Config=format_text(result["config"]))
                | dict(Optimizer=format_text(result["optimizer"]))
                | {
                    key.title(): format_number(conditions[key])
                    for key in ("size", "epochs", "batch")
                }
                | {"Photos seen": format_number(images_seen)}
            )
            if result["name"] == self.results["reference"]:
                note = "; ".join(format_condition(key, conditions[key]) for key in NOTED_CONDITIONS)
        return "Protocol", rows, [f"For every unmarked row: {note}."]

    def runs(self) -> TableContent:
        """One row per seed."""
        rows = [
            self._format_model(result)
            | {
                "Seed": Cell(str(run["seed"]), {"": run["seed"]}),
                "Best epoch": format_number(run["best_epoch"]),
                "Confidence": format_number(run["confidence"], 3),
                "mAP50": format_number(100 * run["mAP50"], 1),
                "mAP50-95": format_number(100 * run["mAP50_95"], 1),
            }
            for result in self.experiments
            for run in result["runs"]
        ]
        return "Each run", rows, []

    def _format_change(
        self, result: ExperimentResult, difference: Difference | None, default_verdict: str = ""
    ) -> dict[str, Cell]:
        verdict = get_verdict(difference) if difference else default_verdict
        worse_name = dict(better=self.results["baseline"], worse=result["name"]).get(verdict)
        if worse_name in self.footnotes.undertrained:
            verdict = "cannot tell: undertrained"
        return dict(Change=format_difference(difference), Verdict=format_text(verdict))

    def _format_model(self, result: ExperimentResult) -> dict[str, Cell]:
        name = result["name"]
        values = {"": name, " terms": self.footnotes.descriptions[name]}
        return dict(Model=Cell(self.footnotes.labels[name], values, is_number=False))

    def _average_weeds(self, run: RunResult) -> dict[str, float]:
        weeds = [run["per_class"][name] for name in self.weed_classes if name in run["per_class"]]
        values = [metrics["AP50"] for metrics in weeds if metrics["AP50"] is not None]
        return dict(AP50=mean(values)) if values else {}


def _format_metrics(records: Sequence[Mapping[str, Any]], keys: dict[str, str]) -> dict[str, Cell]:
    return {heading: format_mean_sd(records, key) for heading, key in keys.items()}
