"""Commands that write a directory, on a full disk or killed midway."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import run_python, write_text_file
from weedet_mm.cli import main
from weedet_mm.utils.atomic_directory import create_directory_atomically

resource = pytest.importorskip("resource")

KILL_ON_COPY_SCRIPT = """
import os, shutil, signal, sys
from weedet_mm.cli import main
shutil.copyfile = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@contextmanager
def limit_file_size(max_bytes):
    """Limit file size. Python ignores SIGXFSZ, so a larger write fails as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("format", ["onnx", "openvino", "ncnn"])
def test_export_on_full_disk_prints_one_line_and_leaves_no_files(capsys, format):
    with limit_file_size(10**6):
        status = main(["export", "sprig", "--format", format, "--size", "64", "--out", "bundle"])
    (message,) = capsys.readouterr().err.splitlines()
    assert status == 1
    assert message.endswith(("File too large.", "The disk may be full."))
    assert "Errno" not in message
    assert set(os.listdir()) <= {"cache"}  # noqa: PTH208


def test_convert_on_full_disk_names_the_output_directory(field, capsys):
    with limit_file_size(1000):
        status = main(["data", "convert", str(field), "--format", "voc", "--out", "copy"])
    assert status == 1
    assert capsys.readouterr().err == f"error: {Path('copy').resolve()}: File too large.\n"


def test_split_overwrite_is_atomic(field):
    command = ["data", "split", str(shutil.copytree(field, "set")), "--out", "split"]
    assert main(command) == 0
    original_contents = {path: path.read_bytes() for path in Path("split").rglob("*.*")}
    Path("split/splits", f".test.txt.{os.getpid()}.partial").mkdir()  # so that the last list fails
    assert main([*command, "--overwrite", "--seed", "1", "--ratios", "2:1:1"]) == 1
    assert original_contents == {path: path.read_bytes() for path in original_contents}


def test_convert_ignores_stale_directory_that_cannot_be_locked(field):
    stale_directory = Path(".copy.other.weedet_partial")
    for name in ("set", "lock"):  # a directory cannot be opened as a lock, like another user's file
        (stale_directory / name).mkdir(parents=True)
    assert main(["data", "convert", str(field), "--format", "voc", "--out", "copy"]) == 0
    assert (stale_directory / "set").exists()


def test_convert_removes_staging_directory_of_killed_process(field):
    command = ["data", "convert", str(field), "--format", "voc", "--out", "copy"]
    killed = run_python(write_text_file("killed.py", KILL_ON_COPY_SCRIPT), *command, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not Path("copy").exists()
    assert len(list(Path().glob(".copy.*"))) == 1
    assert main(command) == 0
    assert not list(Path().glob(".copy.*"))


def test_atomic_directory_keeps_staging_directory_in_use():
    with create_directory_atomically(Path("copy")) as staging_directory:
        (staging_directory / "image.jpg").touch()
        with create_directory_atomically(Path("copy")):
            pass
    assert Path("copy/image.jpg").exists()
