"""The shipped model, through the commands and the Python API."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from media_builders import build_field_image, write_heic, write_video
from PIL import Image

from weedet_mm.cli import main
from weedet_mm.runtime import Detector

PREDICT_WITHOUT_SLOW_IMPORTS = """
import sys
from weedet_mm.cli import main
assert main(["predict", "sprig", "a.jpg", "--out", "out"]) == 0
assert not {"av", "pi_heif", "torch"} & set(sys.modules)
"""
PREDICT_WITH_FILE_SIZE_LIMIT = """
import resource, sys
from weedet_mm.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
sys.exit(main(["predict", "sprig", "a.mp4", "--out", "out", "--threshold", "1"]))
"""


def load_records():
    return [json.loads(line) for line in Path("out/detections.jsonl").read_text().splitlines()]


def run_script(script):
    return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)


def test_detector_boxes_the_plant_in_an_array_and_in_a_12_bit_tiff():
    image, detector = build_field_image(256, 256), Detector("sprig")
    cv2.imwrite("a.tif", image.astype(np.uint16) * 16)
    from_array, from_file = detector([image, "a.tif"])
    np.testing.assert_allclose(from_array.boxes, [[104, 104, 152, 152]], atol=8)
    np.testing.assert_array_equal(from_file.boxes, from_array.boxes)


def test_predict_on_an_image_imports_no_video_or_heic_library():
    cv2.imwrite("a.jpg", build_field_image(256, 256))
    process = run_script(PREDICT_WITHOUT_SLOW_IMPORTS)
    assert process.returncode == 0, process.stderr
    assert [len(record["detections"]) for record in load_records()] == [1]


def test_predict_processes_or_names_every_input(capsys):
    image = Image.fromarray(build_field_image())
    processed_names = ["a.jpg", "b.avif"]
    skipped_names = ["e.gif", "f.jp2", "g.ppm", ".h.jpg", "masks/i.png", "plot/.old/j.jpg"]
    for name in processed_names + skipped_names:
        Path("field", name).parent.mkdir(parents=True, exist_ok=True)
        image.save(Path("field", name))
    write_heic("field/c.HEIC", build_field_image(), Image.Exif())
    for name, codec in {"d.3gp": "mpeg4", "d.ts": "libx264", "d.wmv": "wmv2"}.items():
        write_video(f"field/{name}", codec, frame_count=2)
    for name in ("k.dng", "l.unknown", "a.txt"):
        Path("field", name).touch()
    assert main(["predict", "sprig", "field", "--out", "out"]) == 1
    expected = [*processed_names, "c.HEIC", *sorted(["d.3gp", "d.ts", "d.wmv"] * 2)]
    assert [record["file"] for record in load_records()] == expected
    output = capsys.readouterr().out
    for name in ("e.gif", "f.jp2", "g.ppm", ".h.jpg", "masks", ".old", "k.dng", "l.unknown"):
        assert f"{name}: " in output
    assert "a.txt" not in output


def test_predict_writes_a_preview_that_browsers_play_at_the_source_timing():
    write_video("a.mkv", milliseconds=[0, 100, 700, 800])
    assert main(["predict", "sprig", "a.mkv", "--out", "out"]) == 0
    assert [record["time"] for record in load_records()] == [0, 0.1, 0.7, 0.8]
    with av.open("out/preview/a.mkv.mp4") as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        assert [frame.time for frame in container.decode()] == pytest.approx([0, 0.1, 0.7, 0.8])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit")
def test_predict_exits_1_when_the_preview_cannot_be_written():
    write_video("a.mp4", frame_count=10)
    process = run_script(PREDICT_WITH_FILE_SIZE_LIMIT)
    assert process.returncode == 1
    assert "a.mp4 cannot be written: File too large" in process.stderr
    assert not Path("out/preview/a.mp4").exists()


def test_bench_names_the_precision(capsys):
    assert main(["bench", "sprig", "--runs", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inference_precision"] == "float32"
    assert main(["bench", "sprig", "--runs", "1"]) == 0
    assert "computes in float32" in capsys.readouterr().out


@pytest.mark.skipif(find_spec("mmcv") is not None, reason="this is the full install")
@pytest.mark.parametrize(
    "command",
    ["train a.py", "export sprig --format onnx", "data check .", "report . --out a"],
)
def test_other_commands_ask_for_the_full_install(command, capsys):
    assert main(command.split()) == 1
    assert "needs the full install" in capsys.readouterr().err


@pytest.mark.skipif(find_spec("mmcv") is not None, reason="this is the full install")
def test_every_packaged_module_imports():
    script = """
import importlib, pkgutil, weedet_mm
for module in pkgutil.walk_packages(weedet_mm.__path__, "weedet_mm."):
    importlib.import_module(module.name)
"""
    process = run_script(script)
    assert process.returncode == 0, process.stderr
