"""Behaviour under Windows and on GPUs, as far as Linux and a CPU can show it."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from threading import Thread

import pytest
import torch
from mmengine.hooks import Hook

from tests.support import YOLOV8N, make_training_overrides, write_text_file
from weedet_mm.device import select_device
from weedet_mm.engine import train
from weedet_mm.errors import UserError, format_error
from weedet_mm.registry import HOOKS
from weedet_mm.study.execution.worker import exit_with_process
from weedet_mm.utils import fileio


@pytest.fixture
def sharing_violations(monkeypatch):
    """A list with one entry for each of the next `Path.replace` calls that is to fail."""
    violations, replace = [], Path.replace

    def replace_as_on_windows(source, target):
        if violations and violations.pop():
            raise PermissionError(errno.EACCES, "Access is denied", str(source), 5, str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    monkeypatch.setattr(fileio, "REPLACE_TIMEOUT", 0.1)
    return violations


def test_atomic_open_retries_while_the_target_is_briefly_open(sharing_violations):
    sharing_violations += [True] * 4
    with fileio.atomic_open(write_text_file("last.pth", "old"), durable=True) as file:
        file.write("new")
    assert (Path("last.pth").read_text(), sharing_violations) == ("new", [])


def test_write_json_raises_or_warns_if_target_stays_open(sharing_violations, caplog):
    sharing_violations += [True] * 1000
    path = write_text_file("history.csv", "old")
    with pytest.raises(OSError) as raised:
        fileio.write_json(path, "new")
    assert format_error(raised.value).startswith("history.csv: It cannot be replaced. Close any")
    with fileio.skip_if_in_use("Close it."):
        fileio.write_json(path, "new")
    assert caplog.messages == [
        "history.csv is open in another program, so it is outdated. Close it."
    ]
    assert ([*Path().iterdir()], path.read_text()) == ([path], "old")


def test_a_worker_exits_with_the_study_without_reading_stdin(monkeypatch):
    exit_codes = []
    monkeypatch.setattr(os, "_exit", exit_codes.append)
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    with subprocess.Popen(command) as study:
        watcher = Thread(target=exit_with_process, args=[study.pid], daemon=True)
        watcher.start()
        watcher.join(0.3)  # pytest's stdin is at its end already
        exit_codes_before_kill = list(exit_codes)
        study.kill()
        watcher.join(10)  # before the study is reaped
        assert (exit_codes_before_kill, exit_codes) == ([], [1])


def test_select_device_rejects_gpu_with_outdated_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"no device 'cuda'\. Choose from: cpu\."):
        select_device("cuda")


@HOOKS.register_module()
class RecordConvPrecision(Hook):
    precisions = None

    def before_train(self, runner):
        RecordConvPrecision.precisions = set()

    def record(self, mode):
        self.precisions.add((mode, torch.backends.cudnn.conv.fp32_precision))

    def after_train_iter(self, runner, **iteration):
        self.record("train")

    def after_val_iter(self, runner, **iteration):
        self.record("val")


@pytest.mark.parametrize(("precision", "in_training"), [("auto", "tf32"), ("float32", "ieee")])
def test_tf32_is_off_in_validation_and_in_float32_training(field, precision, in_training):
    settings = make_training_overrides(
        field, custom_hooks=[dict(type="RecordConvPrecision")], batch=16
    )
    train(YOLOV8N, settings | {"optim_wrapper.precision": precision})
    assert RecordConvPrecision.precisions == {("train", in_training), ("val", "ieee")}
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
