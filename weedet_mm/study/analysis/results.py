"""Building a study's `results.json`, from which its tables and charts can be plotted again."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weedet_mm.study.analysis.averages import compute_class_mean
from weedet_mm.study.analysis.evaluated_run import EvaluatedRun, Tags, compute_box_sizes
from weedet_mm.study.analysis.protocol import build_conditions, format_starting_weights
from weedet_mm.study.analysis.statistics import assign_blocks, compute_difference, resample_blocks
from weedet_mm.study.definition.study_file import Study
from weedet_mm.study.directory import RESULTS_FORMAT
from weedet_mm.study.report import records

DECIMALS = 5

FinishedRuns = Mapping[str, list[EvaluatedRun]]  # by experiment name; no list is empty


def select_comparable(finished: FinishedRuns, reference: str) -> FinishedRuns:
    """Return the experiments that were evaluated on the same data as `reference`."""
    first_runs = {name: runs[0].run for name, runs in finished.items()}
    digests = {name: run.experiment.data.digests[run.split] for name, run in first_runs.items()}
    return {name: runs for name, runs in finished.items() if digests[name] == digests[reference]}


def build_results(
    study: Study, finished: FinishedRuns, failures: list[records.Failure], tags: Tags
) -> records.StudyResults:
    """Compare every experiment with the baseline, and return the content of `results.json`."""
    reference = study.baseline if study.baseline in finished else next(iter(finished))
    reference_run = finished[reference][0]
    dataset, images = reference_run.run.experiment.data.annotations, reference_run.images
    blocks, scene_count = assign_blocks(images, dataset.root)
    block_counts = resample_blocks(blocks.max() + 1)
    box_sizes = np.concatenate([compute_box_sizes(image)[~image.crowd] for image in images])
    size_limits = np.quantile(box_sizes, (1 / 3, 2 / 3)).round().tolist()
    is_weed = [dataset.roles.get(name) == "weed" for name in dataset.classes]
    comparable = select_comparable(finished, reference)

    def resample_ap(name: str) -> np.ndarray:
        return np.stack([run.compute_bootstrap_ap(blocks, block_counts) for run in finished[name]])

    baseline_ap = resample_ap(reference) if reference == study.baseline else None
    experiments = []
    for name, runs in finished.items():
        result = _build_experiment(name, runs, size_limits, tags if name in comparable else {})
        if name in comparable:
            curves = [run.compute_curves() for run in runs]
            result["curves"] = {
                key: np.mean([curve[key] for curve in curves], axis=0).tolist() for key in curves[0]
            }
            if baseline_ap is not None and name != reference:
                result["differences"] = _compute_differences(
                    resample_ap(name), baseline_ap, is_weed, len(block_counts)
                )
        experiments.append(result)

    image_paths = [image.path for image in images]
    summary = records.DatasetSummary(
        name=dataset.root.name,
        classes=list(dataset.classes),
        roles=dataset.roles,
        photos={split: len(split_images) for split, split_images in dataset.splits.items()},
        photos_by_class=dataset.count_images_by_class(),
        leaked_photos=len(reference_run.metrics["protocol"]["leaked_photos"]),
        scenes=scene_count,
        blocks=len(block_counts),
        size_limits=size_limits,
        boxes_by_size=np.bincount(np.digitize(box_sizes, size_limits), minlength=3).tolist(),
        photos_by_tag={tag: sum(path in tags[tag] for path in image_paths) for tag in tags},
    )
    results = records.StudyResults(
        format_version=RESULTS_FORMAT.version,
        title=study.title,
        split=study.split,
        baseline=study.baseline,
        reference=reference,
        timed_on=reference_run.metrics["protocol"]["device"],
        data=summary,
        rows=experiments,
        failures=failures,
    )
    return _convert_to_json(results)


def _build_experiment(
    name: str, runs: list[EvaluatedRun], size_limits: list[float], tags: Tags
) -> records.ExperimentResult:
    experiment = runs[0].run.experiment
    optimizer, config_path = experiment.cfg.optim_wrapper.optimizer, experiment.definition.config
    return records.ExperimentResult(
        name=name,
        config=f"{config_path.parent.name}/{config_path.name}",
        started_from=format_starting_weights(experiment),
        leaked_photos=max(len(run.metrics["protocol"]["leaked_photos"]) for run in runs),
        optimizer=f"{optimizer.type} {optimizer.get('lr', '')}".strip(),
        terms=build_conditions(experiment, runs),
        runs=[run.build_result(size_limits, tags) for run in runs],
        differences=None,
    )


def _compute_differences(
    candidate_ap: np.ndarray, baseline_ap: np.ndarray, is_weed: list[bool], block_count: int
) -> records.Differences:
    """Compare two arrays of shape (seeds, resamples, classes, IoUs)."""

    def compare_ap(classes: Any, ious: slice) -> records.Difference:
        candidate, baseline = (
            compute_class_mean(ap[:, :, classes, ious].mean(axis=-1))
            for ap in (candidate_ap, baseline_ap)
        )
        return compute_difference(candidate, baseline, block_count)

    select_all, iou_50 = slice(None), slice(1)
    return records.Differences(
        mAP50_95=compare_ap(select_all, select_all),
        mAP50=compare_ap(select_all, iou_50),
        weed_AP50=compare_ap(is_weed, iou_50) if any(is_weed) else None,
        per_class=[compare_ap([label], select_all) for label in range(len(is_weed))],
    )


def _convert_to_json(value: Any) -> Any:
    """Convert arrays to lists and NaN to None, and round floats, since users commit this file."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, float):
        return round(value, DECIMALS) if math.isfinite(value) else None
    return value
