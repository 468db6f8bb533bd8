"""Executing a study's runs in parallel, each in a worker process."""

import logging
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from weedet_mm.engine.data_setup import LoadedData
from weedet_mm.engine.work_dir import count_saved_epochs
from weedet_mm.study.execution import worker
from weedet_mm.study.execution.resources import ComputeResources
from weedet_mm.study.execution.runs import Run
from weedet_mm.utils.fileio import atomic_open

LOG_NAME = "worker.log"
POLL_SECONDS = 0.2
SIGKILL_EXIT_CODE = -9  # as from the kernel's out-of-memory killer
# Several runs share a GPU, so cuDNN's benchmark would only time the other runs' kernels.
GPU_OVERRIDES = {"train_cfg.gpu_cache_share": 0.1, "env_cfg.cudnn_benchmark": False}

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """A run whose worker has started."""

    run: Run
    device: str
    required_bytes: float
    process: subprocess.Popen


def execute_runs(
    required_bytes: dict[Run, float], resources: ComputeResources, job_directory: Path
) -> None:
    """Train and evaluate each run in `required_bytes`, or set its `failure`."""
    queued, jobs, run_count = dict(required_bytes), list[Job](), len(required_bytes)
    total = sum(run.experiment.cfg.train_cfg.max_epochs for run in queued)
    bar = tqdm(total=total, initial=_count_epochs(queued), unit="epoch", leave=False, disable=None)
    try:
        while queued or jobs:
            for run, run_bytes in list(queued.items()):
                running = [(job.device, job.required_bytes) for job in jobs]
                if device := resources.find_device(run_bytes, running):
                    unfinished = [*(job.required_bytes for job in jobs), *queued.values()]
                    thread_count = resources.count_threads_per_run(unfinished)
                    process = _start_worker(run, device, thread_count, job_directory)
                    jobs.append(Job(run, device, queued.pop(run), process))
            time.sleep(POLL_SECONDS)
            for job in [job for job in jobs if job.process.poll() is not None]:
                jobs.remove(job)
                if _should_retry_alone(job) and resources.max_workers > 1:
                    _log_message(f"{job.run} ran out of memory. It will resume alone on a device.")
                    queued[job.run] = math.inf
                else:
                    _record_outcome(job, f"[{run_count - len(queued) - len(jobs)}/{run_count}]")
            if not bar.disable:
                bar.update(_count_epochs(required_bytes) - bar.n)
    finally:
        bar.close()
        for job in jobs:
            job.process.kill()
            job.process.wait()


def _start_worker(run: Run, device: str, threads: int, job_directory: Path) -> subprocess.Popen:
    experiment = run.experiment
    overrides = dict(
        experiment.overrides, seed=run.seed, device=device, work_dir=str(run.directory)
    )
    if device != "cpu":
        overrides = GPU_OVERRIDES | overrides
    shared = LoadedData(experiment.data.annotations, experiment.data.cache)
    job = (experiment.definition.config, overrides, shared, run.split, run.results_directory)
    job_path = job_directory / f"{run.directory.parent.name}_{run.directory.name}.job"
    with atomic_open(job_path, "wb") as file:
        pickle.dump(job, file)
    epoch = count_saved_epochs(run.directory)
    _log_message(f"{run}: {f'resuming after epoch {epoch}' if epoch else 'starting'} on {device}")
    # On Windows, a worker's parent is the virtual environment's launcher and not this process.
    arguments = [str(job_path), str(os.getpid())]
    with (run.directory / LOG_NAME).open("ab") as log_file:
        return subprocess.Popen(
            [sys.executable, "-u", "-X", "utf8", "-m", worker.__name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | dict(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads)),
        )


def _should_retry_alone(job: Job) -> bool:
    memory_exit_codes = (worker.OUT_OF_MEMORY_EXIT_CODE, SIGKILL_EXIT_CODE)
    return job.process.returncode in memory_exit_codes and job.required_bytes < math.inf


def _record_outcome(job: Job, progress: str) -> None:
    run, exit_code, log_path = job.run, job.process.returncode, job.run.directory / LOG_NAME
    if run.is_finished:
        _log_message(f"{progress} {run}: {run.split} mAP50-95 {run.load_metrics()['mAP50_95']:.3f}")
        return
    lines = log_path.read_text("utf-8", "replace").strip().splitlines()
    run.failure = lines[-1] if exit_code > 0 and lines else f"Terminated by signal {-exit_code}."
    _log_message(f"{progress} {run} failed: {run.failure} See {log_path}")


def _count_epochs(runs: Iterable[Run]) -> int:
    return sum(count_saved_epochs(run.directory) for run in runs)


def _log_message(message: str) -> None:
    with tqdm.external_write_mode():
        logger.info(message)
