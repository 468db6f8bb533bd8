"""Running a few steps of an experiment's model, to estimate its runs' memory and time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from weedet_mm.checkpoint.model_loader import move_model_to_device
from weedet_mm.config.loader import wrap_config_errors
from weedet_mm.datasets.samplers import MOSAIC_IMAGE_COUNT
from weedet_mm.datasets.transforms.formatting import pack_batch
from weedet_mm.engine.data_setup import LoadedData
from weedet_mm.engine.runner.runner import build_dataset
from weedet_mm.engine.testing import build_split_loader
from weedet_mm.registry import MODELS, TRANSFORMS
from weedet_mm.study.definition.experiments import ResolvedExperiment
from weedet_mm.study.execution.resources import PROCESS_BYTES

WEIGHT_COPIES = 10  # with gradients, two moments and the EMA, all held twice during a save
MEMORY_IMAGE_COUNT, CPU_IMAGE_COUNT = 2, 4
TIMINGS, TIMING_SECONDS = 3, 2


class ResourceProfiler:
    """Builds an experiment's model and train split on `device`."""

    def __init__(self, experiment: ResolvedExperiment, device: torch.device) -> None:
        self.cfg, self.device = experiment.cfg, device
        self.data = LoadedData(experiment.data.annotations, experiment.data.cache)
        self.model: Any = move_model_to_device(MODELS.build(self.cfg.model), device)
        self.dataset = build_dataset(self.cfg.train_dataloader.dataset, self.data)
        self.augment = TRANSFORMS.build(self.cfg.train_cfg.augment)
        self.batch_size = min(self.cfg.train_dataloader.batch_size, len(self.dataset))

    def _compute_loss(self, image_count: int) -> torch.Tensor:
        indices = range(image_count * MOSAIC_IMAGE_COUNT)
        samples = [self.dataset[index % len(self.dataset)] for index in indices]
        preprocessor = self.model.data_preprocessor
        batch = pack_batch(self.augment(samples, MOSAIC_IMAGE_COUNT, self.device), preprocessor)
        losses = self.model(**preprocessor(batch, training=True), mode="loss")
        return self.model.parse_losses(losses)[0]

    def estimate_memory_bytes(self) -> float:
        """Estimate from the tensors that a float32 forward pass saves, which errs high."""
        weights = {p.untyped_storage().data_ptr(): p.nbytes for p in self.model.parameters()}
        saved_sizes = {}

        def record_size(tensor: torch.Tensor) -> torch.Tensor:
            saved_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            self._compute_loss(MEMORY_IMAGE_COUNT)
        per_image = (
            sum(size for key, size in saved_sizes.items() if key not in weights)
            / MEMORY_IMAGE_COUNT
        )
        return PROCESS_BYTES + WEIGHT_COPIES * sum(weights.values()) + self.batch_size * per_image

    def estimate_epoch_seconds(self) -> float:
        """Estimate one epoch, with its part of validation."""
        wrapper = build_optim_wrapper(self.model, self.cfg.optim_wrapper)
        image_count = self.batch_size if self.device.type == "cuda" else CPU_IMAGE_COUNT

        def run_training_pass() -> None:
            with wrapper.optim_context(self.model):
                self._compute_loss(image_count).backward()

        per_image = self._measure_seconds(run_training_pass) / image_count
        step_seconds = self._measure_seconds(wrapper.optimizer.step)
        val: Any = build_split_loader(self.cfg, self.data, "val").dataset
        batch = pseudo_collate([val[index % len(val)] for index in range(image_count)])
        self.model.eval()
        with torch.no_grad():
            val_image_seconds = (
                self._measure_seconds(lambda: self.model.val_step(batch)) / image_count
            )
        steps = math.ceil(len(self.dataset) / self.batch_size)
        val_seconds = len(val) * val_image_seconds / self.cfg.train_cfg.get("val_interval", 1)
        return len(self.dataset) * per_image + steps * step_seconds + val_seconds

    def _measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the fastest of a few calls, since the first one initializes the kernels."""
        seconds: list[float] = []
        while len(seconds) < (TIMINGS if sum(seconds[1:]) < TIMING_SECONDS else 0):
            start = time.perf_counter()
            function()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            seconds.append(time.perf_counter() - start)
        return min(seconds)


def enter_default_scope(experiment: ResolvedExperiment) -> AbstractContextManager[None]:
    return DefaultScope.overwrite_default_scope(experiment.cfg.default_scope)


@contextmanager
def open_profiler(
    experiment: ResolvedExperiment, device: str, threads: int
) -> Iterator[ResourceProfiler]:
    """Yield a profiler that uses `threads`. Any exception is raised as the config's error."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with enter_default_scope(experiment), wrap_config_errors(experiment.definition.config):
            yield ResourceProfiler(experiment, torch.device(device))
    finally:
        torch.set_num_threads(thread_count)
