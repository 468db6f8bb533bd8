"""Exports against Ultralytics' and SAHI, from image file to boxes. Nothing else may run meanwhile.

The tiling part needs SAHI in --peer-python.
Bundles are cached in --out. Delete one to export it again.
"""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np
from generated_sets import write_images
from measure import ROOT, add_baseline_python_argument, print_table, run_python
from rewrite_times import time_rewrites
from side_by_side import (
    BACKENDS,
    SCORE_THRESHOLD,
    ExportCache,
    InferenceWorker,
    bind_jobs,
    run_rounds,
    select_warm_up_and_timed_images,
    split_into_rounds,
    time_images,
)

from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.evaluation.metrics import compute_metrics
from weedet_mm.runtime import Detections
from weedet_mm.runtime.bundle import load_bundle

FOOTPRINT_SCRIPT = ROOT / "benchmarks/robot_footprint.py"
SIZE, LARGE_IMAGE_COUNT, DIRECTORY_ROUNDS, FRAME_COUNT = 640, 16, 3, 10_000


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.directory = args, args.work_dir.resolve()
        self.soy = args.datasets_root / "soy"
        self.pairs = {
            "RVDR / YOLOv8n": (args.rvdr, args.peer_n),
            "MBM / YOLOv8s": (args.mbm, args.peer_s),
        }
        self.images = select_warm_up_and_timed_images(self.soy)[1]
        self.worker = InferenceWorker("weedet_mm", sys.executable)
        self.baseline_worker = InferenceWorker("ultralytics", args.baseline_python)
        self.exports = ExportCache(self.directory, self.baseline_worker)

    def measure_speed(self) -> list[dict]:
        rows = []
        for pair, backend in product(self.pairs, BACKENDS):
            timing, baseline_timing = time_images(self._bind_workers(pair, backend), self.soy)
            boxes = f"{mean(timing['boxes']):.1f} / {mean(baseline_timing['boxes']):.1f}"
            row = {"weedet_mm / baseline": pair, "Backend": backend}
            row |= _format_latencies(timing, baseline_timing)
            rows.append(row | {"Boxes per image": boxes})
        return rows

    def measure_large(self) -> list[dict]:
        images = [self.directory / "large" / f"{index}.jpg" for index in range(LARGE_IMAGE_COUNT)]
        write_images(images, 4608, 3456)
        sources = {
            "one image": split_into_rounds(2 * images),
            "directory": [dict(images=images, stream=True)] * DIRECTORY_ROUNDS,
        }
        return [
            {"Source": source, "Backend": backend}
            | _format_latencies(*run_rounds(self._bind_workers("RVDR / YOLOv8n", backend), rounds))
            for backend, (source, rounds) in product(BACKENDS, sources.items())
        ]

    def measure_accuracy(self) -> list[dict]:
        rows = []
        cases = [
            *product(("openvino", "onnx", "ncnn"), [False]),
            ("openvino", True),
            ("onnx", True),
        ]
        for (name, checkpoint), (format, int8) in product(self._get_checkpoints().items(), cases):
            bundle = self.exports.export_bundle(checkpoint, format, data=self.soy, int8=int8)
            metrics = load_bundle(bundle)[0].scores
            row = {"Model": name, "Format": format + ", INT8" * int8}
            for key in ("mAP50", "mAP50_95"):
                difference = metrics[key] - metrics["checkpoint"][key]
                row[key.replace("_", "-")] = f"{100 * metrics[key]:.2f} ({100 * difference:+.2f})"
            job = dict(model=bundle, precision="auto", threshold=SCORE_THRESHOLD)
            rows.append(row | dict(ms=f"{median(self.worker(job, images=self.images)['ms']):.1f}"))
        return rows

    def measure_rewrites(self) -> list[dict]:
        return time_rewrites(self._get_checkpoints(), self.images[::6], SIZE, SCORE_THRESHOLD)

    def measure_robot(self) -> list[dict]:
        def measure_footprint(frames: int, format: str, **options: object) -> tuple[float, dict]:
            command = (
                FOOTPRINT_SCRIPT,
                self.exports.export_bundle(self.args.rvdr, format, **options),
                self.soy / "images",
            )
            lines = run_python(*command, frames, python=self.args.robot_python).lines
            return lines[0][0], json.loads(lines[-1][1])

        rows = []
        for format in ("openvino", "onnx", "ncnn"):
            cold_starts = [measure_footprint(0, format, size=SIZE) for _ in range(5)]
            long_run = measure_footprint(FRAME_COUNT, format, data=self.soy)[1]
            rows.append(
                {
                    "Backend": format,
                    "torch installed": long_run["has_torch"],
                    "First result, seconds": f"{median(seconds for seconds, _ in cold_starts):.2f}",
                    "Peak MB by then": f"{max(usage['peak'] for _, usage in cold_starts):.0f}",
                    "MB at frame 1, 1,000, 5,000 and 10,000": ", ".join(
                        f"{mb:.0f}" for mb in long_run["memory"]
                    ),
                }
            )
        return rows

    def measure_tiling(self) -> list[dict]:
        """SAHI runs the same NCNN bundle through Ultralytics, so weights and backend are equal."""
        dataset = load_dataset(self.args.datasets_root / "seedlings")
        images, untiled, tiled = dataset.split("test"), *self.args.seedlings
        untiled, tiled = (self.exports.export_bundle(path, "ncnn") for path in (untiled, tiled))
        tile, sahi = load_bundle(tiled)[0].tile, InferenceWorker("sahi", self.args.baseline_python)
        nms = dict(
            postprocess_type="NMS", postprocess_match_metric="IOU", perform_standard_pred=False
        )
        cases = {
            "full images": (self.worker, untiled, dict(tile=0)),
            "tiles, the same weights": (self.worker, untiled, dict(tile=tile)),
            "tiles, tuned on tiles": (self.worker, tiled, dict(tile=tile)),
            "SAHI's defaults, tuned on tiles": (sahi, tiled, dict(tile=tile, options={})),
            "SAHI with NMS and no full-image pass, tuned on tiles": (
                sahi,
                tiled,
                dict(tile=tile, options=nms),
            ),
        }
        rows, paths = [], [image.path for image in images]
        for name, (worker, bundle, options) in cases.items():
            job = dict(options, model=bundle, precision="auto")
            result = worker(job, images=paths, threshold=0.001, return_detections=True)
            timing = worker(job, images=paths[::2], threshold=SCORE_THRESHOLD)
            tables = [np.array(table).reshape(-1, 6) for table in result["detections"]]
            order = [load_bundle(bundle)[0].classes.index(name) for name in dataset.classes]
            detections = [
                Detections(table[:, :4], table[:, 4], np.argsort(order)[table[:, 5].astype(int)])
                for table in tables
            ]
            metrics = compute_metrics(images, detections, dataset.classes)
            aps = {
                "AP50": f"{100 * metrics['mAP50']:.1f}",
                "AP50-95": f"{100 * metrics['mAP50_95']:.1f}",
            }
            rows.append({"Method": name, **aps, "ms": f"{median(timing['ms']):.0f}"})
        return rows

    def _get_checkpoints(self) -> dict[str, Path]:
        return dict(RVDR=self.args.rvdr, MBM=self.args.mbm)

    def _bind_workers(self, pair: str, backend: str) -> list[Callable]:
        (checkpoint, weights), (format, precision) = self.pairs[pair], BACKENDS[backend]
        models = (
            self.exports.export_bundle(checkpoint, format, size=SIZE),
            self.exports.export_baseline(weights, format, SIZE),
        )
        return bind_jobs((self.worker, self.baseline_worker), models, precision)


def _format_latencies(timing: dict, baseline_timing: dict) -> dict[str, str]:
    ms, baseline_ms = median(timing["ms"]), median(baseline_timing["ms"])
    return {
        "weedet_mm, ms": f"{ms:.1f}",
        "Baseline, ms": f"{baseline_ms:.1f}",
        "Speedup": f"{baseline_ms / ms:.2f}x",
    }


def main() -> None:
    parts = ("speed", "large", "accuracy", "rewrites", "robot", "tiling")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets_root", type=Path, help="contains soy/ and seedlings/")
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in ("--rvdr", "--mbm", "--peer-n", "--peer-s"):
        parser.add_argument(name, type=Path, required=True, help="weights trained on soy")
    parser.add_argument(
        "--seedlings", type=Path, nargs=2, help="checkpoints: full-image, and tiled"
    )
    add_baseline_python_argument(parser)
    parser.add_argument("--robot-python", default=sys.executable, help="the robot's interpreter")
    args = parser.parse_args()
    if "tiling" in args.parts and not args.seedlings:
        parser.error("the tiling part needs --seedlings")
    benchmark = Benchmark(args)
    for part in args.parts:
        print_table(getattr(benchmark, f"measure_{part}")())
        print(flush=True)


if __name__ == "__main__":
    main()
