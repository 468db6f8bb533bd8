"""End-to-end tests of the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch

from tests.support import (
    ROOT,
    YOLOV8N,
    make_training_overrides,
    run_pycocotools,
    run_python,
    write_text_file,
)
from weedet_mm.cli import main
from weedet_mm.engine import demo, train

INFERENCE_SCRIPT = """
import json, sys
import weedet_mm
import cv2
from mmdet.apis import inference_detector, init_detector

run, path = sys.argv[1:]
model = init_detector(f"{run}/config.py", f"{run}/best.pth", device="cpu")
sources = (path, cv2.imread(path), path)
results = [inference_detector(model, source).pred_instances for source in sources]
top_boxes = [instances.bboxes[0].tolist() for instances in results]
print(json.dumps([model.dataset_meta["classes"], top_boxes]))
"""


@pytest.mark.parametrize(
    ("epochs", "min_map50"), [(4, 0.25), pytest.param(demo.EPOCHS, 0.5, marks=pytest.mark.slow)]
)
def test_demo_learns_and_mmdet_api_predicts_the_same_boxes(capsys, monkeypatch, epochs, min_map50):
    monkeypatch.setattr(demo, "EPOCHS", epochs)
    assert main(["demo"]) == 0
    assert " are generated" in capsys.readouterr().out
    run = Path("work_dirs/demo")
    assert cv2.imread(str(run / "detections.jpg")) is not None
    metrics = json.loads((run / "metrics.json").read_text())
    results = json.loads((run / "predictions.json").read_text())
    ground_truth = json.loads((run / "field/annotations/test.json").read_text())
    assert metrics["mAP50"] > min_map50
    expected_maps = run_pycocotools(ground_truth, results).stats[:2]
    assert (metrics["mAP50_95"], metrics["mAP50"]) == pytest.approx(expected_maps)

    image_path = shutil.copy(run / "field/images" / results[0]["file_name"], "image.jpg")
    shutil.rmtree(run / "field")
    classes, boxes = json.loads(
        run_python("-c", INFERENCE_SCRIPT, run, image_path).stdout.splitlines()[-1]
    )
    x, y, width, height = results[0]["bbox"]
    assert classes == list(metrics["per_class"])
    assert boxes == [pytest.approx([x, y, x + width, y + height], abs=0.01)] * 3


def test_tools_train_and_test_a_plugin_from_outside_the_package():
    config = ROOT / "projects/example_variant/rvdr_se.py"
    process = run_python(ROOT / "tools/train.py", config, "--epochs", 2, "--size", 64)
    assert [line[:9] for line in process.stdout.splitlines() if line.startswith("epoch")] == [
        "epoch 1/2",
        "epoch 2/2",
    ]
    assert len(process.stdout.splitlines()) < 8
    assert process.stderr == ""
    run = Path("work_dirs/rvdr_se")
    assert "Epoch(train)" in (run / "train.log").read_text()
    run_python(ROOT / "tools/test.py", run / "config.py", run / "best.pth")
    assert json.loads((run / "metrics.json").read_text())["params"] > 1_717_793


def test_train_with_spawned_dataloader_workers(field):
    spawn_options = ["train_dataloader.num_workers=1", "env_cfg.mp_cfg.mp_start_method=spawn"]
    flags = ["--data", shutil.copytree(field, "поле 1"), "--size", 64, "--epochs", 1]
    process = run_python(
        "-m", "weedet_mm", "train", YOLOV8N, *flags, "--cfg-options", *spawn_options
    )
    assert "'mp_start_method': 'spawn'" in Path("work_dirs/yolov8n/train.log").read_text("utf-8")
    assert "Best: epoch 1" in process.stdout


def test_installed_albumentations_does_not_change_weights(field):
    baseline_run = train(YOLOV8N, make_training_overrides(field, work_dir="without"))
    write_text_file("albumentations.py", "Compose = None")  # importable, but unusable
    flags = ["--data", field, "--size", 64, "--epochs", 1, "--batch", 8, "--device", "cpu"]
    run_python("-m", "weedet_mm", "train", YOLOV8N, *flags, "--work-dir", "with")
    states = (torch.load(Path(run) / "last.pth")["state_dict"] for run in (baseline_run, "with"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "absent.py"], "absent.py: no such config"),
        (["train", "broken.py"], "broken.py: SyntaxError"),
        (["train", YOLOV8N, "--data", "nowhere"], "nowhere"),
        (["train", YOLOV8N, "--device", "tpu"], "no device 'tpu'"),
        (["train", YOLOV8N, "--cfg-options", "epochs"], "KEY=VALUE"),
        (["train", YOLOV8N, "--cfg-options", "train_cfg.augment.zom=1"], "zom"),
        (["train", YOLOV8N, "--work-dir", "broken.py/run"], "broken.py"),
        (["train", YOLOV8N, "--cfg-options", "model.backbone.type=RevCol"], "channels"),
        (["train", YOLOV8N, "--cfg-options", "train_cfg.val_interval=0"], "val_interval must"),
        (["test", YOLOV8N, "absent.pth"], "absent.pth: no such checkpoint"),
    ],
)
def test_user_error_prints_one_line(capsys, arguments, cause):
    write_text_file("broken.py", "model = dict(")
    assert main(list(map(str, arguments))) == 1
    message = capsys.readouterr().err
    assert message.startswith("error: ")
    assert cause in message
    assert message.count("\n") == 1


@pytest.mark.parametrize("index", [0, 1, 2, 3])
def test_debug_flag_shows_the_traceback_before_or_after_the_command(capsys, index):
    arguments = ["data", "check", "nowhere"]
    arguments.insert(index, "--debug")
    assert main(arguments) == 1
    lines = capsys.readouterr().err.splitlines()
    assert "Traceback (most recent call last):" in lines
    assert lines[-1].startswith("error: ")


@pytest.mark.parametrize(
    ("command", "last_file"),
    [
        ("export sprig --format onnx", "model.onnx"),  # it logs
        ("data convert field --format coco", "annotations/test.json"),  # it prints
    ],
)
def test_command_finishes_when_stdout_pipe_is_closed(field, command, last_file):
    shutil.copytree(field, "field")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = subprocess.run(
        [sys.executable, "-m", "weedet_mm", *command.split(), "--out", "out"],
        stdout=write_fd,
        stderr=subprocess.PIPE,
    )
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (0, b"")
    assert Path("out", last_file).exists()


def test_sigkill_prints_no_resource_leak_warning(field):
    script = f"""
import os
from weedet_mm.cli import main
main(["data", "check", {str(field)!r}])
os.kill(os.getpid(), 9)
"""
    process = run_python("-c", script, check=False)
    assert (process.returncode, process.stderr) == (-9, "")
