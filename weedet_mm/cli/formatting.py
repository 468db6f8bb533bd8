"""Format results for the terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SEVERITIES = ("warning", "repaired", "error")


def _format_rows(rows: Iterable[Sequence[Any]], text_columns: Iterable[int] = (0,)) -> str:
    """Align `rows`, headings first: left in `text_columns`, and right in the others."""
    from prettytable import PrettyTable  # the robot's install lacks it

    table = PrettyTable(header=False, border=False, align="r")
    table.left_padding_width, table.right_padding_width = 0, 2
    table.add_rows([list(row) for row in rows])
    for index in text_columns:
        table.align[table.field_names[index]] = "l"
    return "\n".join(line.rstrip() for line in str(table).splitlines())


def _build_metric_row(name: str, scores: dict[str, Any]) -> list[Any]:
    """Build the row of one class, or of the mean if `scores` has `per_class`."""
    class_scores = scores["per_class"].values() if "per_class" in scores else [scores]
    box_count = sum(entry["boxes"] for entry in class_scores)
    prefix = "m" if "per_class" in scores else ""
    keys = (f"{prefix}AP50", f"{prefix}AP50_95", "precision", "recall", "f1")
    return [name, box_count, *(f"{scores[key]:.3f}" if box_count else "-" for key in keys)]


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format a `metrics.json` record: per-class metrics, spraying and model complexity."""
    protocol, leak_notes = metrics["protocol"], []
    named_scores = [*metrics["per_class"].items(), ("mean", metrics)]
    if leaked_images := protocol["leaked_photos"]:
        verdict = "None is clean."
        if clean := metrics["clean"]:
            named_scores.append(("clean", clean))
            verdict = f"'clean' is the mean on the other {clean['photos']}."
        leak_notes.append(
            f"The split leaks: {len(leaked_images)} of these images overlap with train. {verdict}"
        )
    headings = ["class", "boxes", "AP50", "AP50-95", "P", "R", "F1"]
    return "\n".join(
        [
            f"{protocol['split']} split: {protocol['photos']} images at {protocol['size']} px",
            _format_rows([headings, *(_build_metric_row(*pair) for pair in named_scores)]),
            *leak_notes,
            f"P, R and F1 are at confidence {metrics['confidence']:.3f}, "
            f"chosen on {protocol.get('confidence_from', 'val')}.",
            *([_format_false_positives(metrics)] if "false_positives" in metrics else []),
            *([format_spraying(metrics["spraying"])] if metrics["spraying"] else []),
            f"{metrics['params']:,} parameters, {metrics['gflops']:.2f} GFLOPs, "
            f"{metrics['size_mb']:.1f} MB, {metrics['latency_ms']:.1f} ms per image "
            f"({metrics['fps']:.0f} FPS; {protocol['device']})",
        ]
    )


def _format_false_positives(metrics: Mapping[str, Any]) -> str:
    counts = ", ".join(
        f"{name} {scores['false_positives']}" for name, scores in metrics["per_class"].items()
    )
    return f"False positives at that confidence: {metrics['false_positives']} ({counts})."


def format_spraying(scores: dict[str, Any]) -> str:
    """Format a `spraying` record: what its threshold hits, and the evidence for it on val."""
    limit, threshold = scores["max_crop_hits"], scores["threshold"]
    has_bound = "confidence_level" in scores  # some stored records have only the measured fraction
    criterion = "the upper bound on crop hits" if has_bound else "val's measured crop hits"
    rule = (
        "with no cap on crop hits" if limit is None else f"with {criterion} within {100 * limit:g}%"
    )
    if threshold is None:
        lines = [f"Spraying: no threshold hits a val weed {rule}."]
        if has_bound and "curves" in scores:
            val = scores["val_curves"]["at_confidence"]
            uncapped = scores | scores["curves"]["at_confidence"] | dict(max_crop_hits=None)
            uncapped |= dict(val_crop_hit=val["crop_hit"], val_crop_hit_bound=val["crop_hit_bound"])
            lines.append(format_spraying(uncapped))
        return "\n".join(lines)
    names = dict(weeds_hit="weeds", crop_hit="crop", ground_sprayed="ground")
    fractions = (
        f"{scores[key]:.1%} of the {name}" for key, name in names.items() if scores[key] is not None
    )
    lines = [f"Spraying above {threshold:g}, {rule}, hits {', '.join(fractions)}."]
    if limit is not None and (scores["crop_hit"] or 0) > limit:
        lines.append(f"The cap of {100 * limit:g}% does not hold on this split.")
    if scores.get("val_crop_hit_bound") is not None:
        lines.append(
            f"On val it hits {scores['val_crop_hit']:.1%} of {scores['val_crop_plants']} crop "
            f"plants: at most {scores['val_crop_hit_bound']:.1%}, with "
            f"{scores['confidence_level']:.0%} confidence."
        )
    if shortfall := scores.get("too_few_crop_plants"):
        required_count = shortfall["required_crop_plants"]
        lines.append(
            f"Val has too few crop plants to show a cap of {100 * shortfall['max_crop_hits']:g}%: "
            + (f"that needs at least {required_count}." if required_count else "no sample can.")
        )
    if scores.get("class_agnostic_nms") is False:
        lines.append("These are with per-class NMS, as OpenWeedLocator runs it.")
    if precision := scores.get("inference_precision"):
        lines.append(f"The network ran in {precision}.")
    return "\n".join(lines)


def format_bench(timings: dict[str, Any]) -> str:
    """Format each stage's latency, and the throughput. The robot runs this, so no PrettyTable."""
    rows = (
        f"{stage:12}{latency['median']:9.2f}{latency['p99']:9.2f}"
        for stage, latency in timings["milliseconds"].items()
    )
    throughput = (
        f"As a stream: {timings['images_per_second']:.1f} images per second, "
        f"with {timings['boxes_per_image']:.1f} boxes per image."
    )
    heading = f"{'ms':12}{'median':>9}{'p99':>9}  ({timings['runs']} runs)"
    return "\n".join([heading, *rows, throughput])


def format_check(report: dict[str, Any]) -> str:
    """Format data issues by kind, errors last so that they stay on the screen, then the totals."""
    issues_by_kind = defaultdict(list)
    for issue in report["faults"]:
        issues_by_kind[SEVERITIES.index(issue["severity"]), issue["kind"]].append(issue)
    lines = []
    for (_, kind), issues in sorted(issues_by_kind.items()):
        title = f"{issues[0]['severity']}: {kind.replace('_', ' ')} ({len(issues)})"
        lines.append(f"{title}. {issues[0]['fix']}")
        for issue in issues:
            line_suffix = f":{issue['line']}" if issue["line"] else ""
            lines.append(f"  {issue['file']}{line_suffix}: {issue['message']}")
        lines.append("")
    splits = ", ".join(f"{count} {split}" for split, count in report["splits"].items())
    lines.append(f"{report['photos']} images ({splits}), {report['boxes']} boxes")
    for name, box_count in report["classes"].items():
        role = report["roles"].get(name)
        lines.append(f"{box_count:9}  {name}{f' (role: {role})' if role else ''}")
    counts = Counter(issue["severity"] for issue in report["faults"])
    lines.append(
        f"Errors: {counts['error']}. Repaired in memory: {counts['repaired']}. "
        f"Warnings: {counts['warning']}."
    )
    return "\n".join(lines)


def format_splits(dataset: Any) -> str:
    """Format an `AnnotatedDataset`'s image count and per-class box counts, by split."""
    columns = [
        [split, len(images), *dataset.count_boxes(images)]
        for split, images in dataset.splits.items()
    ]
    return _format_rows(zip(["", "images", *dataset.classes], *columns, strict=True))


def format_table(table: Any) -> str:
    """Format one of a study's tables, with its title and footnotes."""
    rows = [table.headings, *([cell.text for cell in row.values()] for row in table.rows)]
    text_columns = [
        index for index, cell in enumerate(table.rows[0].values()) if not cell.is_number
    ]
    footnotes = textwrap.fill(" ".join(table.notes), 100)
    return "\n".join([table.title, _format_rows(rows, text_columns), footnotes])
