"""Images per second over full epochs, for weedet_mm and Ultralytics. Run nothing else meanwhile.

With --device cuda it first runs the CUDA tests, and also tries CUDA graphs.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from measure import (
    BASELINE_SCRIPT,
    MODELS,
    ROOT,
    add_baseline_python_argument,
    print_table,
    run_python,
    train,
)

from weedet_mm.data.synthetic import generate_field

# On a GPU, the first 160 steps have atypical throughput: graphs are captured after them.
PROTOCOLS = dict(cpu=dict(size=320, batch=16, epochs=3), cuda=dict(size=640, batch=32, epochs=12))
GENERATED_SPLITS = dict(train=1280, val=128, test=16)


@contextmanager
def sample_gpu_utilization(device: str) -> Iterator[list[tuple[float, int]]]:
    """Yield a list that gains a (timestamp, utilization of GPU 0 in percent) every 200 ms."""
    samples: list[tuple[float, int]] = []
    if device == "cpu":
        yield samples
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen(["nvidia-smi", *query, "-lms", "200"], stdout=subprocess.PIPE) as process:
        readings = ((time.perf_counter(), int(line)) for line in process.stdout or ())
        threading.Thread(target=lambda: [samples.append(sample) for sample in readings]).start()
        try:
            yield samples
        finally:
            process.terminate()


def summarize_epochs(
    timestamps: list[float], samples: list[tuple[float, int]], history: Path, column: str
) -> dict:
    """Summarize the last half of the epochs by their end times, so validation and saving count."""
    last_half = timestamps[(len(timestamps) - 1) // 2 :]
    percents = [percent for time_s, percent in samples if last_half[0] <= time_s <= last_half[-1]]
    with history.open() as file:
        best_ap = max(float(row[column]) for row in csv.DictReader(file))
    seconds = median(after - before for before, after in pairwise(last_half))
    return dict(seconds=seconds, busy=f"{mean(percents):.0f}%" if percents else "", best=best_ap)


def time_baseline(data: Path, work_dir: Path, args: argparse.Namespace) -> dict:
    flags = [f"--{name}={getattr(args, name)}" for name in ("size", "batch", "epochs", "device")]
    flags += ["--close-mosaic=0", "--time-only", "--out", work_dir]
    with sample_gpu_utilization(args.device) as samples:
        process = run_python(BASELINE_SCRIPT, data, *flags, python=args.baseline_python)
    timestamps = [process.start + time_s for time_s, line in process.lines if "epoch mark" in line]
    del timestamps[args.epochs + 1 :]  # the final validation is not an epoch
    history = work_dir / "run/results.csv"
    timing = summarize_epochs(timestamps, samples, history, "metrics/mAP50-95(B)")
    return timing | dict(peak_gb=process.peak_gb)


def time_weedet(
    model: str, option: str, data: Path, work_dir: Path, args: argparse.Namespace
) -> dict:
    flags = [f"--{name}={getattr(args, name)}" for name in ("size", "batch", "device")]
    flags += ["--overwrite", "--cfg-options", "train_cfg.close_mosaic_epochs=0", *option.split()]
    with sample_gpu_utilization(args.device) as samples:
        process = train(model, data, work_dir, args.epochs, *flags)
    prefixes = ("Training", "epoch")
    ends = [process.start + time_s for time_s, line in process.lines if line.startswith(prefixes)]
    timing = summarize_epochs(ends, samples, work_dir / "history.csv", "mAP50_95")
    return timing | dict(peak_gb=process.peak_gb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a COCO directory (default: generated)")
    parser.add_argument("--device", choices=PROTOCOLS, default="cpu")
    for name in PROTOCOLS["cpu"]:
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["YOLOv8n", "RVDR", "MBM"])
    add_baseline_python_argument(parser)
    parser.set_defaults(**PROTOCOLS[parser.parse_args().device])
    args = parser.parse_args()
    variants = [(model, "") for model in args.models]
    if args.device == "cuda":
        subprocess.run(
            [sys.executable, "-m", "pytest", ROOT / "tests/engine/test_cuda.py"], check=True
        )
        variants += [(model, "cuda_graphs=True") for model in args.models]
    else:
        variants.insert(1, ("YOLOv8n", "optim_wrapper.precision=float32"))
    with tempfile.TemporaryDirectory() as directory:
        work_dir = Path(directory)
        data = args.data or generate_field(work_dir / "field", GENERATED_SPLITS, args.size)
        image_count = len(json.loads((data / "annotations/train.json").read_bytes())["images"])
        baseline = time_baseline(data, work_dir, args)
        timings = {"Ultralytics YOLOv8n": baseline}
        for model, option in variants:
            timing = time_weedet(model, option, data, work_dir / "weedet_mm", args)
            timings[f"{model} {option}".strip()] = timing
            print(f"Timed {model} {option}: {timing}", file=sys.stderr)
    print_table(
        [
            {
                "Trainer": name,
                "Seconds per epoch": f"{timing['seconds']:.1f}",
                "Images per second": f"{image_count / timing['seconds']:.0f}",
                "Speedup": f"{baseline['seconds'] / timing['seconds']:.2f}x",
                "Peak GB": f"{timing['peak_gb']:.1f}",
                "GPU busy": timing["busy"],
                "Val AP50-95, by its evaluator": f"{100 * timing['best']:.1f}",
            }
            for name, timing in timings.items()
        ]
    )


if __name__ == "__main__":
    main()
