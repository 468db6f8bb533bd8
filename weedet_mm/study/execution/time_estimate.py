"""Estimating how long a study's remaining runs will take."""

import logging
from datetime import timedelta

from weedet_mm.engine.work_dir import count_saved_epochs
from weedet_mm.study.execution.profiling import open_profiler
from weedet_mm.study.execution.resources import ComputeResources
from weedet_mm.study.execution.runs import Run

OVERHEAD_SECONDS = 10  # per run: its imports and its final evaluation

logger = logging.getLogger(__name__)


def estimate_remaining_seconds(
    required_bytes: dict[Run, float], resources: ComputeResources
) -> float:
    """Return the runs' wall time: on GPUs an upper bound, since each GPU's runs count as serial."""
    if not required_bytes:
        return 0
    devices, sizes = list(resources.free_bytes), required_bytes.values()
    run_seconds: dict[Run, float] = {}
    for experiment in dict.fromkeys(run.experiment for run in required_bytes):
        with open_profiler(
            experiment, devices[0], resources.count_threads_per_run(sizes)
        ) as profiler:
            epoch_seconds = profiler.estimate_epoch_seconds()
        runs = [run for run in required_bytes if run.experiment is experiment]
        epochs = experiment.cfg.train_cfg.max_epochs
        for run in runs:
            remaining_epochs = epochs - count_saved_epochs(run.directory)
            run_seconds[run] = OVERHEAD_SECONDS + epoch_seconds * remaining_epochs
        logger.info(
            f"{experiment.definition.name}: {epoch_seconds:.1f} s per epoch, "
            f"{_format_duration(epoch_seconds * epochs)} and up to "
            f"{required_bytes[runs[0]] / 1e9:.1f} GB per run. Runs remaining: {len(runs)}."
        )
    slot_count = resources.count_concurrent_runs(sizes) if devices == ["cpu"] else len(devices)
    end_times = [0.0] * slot_count
    for run in required_bytes:
        end_times[end_times.index(min(end_times))] += run_seconds[run]
    logger.info(f"About {_format_duration(max(end_times))} in total, on {', '.join(devices)}.")
    return max(end_times)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
