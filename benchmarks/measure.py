"""Run a command, and record its duration, its peak memory and a timestamp per output line."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BASELINE_SCRIPT = ROOT / "benchmarks" / "ultralytics_peer.py"
MODELS = {
    "YOLOv8n": "yolov8/yolov8n.py",
    "RVDR": "rvdr/rvdr.py",
    "MBM": "mbm/mbm.py",
    "Sprig": "sprig/sprig.py",
    "Sprig-L": "sprig/sprig_l.py",
}


@dataclass
class Measurement:
    start: float
    seconds: float
    peak_gb: float
    lines: list[tuple[float, str]]  # seconds since the start, and the text


def run_python(
    *arguments: object, python: str = sys.executable, until: str | None = None
) -> Measurement:
    """Run `python` with `arguments`, and kill it at the first line that contains `until`."""
    command, start = [python, "-u", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines, stopped = [], False
    for line in process.stdout or ():
        lines.append((time.perf_counter() - start, line))
        if stopped := until is not None and until in line:
            process.kill()
            break
    seconds = time.perf_counter() - start
    _, status, usage = os.wait4(process.pid, 0)
    if not stopped and (status or until):
        sys.exit(f"{' '.join(command)} failed:\n" + "".join(line for _, line in lines[-20:]))
    return Measurement(start, seconds, usage.ru_maxrss * 1024 / 1e9, lines)


def train(model: str, data: Path, work_dir: Path, epochs: int, *options: object) -> Measurement:
    """Train by the CPU protocol: 320 px, batch 16, from scratch. `options` override those flags."""
    flags = ["--data", data, "--work-dir", work_dir, "--epochs", epochs, "--size=320", "--batch=16"]
    return run_python(ROOT / "tools/train.py", ROOT / "configs" / MODELS[model], *flags, *options)


def time_call(function: Callable, *args: object) -> tuple[float, Any]:
    """Return the duration of `function(*args)` in ms, and its result."""
    start = time.perf_counter()
    result = function(*args)
    return 1000 * (time.perf_counter() - start), result


def add_baseline_python_argument(parser: argparse.ArgumentParser) -> None:
    """Add --peer-python, the interpreter that runs the baseline."""
    options = dict(default=sys.executable, help="an interpreter that has Ultralytics")
    parser.add_argument("--peer-python", dest="baseline_python", **options)


def print_table(rows: list[dict[str, object]]) -> None:
    """Print `rows` as a Markdown table, with the first row's keys as headings."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
