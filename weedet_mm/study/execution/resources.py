"""The CPU cores, GPUs and memory that a study's runs are scheduled on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import psutil
import torch

from weedet_mm.device import select_device

USABLE_MEMORY_FRACTION = 0.85  # of the memory that is free now
PROCESS_BYTES = 1.2e9  # a worker's libraries in CPU memory, and about as much for CUDA on a GPU
MAX_RUNS_PER_GPU = 8


@dataclass(frozen=True)
class ComputeResources:
    """The capacity that concurrent runs are packed into."""

    free_bytes: dict[str, float]  # by device
    core_count: int
    max_workers: int

    def find_device(self, run_bytes: float, running: list[tuple[str, float]]) -> str | None:
        """Return the least busy device with `run_bytes` free. An idle device accepts any run.

        `running` has the device and the required bytes of each active run.
        """
        if len(running) >= self.max_workers:
            return None
        run_counts = {}
        for device, free_bytes in self.free_bytes.items():
            allocations = [size for name, size in running if name == device]
            if not allocations or sum(allocations) + run_bytes <= free_bytes:
                run_counts[device] = len(allocations)
        return min(run_counts, key=run_counts.__getitem__, default=None)

    def count_concurrent_runs(self, required_bytes: Iterable[float]) -> int:
        """Return how many runs can start together, given the memory that each requires."""
        running: list[tuple[str, float]] = []
        for run_bytes in required_bytes:
            if device := self.find_device(run_bytes, running):
                running.append((device, run_bytes))
        return len(running)

    def count_threads_per_run(self, required_bytes: Iterable[float]) -> int:
        """Divide the cores among the runs that can start together."""
        return max(1, self.core_count // self.count_concurrent_runs(required_bytes))


def detect_resources(device_name: str | None, workers: int | None) -> ComputeResources:
    """Measure this machine. `workers` replaces the automatic limit on concurrent runs."""
    # Unlike `os.process_cpu_count`, torch counts physical cores and obeys OMP_NUM_THREADS.
    device, core_count = select_device(device_name), torch.get_num_threads()
    cpu_bytes = USABLE_MEMORY_FRACTION * psutil.virtual_memory().available
    if device.type == "cpu":
        return ComputeResources(dict(cpu=cpu_bytes), core_count, workers or core_count)
    gpus = range(torch.cuda.device_count()) if device.index is None else [device.index]
    free_bytes = {f"cuda:{i}": USABLE_MEMORY_FRACTION * torch.cuda.mem_get_info(i)[0] for i in gpus}
    max_by_cpu_memory = max(1, math.floor(cpu_bytes / (2 * PROCESS_BYTES)))
    max_workers = workers or min(core_count, MAX_RUNS_PER_GPU * len(gpus), max_by_cpu_memory)
    return ComputeResources(free_bytes, core_count, max_workers)
