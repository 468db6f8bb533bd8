"""End-to-end time of every command and its Ultralytics equivalent, on generated datasets.

Both use YOLOv8n at 320 px, trained here for one epoch. Nothing else may run meanwhile.
Run it again to resume.
"""

import argparse
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from measure import BASELINE_SCRIPT, add_baseline_python_argument, print_table, run_python

from weedet_mm.data.synthetic import generate_field
from weedet_mm.utils.fileio import write_json

CONFIG, SIZE, IMAGE_SIZE = "weedet_mm::yolov8/yolov8n.py", 320, 512
IMAGE_PATH, WEIGHTS = "set/images/test_0001.jpg", "peer/run/weights/best"
CACHE_PATH = Path("seconds.json")
# Ultralytics would otherwise leave one core unused.
ALL_CORES = "import os, ultralytics.utils.torch_utils as utils; utils.NUM_THREADS = os.cpu_count()"
YOLO_CLI = f"{ALL_CORES}; from ultralytics.cfg import entrypoint; entrypoint()"
# Python APIs that have no command: the setup, the call, and the suffix of the baseline's weights.
ENTRY_POINTS = {
    "Detector": (
        "from weedet_mm.runtime import Detector; model = Detector('bundle', 0.25)",
        "model(image)",
        "onnx",
    ),
    "inference_detector": (
        "import weedet_mm.upstream; weedet_mm.upstream.speed_up_imports(); "
        "from mmdet.apis import inference_detector, init_detector; "
        "model = init_detector('run/config.py', 'run/best.pth', device='cpu')",
        "inference_detector(model, image)",
        "pt",
    ),
}

# Its name, a `weedet` command line or a list of arguments to Python, and the baseline's arguments.
Command = tuple[str, str | list, list | None]


def build_yolo_args(command_line: str) -> list[str]:
    return ["-c", YOLO_CLI, *command_line.split(), f"imgsz={SIZE}", f"project={Path.cwd()}/peer"]


def build_loop_args(setup: str, call: str) -> list[str]:
    return ["-c", f"import glob\n{setup}\nfor image in glob.glob('tenth/*'): {call}"]


def iter_commands() -> Iterator[Command]:
    """Yield the commands in dependency order."""
    yield "`--help`", "--help", ["-c", YOLO_CLI, "help"]
    yield "`data check`", "data check set", None
    yield "`data split`", "data split set --out new", None
    yield "`data convert`", "data convert set --format voc --out new", None
    yield "`data expand`", "data expand set --out new", None
    budget = f"--size {SIZE} --epochs 1"
    baseline = [BASELINE_SCRIPT, *f"set --out peer {budget} --close-mosaic 0 --time-only".split()]
    yield "`train`", f"train {CONFIG} --data set {budget} --work-dir run --overwrite", baseline
    baseline = build_yolo_args(f"val model={WEIGHTS}.pt data=peer/data/data.yaml plots=False")
    yield "`test --split val`", "test run/config.py run --split val", baseline
    for format, output_name in (("onnx", "bundle"), ("openvino", "new"), ("ncnn", "new")):
        baseline = build_yolo_args(f"export model={WEIGHTS}.pt format={format}")
        yield f"`export`, {format}", f"export run --format {format} --out {output_name}", baseline
    for kind, model, suffix in (("checkpoint", "run", "pt"), ("onnx", "bundle", "onnx")):
        for source_name, source in (("one image", IMAGE_PATH), ("a tenth of the images", "tenth")):
            command_line = f"predict {model} {source} --threshold 0.25 --out new"
            baseline = build_yolo_args(f"predict model={WEIGHTS}.{suffix} source={source}")
            yield f"`predict`, {kind}, {source_name}", command_line, baseline
    for name, (setup, call, suffix) in ENTRY_POINTS.items():
        load = f"{ALL_CORES}; from ultralytics import YOLO; model = YOLO('{WEIGHTS}.{suffix}')"
        baseline = build_loop_args(load, f"model(image, imgsz={SIZE}, verbose=False)")
        yield f"`{name}`, a tenth of the images", build_loop_args(setup, call), baseline
    yield "`bench`", "bench bundle tenth", None
    yield "`explain`", f"explain run {IMAGE_PATH} --class crop --out heat.png", None
    Path("study.yaml").write_text("models: [weedet_mm::sprig/sprig.py]\nseeds: 1\n")
    yield "`study`, one run of Sprig", f"study study.yaml --data set {budget} --out study", None
    yield "`report`", "report study/results.json --out new", None


def prepare_dataset(image_count: int, baseline_python: str) -> None:
    held_out_count = image_count // 10
    splits = dict(train=image_count - 2 * held_out_count, val=held_out_count, test=held_out_count)
    generate_field(Path("set"), splits, IMAGE_SIZE)
    Path("tenth").mkdir(exist_ok=True)
    for image_path in Path("set/images").glob("test_*"):
        shutil.copy(image_path, "tenth")
    run_python(BASELINE_SCRIPT, "set", "--out", "peer", "--copy-only", python=baseline_python)


def time_commands(image_count: int, baseline_python: str) -> dict[str, list[float]]:
    """Return weedet_mm's and the baseline's seconds by command, cached in the working directory."""
    if not CACHE_PATH.exists():
        prepare_dataset(image_count, baseline_python)
        write_json(CACHE_PATH, {})
    seconds = json.loads(CACHE_PATH.read_bytes())
    for name, command, baseline_args in iter_commands():
        args = ["-m", "weedet_mm", *command.split()] if isinstance(command, str) else command
        if name not in seconds:
            if "--out" in args:  # an earlier command's, or one that was interrupted
                shutil.rmtree(args[args.index("--out") + 1], ignore_errors=True)
            seconds[name] = [run_python(*args).seconds]
            if baseline_args:
                seconds[name].append(run_python(*baseline_args, python=baseline_python).seconds)
            write_json(CACHE_PATH, seconds, indent=1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", dest="work_dir", type=Path, required=True)
    parser.add_argument(
        "--photos", dest="image_counts", type=int, nargs="+", default=[20, 300, 3000]
    )
    add_baseline_python_argument(parser)
    args = parser.parse_args()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", ORT_DISABLE_TELEMETRY="1")
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for image_count in args.image_counts:
        (directory := args.work_dir / str(image_count)).mkdir(parents=True, exist_ok=True)
        with chdir(directory):
            for name, seconds in time_commands(image_count, args.baseline_python).items():
                table[name][f"{image_count:,} images"] = " / ".join(map("{:.1f}".format, seconds))
    print_table([{"Command": name, **cells} for name, cells in table.items()])


if __name__ == "__main__":
    main()
