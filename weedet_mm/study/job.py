"""The Python interface of `weedet study`."""

import logging
import tempfile
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from weedet_mm.errors import UserError, format_error
from weedet_mm.study.analysis.evaluated_run import EvaluatedRun, Tags
from weedet_mm.study.analysis.qualitative_figures import plot_qualitative_figures
from weedet_mm.study.analysis.results import build_results, select_comparable
from weedet_mm.study.definition.experiments import resolve_experiments
from weedet_mm.study.definition.study_file import Study, load_study
from weedet_mm.study.definition.tags import load_tags
from weedet_mm.study.directory import RESULTS, open_study_directory
from weedet_mm.study.execution.latency import time_runs
from weedet_mm.study.execution.profiling import open_profiler
from weedet_mm.study.execution.resources import detect_resources
from weedet_mm.study.execution.runs import (
    Run,
    find_earlier_directories,
    load_earlier_runs,
    plan_runs,
    reconcile_directories,
)
from weedet_mm.study.execution.scheduler import execute_runs
from weedet_mm.study.execution.time_estimate import estimate_remaining_seconds
from weedet_mm.study.report.records import Failure, StudyResults
from weedet_mm.study.report.writer import write_report
from weedet_mm.utils.fileio import write_json

logger = logging.getLogger(__name__)


def run_study(
    study_path: str | Path,
    output_directory: str | Path,
    flags: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> StudyResults:
    """Execute the runs that `output_directory` lacks, write the report, and return the results.

    Runs that failed are listed under the results' "failures".

    Args:
        flags: Replace top-level values of the study file, such as `data` and `epochs`.
        workers: The maximum number of concurrent runs. By default, as many as fit the machine.
    """
    study, directory = load_study(Path(study_path), flags), Path(output_directory).resolve()
    resources = detect_resources(study.device, workers)
    with open_study_directory(directory) as cache_directory:
        runs_by_name, failures, tags = _plan_study(study, directory, cache_directory)
        runs = _order_by_seed(runs_by_name)
        reconcile_directories(runs, directory)
        execute_runs(
            _estimate_pending_bytes(runs, resources.core_count), resources, cache_directory
        )
        for name, seeds in runs_by_name.items():
            failures += [
                Failure(name=name, seed=run.seed, cause=run.failure) for run in seeds if run.failure
            ]
        if not (finished_runs := [run for run in runs if run.is_finished]):
            raise UserError(f"No run of {study_path} finished. First error: {failures[0]['cause']}")
        device = next(iter(resources.free_bytes))
        time_runs(finished_runs, device)

        logger.info("Writing the report.")
        evaluated = {run: EvaluatedRun(run, study.max_crop_hits) for run in finished_runs}
        finished = {
            name: evaluated_seeds
            for name, seeds in runs_by_name.items()
            if (evaluated_seeds := [evaluated[run] for run in seeds if run in evaluated])
        }
        results = build_results(study, finished, failures, tags)
        write_json(directory / RESULTS, results)
        comparable = select_comparable(finished, results["reference"])
        figures = plot_qualitative_figures(results, comparable, tags, device)
        write_report(results, directory, figures)
    return results


def estimate_study(
    study_path: str | Path,
    output_directory: str | Path,
    flags: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> float:
    """Return the seconds that `run_study` would take, by timing a few steps. Writes no output."""
    study, directory = load_study(Path(study_path), flags), Path(output_directory)
    resources = detect_resources(study.device, workers)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        runs = _order_by_seed(_plan_study(study, directory, Path(cache_directory))[0])
        earlier_directories = find_earlier_directories(runs, directory)
        for run in runs:
            run.directory = earlier_directories.get(run, Path(cache_directory, "new"))
        required_bytes = _estimate_pending_bytes(runs, resources.core_count)
        return estimate_remaining_seconds(required_bytes, resources)


def _plan_study(
    study: Study, directory: Path, cache_directory: Path
) -> tuple[dict[str, list[Run]], list[Failure], Tags]:
    """Return each experiment's runs, the experiments that cannot run, and the image tags."""
    experiments, errors = resolve_experiments(study, cache_directory, load_earlier_runs(directory))
    tags: Tags = {}
    if study.tags and experiments:
        reference = {item.definition.name: item for item in experiments}.get(
            study.baseline, experiments[0]
        )
        tags = load_tags(study.tags, reference.data.annotations, reference.cfg.get("encoding"))
    for name, cause in errors.items():
        logger.warning(f"{name} cannot run: {cause}")
    failures = [Failure(name=name, seed=None, cause=cause) for name, cause in errors.items()]
    return plan_runs(study, experiments, directory), failures, tags


def _order_by_seed(runs_by_name: dict[str, list[Run]]) -> list[Run]:
    """List each run once, seed by seed, so that an interrupted study has run every model."""
    runs_by_seed = zip_longest(*runs_by_name.values())
    return list(dict.fromkeys(run for runs in runs_by_seed for run in runs if run))


def _estimate_pending_bytes(runs: list[Run], thread_count: int) -> dict[Run, float]:
    """Return each unfinished run's memory, or if its trial step fails, set its `failure`."""
    pending = [run for run in runs if not run.is_finished]
    logger.info(f"{len(runs)} runs, of which {len(runs) - len(pending)} are finished.")
    required_bytes = {}
    for experiment in dict.fromkeys(run.experiment for run in pending):
        try:
            with open_profiler(experiment, "cpu", thread_count) as profiler:
                required_bytes[experiment] = profiler.estimate_memory_bytes()
        except (UserError, OSError) as error:
            logger.warning(f"{experiment.definition.name} cannot run: {format_error(error)}")
            for run in pending:
                run.failure = format_error(error) if run.experiment is experiment else run.failure
    return {
        run: required_bytes[run.experiment] for run in pending if run.experiment in required_bytes
    }
