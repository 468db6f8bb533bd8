"""Timing the finished runs one after another, since a run's own test shared the machine."""

import logging

import torch

from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.device import disable_tf32, format_device
from weedet_mm.engine.data_setup import LoadedData
from weedet_mm.engine.saved_results import load_metrics
from weedet_mm.engine.testing import build_split_loader, iter_timed_batches
from weedet_mm.engine.work_dir import METRICS_NAME
from weedet_mm.evaluation import complexity
from weedet_mm.study.definition.experiments import compute_digest
from weedet_mm.study.execution.profiling import enter_default_scope
from weedet_mm.study.execution.runs import Run
from weedet_mm.utils.fileio import write_json

logger = logging.getLogger(__name__)


def time_runs(runs: list[Run], device: str) -> None:
    """Rewrite each run's latency, unless all were last timed together."""
    digest = compute_digest([run.identity for run in runs])
    all_metrics = [load_metrics(run.results_directory) for run in runs]
    if all(metrics["protocol"].get("timed_with") == digest for metrics in all_metrics):
        return
    logger.info("Timing each model with nothing else running.")
    for run, metrics in zip(runs, all_metrics, strict=True):
        cfg, data = (
            run.experiment.cfg,
            LoadedData(run.experiment.data.annotations, run.experiment.data.cache),
        )
        model = complexity.fuse_model(load_model(run.directory, [cfg], device).model)
        with enter_default_scope(run.experiment), disable_tf32():
            batches = iter_timed_batches(build_split_loader(cfg, data, run.split).dataset)
            latency_ms = complexity.measure_latency_ms(model, batches)
        metrics["latency_ms"], metrics["fps"] = latency_ms, 1000 / latency_ms
        metrics["protocol"]["device"] = format_device(torch.device(device))
        metrics["protocol"]["timed_with"] = digest
        write_json(run.results_directory / METRICS_NAME, metrics, indent=2)
