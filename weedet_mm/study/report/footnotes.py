"""Footnotes for experiments that are pretrained, undertrained, or run under other conditions."""

from dataclasses import dataclass
from statistics import mean

from weedet_mm.study.report.records import RunResult, StudyResults

PRETRAINED_MARKER, UNDERTRAINED_MARKER = "†", "‡"
UNDERTRAINED_GROWTH = 1.5  # 40 epochs of the default recipe grow by up to 1.25 on public datasets

# The display text of the stored `Conditions`, where it differs from the key or the value.
CONDITION_NAMES = {
    "scored data": "evaluation data",
    "score floor": "score threshold",
    "NMS": "NMS IoU threshold",
    "classes a box": "post-processing",
    "detection cap": "max detections",
    "weedet_mm": "weedet_mm version",
}
CONDITION_VALUES = {"classes a box": {"one": "single-label", "several": "multi-label"}}


@dataclass(frozen=True)
class Footnotes:
    """Every table and figure takes its labels from here, so that none omits a marker."""

    labels: dict[str, str]  # by experiment name: the name and its markers
    descriptions: dict[str, str]  # by experiment name: what its markers mean, for CSV
    notes: list[str]
    undertrained: list[str]


def build_footnotes(results: StudyResults) -> Footnotes:
    """Compare each experiment's conditions with the reference's, and build the footnotes."""
    experiments = {result["name"]: result for result in results["rows"]}
    expected = experiments[results["reference"]]["terms"]
    numbers: dict[str, int] = {}
    labels, descriptions, pretrained = {}, {}, []
    undertrained = [name for name in experiments if _is_undertrained(experiments[name]["runs"])]
    for name, result in experiments.items():
        mismatches = [
            f"{format_condition(key, value)}, not {_format_value(key, expected.get(key))}"
            for key, value in result["terms"].items()
            if value != expected.get(key)
        ]
        markers = ",".join(str(numbers.setdefault(text, len(numbers) + 1)) for text in mismatches)
        weights = result["started_from"]
        label, phrases = [name], [f"started from {weights}" if weights else "from scratch"]
        if weights:
            label.append(PRETRAINED_MARKER)
            pretrained.append(f"{name} from {weights}")
        if name in undertrained:
            label.append(UNDERTRAINED_MARKER)
            phrases.append("undertrained")
        labels[name] = " ".join(label) + (f" [{markers}]" if markers else "")
        descriptions[name] = "; ".join([*phrases, *mismatches])
    notes = ["All models were trained from scratch."]
    if pretrained:
        others = " The others were trained from scratch." if len(pretrained) < len(labels) else ""
        notes = [f"{PRETRAINED_MARKER} Pretrained: {'; '.join(pretrained)}.{others}"]
    if undertrained:
        notes.append(
            f"{UNDERTRAINED_MARKER} Undertrained, so not shown to be worse: "
            f"{', '.join(undertrained)}. Val mAP50-95 stayed at 0, or grew "
            f"{UNDERTRAINED_GROWTH}-fold or more in the second half of training."
        )
    if numbers:
        numbered = "; ".join(f"[{number}] {text}" for text, number in numbers.items())
        notes.append(f"Conditions that differ from {results['reference']}: {numbered}.")
    return Footnotes(labels, descriptions, notes, undertrained)


def format_condition(key: str, value: object) -> str:
    """Return one stored condition as display text, such as "score threshold is 0.001"."""
    return f"{CONDITION_NAMES.get(key, key)} is {_format_value(key, value)}"


def _format_value(key: str, value: object) -> str:
    return "off" if value is None else CONDITION_VALUES.get(key, {}).get(str(value), str(value))


def _is_undertrained(runs: list[RunResult]) -> bool:
    """Compare the best val mAP50-95 with the best of the first half, each averaged over seeds."""
    curves = [[ap for ap in run["history"]["mAP50_95"] if ap is not None] for run in runs]
    first_half_best = mean(max(curve[: (len(curve) + 1) // 2]) for curve in curves)
    return mean(map(max, curves)) >= UNDERTRAINED_GROWTH * first_half_best
