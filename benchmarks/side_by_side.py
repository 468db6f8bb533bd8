"""Exports of weedet_mm and of the baseline, each in a separate process, timed in rounds."""

import hashlib
import json
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from measure import ROOT

from weedet_mm.deploy.export.exporter import export

WORKER_SCRIPT = ROOT / "benchmarks/inference_side.py"
BACKENDS = {
    "OpenVINO, float32": ("openvino", "float32"),
    "OpenVINO, default precision": ("openvino", "auto"),
    "ONNX Runtime": ("onnx", "float32"),
    "NCNN": ("ncnn", "auto"),
}
SCORE_THRESHOLD = 0.25
WARM_UP_IMAGE_COUNT, TIMED_IMAGE_COUNT = 30, 60
IMAGES_PER_ROUND = 4  # rounds are short, since a shared machine's speed drifts
COOLDOWN_SECONDS = 0.1  # a backend's idle threads spin for a while


class InferenceWorker:
    """A process that keeps its last model loaded."""

    def __init__(self, name: str, python: str) -> None:
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.process = subprocess.Popen([python, WORKER_SCRIPT, name], **pipes)

    def __call__(self, job: dict, **fields: object) -> dict:
        time.sleep(COOLDOWN_SECONDS)
        print(json.dumps(job | fields, default=str), file=self.process.stdin)
        for line in self.process.stdout:
            if line.startswith("RESULT "):
                return json.loads(line.partition(" ")[2])
        sys.exit(f"This job failed: {job}")


class ExportCache:
    """Exports, cached in `output_directory` by a digest of the weights and options."""

    def __init__(self, output_directory: Path, worker: InferenceWorker) -> None:
        self.directory, self.worker = output_directory.resolve(), worker
        self.directory.mkdir(parents=True, exist_ok=True)

    def export_bundle(self, checkpoint: Path, format: str, **options: object) -> Path:
        stem = _compute_digest(checkpoint, {key: value for key, value in options.items() if value})
        directory = self.directory / f"{stem}_{format}_model"
        return directory if directory.exists() else export(checkpoint, format, directory, **options)

    def export_baseline(self, weights: Path, format: str, size: int) -> Path:
        copy = self.directory / f"{_compute_digest(weights, size)}.pt"
        path = copy.with_name(copy.stem + (".onnx" if format == "onnx" else f"_{format}_model"))
        if not path.exists():
            shutil.copyfile(weights, copy)
            self.worker(dict(weights=copy, format=format, size=size))
        return path


def select_warm_up_and_timed_images(coco_root: Path) -> tuple[list[Path], list[Path]]:
    """Select val images for the warm-up, and test images for timing."""

    def select_evenly(split: str, count: int) -> list[Path]:
        entries = json.loads((coco_root / f"annotations/{split}.json").read_bytes())["images"]
        indices = np.linspace(0, len(entries) - 1, count).astype(int)
        return [coco_root / "images" / entries[index]["file_name"] for index in indices]

    return select_evenly("val", WARM_UP_IMAGE_COUNT), select_evenly("test", TIMED_IMAGE_COUNT)


class LatencyComparison:
    """Times named weedet_mm and baseline weights, with one worker for each."""

    def __init__(
        self,
        checkpoints: dict[Hashable, Path],
        baselines: dict[Hashable, Path],
        output_directory: Path,
        python: str,
    ) -> None:
        self.checkpoints, self.baselines = checkpoints, baselines
        self.workers = {name: InferenceWorker("weedet_mm", sys.executable) for name in checkpoints}
        self.workers |= {name: InferenceWorker("ultralytics", python) for name in baselines}
        self.exports = ExportCache(output_directory, self.workers[next(iter(baselines))])

    def __call__(self, coco_root: Path, size: int, backend: str) -> dict[Hashable, dict]:
        format, precision = BACKENDS[backend]
        cache, checkpoints = self.exports, self.checkpoints.values()
        models = [cache.export_bundle(path, format, size=size) for path in checkpoints]
        models += [cache.export_baseline(path, format, size) for path in self.baselines.values()]
        results = time_images(bind_jobs(self.workers.values(), models, precision), coco_root)
        return dict(zip(self.workers, results, strict=True))


def bind_jobs(
    workers: Iterable[InferenceWorker], models: Iterable[Path], precision: str
) -> list[Callable]:
    """Bind each worker to its model, leaving the images as the argument."""
    return [
        partial(worker, dict(model=model, precision=precision, threshold=SCORE_THRESHOLD))
        for worker, model in zip(workers, models, strict=True)
    ]


def time_images(workers: list[Callable], coco_root: Path) -> list[dict[str, list]]:
    """Return each worker's `ms` and `boxes` per image, after a warm-up."""
    warm_up, images = select_warm_up_and_timed_images(coco_root)
    for worker in workers:
        worker(images=warm_up)
    return run_rounds(workers, split_into_rounds(images))


def split_into_rounds(images: list[Path]) -> list[dict]:
    """Return one job per `IMAGES_PER_ROUND` images."""
    starts = range(0, len(images), IMAGES_PER_ROUND)
    return [dict(images=images[start : start + IMAGES_PER_ROUND]) for start in starts]


def run_rounds(workers: list[Callable], rounds: list[dict]) -> list[dict[str, list]]:
    """Run each round's job on every worker, and concatenate each worker's results."""
    results: list[dict[str, list]] = [defaultdict(list) for _ in workers]
    for job, (worker, result) in product(rounds, zip(workers, results, strict=True)):
        for key, values in worker(**job).items():
            result[key] += values
    return results


def _compute_digest(weights: Path, options: object) -> str:
    return hashlib.sha256(weights.read_bytes() + repr(options).encode()).hexdigest()[:12]
