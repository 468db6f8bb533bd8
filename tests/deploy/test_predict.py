import csv
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.runtime.test_runtime import WhiteRegionDetector, draw_white_boxes
from tests.support import write_text_file
from weedet_mm.cli import main
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.deploy.inference.predict import predict
from weedet_mm.engine import evaluate
from weedet_mm.errors import UserError
from weedet_mm.runtime import video_frames
from weedet_mm.utils.locking import DirectoryLockedError

BOX = [40, 20, 120, 100]


@pytest.fixture
def image_directory():
    Path("plots/plot 2").mkdir(parents=True)
    for name, boxes in {"=a.png": [BOX], "bare.png": [], "plot 2/苗.png": [BOX]}.items():
        Path("plots", name).write_bytes(
            cv2.imencode(".png", draw_white_boxes(boxes, (256, 192)))[1]
        )
    return Path("plots")


def load_records(output_directory="out"):
    return [
        json.loads(line)
        for line in Path(output_directory, "detections.jsonl").read_text().splitlines()
    ]


def write_video(name, frame_count=12):
    video = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 10, (256, 192))
    for _ in range(frame_count):
        video.write(draw_white_boxes([BOX], (256, 192)))
    video.release()


def test_predict_continues_after_corrupt_files_in_a_directory(image_directory):
    write_text_file("plots/b.jpg", "text")
    write_text_file("plots/c.mp4", "text")
    write_video("plots/d.avi")
    summary = predict(WhiteRegionDetector(), image_directory, "plots/out")
    assert (summary.frames, summary.counts) == (15, dict(white=14))
    assert ["b.jpg" in summary.failures[0], "c.mp4" in summary.failures[1]] == [True, True]
    first, background, third, *video_records = load_records("plots/out")
    assert first["detections"] == [{"class": "white", "score": 0.9, "box": BOX}]
    assert (background["detections"], third["file"], third["width"]) == ([], "plot 2/苗.png", 256)
    assert [record["frame"] for record in video_records] == list(range(12))
    with Path("plots/out/counts.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1:3] == [["'=a.png", "", "1"], ["bare.png", "", "0"]]
    assert Path("plots/out/preview/plot 2/苗.png.jpg").exists()
    assert len(list(video_frames("plots/out/preview/d.avi.mp4"))) == 12
    with pytest.raises(UserError, match="--overwrite"):
        predict(WhiteRegionDetector(), image_directory, "plots/out")
    assert predict(WhiteRegionDetector(), image_directory, "plots/out", overwrite=True).frames == 15


def test_predict_keeps_the_frames_of_a_truncated_video():
    write_video("a.avi", 60)
    Path("a.avi").write_bytes((data := Path("a.avi").read_bytes())[: len(data) // 2])
    summary = predict(WhiteRegionDetector(), "a.avi", "out")
    assert 0 < summary.frames == len(load_records()) < 60
    assert f"{60 - summary.frames} of 60 frames cannot be decoded" in summary.failures[0]


def list_files(directory):
    paths = Path(directory).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def test_predict_rejects_a_directory_that_another_predict_is_writing_to(image_directory):
    class ReentrantDetector(WhiteRegionDetector):
        def infer(self, input_image):
            with pytest.raises(DirectoryLockedError):
                predict(WhiteRegionDetector(), image_directory, "out", overwrite=True)
            return super().infer(input_image)

    assert predict(ReentrantDetector(), image_directory, "out").frames == len(load_records()) == 3


@pytest.mark.parametrize("name", ["counts.csv", "detections.csv", "detections.jsonl"])
@pytest.mark.parametrize("has_earlier_results", [False, True])
def test_overwrite_keeps_a_users_file_with_a_results_name(
    image_directory, name, has_earlier_results
):
    Path("out").mkdir()
    if has_earlier_results:
        predict(WhiteRegionDetector(), image_directory, "out")
    path, expected_names = write_text_file(f"out/{name}", "counted by hand"), list_files("out")
    with pytest.raises(UserError, match=f"{name} has been edited, or has no record"):
        predict(WhiteRegionDetector(), image_directory, "out", overwrite=True)
    assert (path.read_text(), list_files("out")) == ("counted by hand", expected_names)


def test_overwrite_deletes_stale_previews_and_keeps_the_users(image_directory):
    predict(WhiteRegionDetector(), image_directory, "out")
    paths = [
        write_text_file(f"out/preview/{name}", "mine") for name in ("notes.jpg", "bare.png.jpg")
    ]
    predict(WhiteRegionDetector(), image_directory / "bare.png", "out", overwrite=True)
    assert list_files("out/preview") == ["bare.png (2).jpg", "bare.png.jpg", "notes.jpg"]
    assert not Path("out/preview/plot 2").exists()
    predict(WhiteRegionDetector(), image_directory, "out", draw=False, overwrite=True)
    assert list_files("out/preview") == ["bare.png.jpg", "notes.jpg"]
    assert [path.read_text() for path in paths] == ["mine", "mine"]


def test_overwrite_replaces_the_results_of_a_killed_command(image_directory):
    class CopyingDetector(WhiteRegionDetector):
        def infer(self, input_image):
            shutil.copytree("out", "killed", dirs_exist_ok=True)
            return super().infer(input_image)

    predict(CopyingDetector(), image_directory, "out")
    assert len(load_records("killed")) == 2
    predict(WhiteRegionDetector(), image_directory, "killed", overwrite=True)
    assert load_records("killed") == load_records("out")


def test_overwrite_keeps_results_if_the_source_is_unreadable(image_directory):
    predict(WhiteRegionDetector(), image_directory, "out")
    assert predict(
        WhiteRegionDetector(), write_text_file("a.jpg", "text"), "out", overwrite=True
    ).failures
    assert len(load_records()) == len(list_files("out/preview")) == 3


def test_previews_of_similar_names_do_not_collide():
    Path("images").mkdir()
    widths = {"a.jpg": 64, "a.png": 48, "a.png.jpg": 32}
    for name, width in widths.items():
        cv2.imwrite(f"images/{name}", draw_white_boxes([], (width, 96)))
    predict(WhiteRegionDetector(), "images", "out")
    actual = {path.name: cv2.imread(path).shape[1] for path in Path("out/preview").iterdir()}
    assert actual == {"a.jpg": 64, "a.png.jpg": 48, "a.png.jpg.jpg": 32}


@pytest.mark.parametrize(
    "image_size, tile, expected_tiles",
    [(None, None, ["512"]), (640, None, ["640"]), (4000, None, []), (640, 2000, [])],
)
def test_predict_gives_the_tile_size_for_images_far_larger_than_in_training(
    image_size, tile, expected_tiles, caplog
):
    Path("images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        cv2.imwrite(f"images/{name}", draw_white_boxes([], (3840, 3600)))
    detector = WhiteRegionDetector((512, 512), tile)
    detector.image_size = image_size
    predict(detector, "images", "out", draw=False)
    assert re.findall(r"--tile (\d+)", caplog.text) == expected_tiles


@pytest.mark.parametrize("format", ["voc", "yolo", "coco"])
def test_pseudo_labels_load_as_annotations(image_directory, format):
    predict(WhiteRegionDetector(), image_directory, image_directory, save_labels=format)
    dataset = load_dataset(image_directory)
    boxes = {
        dataset.get_relative_path(image): image.boxes.round().tolist() for image in dataset.images
    }
    assert boxes == {"=a.png": [BOX], "plot 2/苗.png": [BOX]}
    assert dataset.classes == ("white",)


def test_pseudo_labels_replace_no_existing_label_file(image_directory):
    write_text_file("plots/bare.xml", "mine")
    predict(WhiteRegionDetector(), image_directory, "out", save_labels="yolo")
    corrected = write_text_file("out/labels/=a.txt", "corrected")
    predict(WhiteRegionDetector(), image_directory, "out", save_labels="yolo", overwrite=True)
    assert (corrected.read_text(), Path("out/labels/bare.txt").exists()) == ("corrected", False)
    write_text_file("out/labels/classes.txt", "other")
    with pytest.raises(UserError, match="lists other classes"):
        predict(WhiteRegionDetector(), image_directory, "out", save_labels="yolo", overwrite=True)


@pytest.mark.parametrize("tile", [0, 64])
def test_predict_on_a_checkpoint_matches_evaluate(run, field, tile):
    evaluate(run / "config.py", run / "best.pth", dict(tile=tile), work_dir="tested")
    path = sorted(field.glob("images/test_*"))[0]
    flags = ["--out", "out", "--threshold", "0.001", "--tile", str(tile), "--per-class-nms"]
    assert main(["predict", str(run / "best.pth"), str(path), *flags]) == 0
    predictions = json.loads(Path("tested/predictions.json").read_text())
    expected = [row["bbox"][:2] for row in predictions if row["file_name"] == path.name]
    actual = [entry["box"][:2] for entry in load_records()[0]["detections"]]
    np.testing.assert_allclose(actual[:10], expected[:10], atol=0.1)


def test_bench_json_reports_every_stage_and_the_throughput(bundles, capsys):
    assert main(["bench", str(bundles["onnx"]), "--runs", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["images_per_second"] > 0
    assert results["boxes_per_image"] >= 0
    times = results["milliseconds"]
    assert list(times) == ["decode", "preprocess", "network", "postprocess", "total"]
    assert all(0 < latency["median"] <= latency["p99"] for latency in times.values())
