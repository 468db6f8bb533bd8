"""A split, a run, a study and a bundle of release 0.3.0 open, score the same and resume."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.dataset_builders import get_stems_by_split
from tests.support import load_history
from weedet_mm.checkpoint.provenance import Provenance
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.deploy.inference.model_factory import open_model
from weedet_mm.engine import evaluate, train
from weedet_mm.study.job import run_study
from weedet_mm.study.report.writer import rebuild_report
from weedet_mm.utils.fileio import compute_file_digest

ARCHIVE = Path(__file__).with_name("fixtures") / "version_1.tar.xz"
SCORES = ("mAP50", "mAP50_95", "precision", "recall", "f1", "confidence")
MOVED_DATA = dict(data="field", device="cpu")


@pytest.fixture(autouse=True)
def stored_files(isolated):
    shutil.unpack_archive(ARCHIVE, filter="data")


def load_json(path):
    return json.loads(Path(path).read_text())


def get_scores(metrics):
    return {name: metrics[name] for name in SCORES}


def list_stems(split):
    return sorted(Path(line).stem for line in Path(f"split/splits/{split}.txt").read_text().split())


def test_split_opens_and_is_kept_by_a_new_split():
    expected = {split: list_stems(split) for split in ("train", "val", "test")}
    assert [len(stems) for stems in expected.values()] == [24, 3, 3]
    assert get_stems_by_split(load_dataset(Path("split"))) == expected
    assert (
        get_stems_by_split(commands.split_dataset(Path("field"), Path("split"), overwrite=True))
        == expected
    )


def test_split_reads_windows_1252_annotations_as_before():
    path = Path("field/annotations/image.json")
    path.write_text(path.read_text().replace('"crop"', '"Rübe"'), "cp1252")
    assert load_dataset(Path("split")).classes[0] == "Rübe"


@pytest.mark.parametrize("checkpoint", ["run/best.pth", "alone.pth"])
def test_checkpoint_scores_the_same(checkpoint):
    shutil.copy("run/best.pth", "alone.pth")
    expected = load_json("run/metrics.json")
    assert expected["mAP50"] > 0.5
    metrics = evaluate("run/config.py", checkpoint, MOVED_DATA)
    assert get_scores(metrics) == pytest.approx(get_scores(expected), abs=1e-3)
    assert load_json("run/metrics.json") == expected


def test_run_reports_its_trained_images_in_a_new_split():
    record = Provenance.load(Path("run/best.pth")).record
    assert len(record.trained_images) == 24
    for name, digest, _ in record.trained_images:
        assert compute_file_digest(Path("field", name)).startswith(digest)
    trained = sorted(Path(image.name).name for image in record.trained_images)
    Path("split/splits/test.txt").write_text(f"images/{trained[0]}\n")
    Path("split/splits/train.txt").write_text("".join(f"images/{n}\n" for n in trained[1:]))
    metrics = evaluate("run/config.py", "run", dict(data="split"))
    assert metrics["protocol"]["leaked_photos"] == trained[:1]


def test_run_resumes_to_the_losses_of_an_unbroken_run():
    before = load_history(Path("run"))
    after = load_history(train("run/config.py", MOVED_DATA, resume=True))
    assert after[:38] == before
    with Path("unbroken_history.csv").open() as file:
        expected = [float(row["loss"]) for row in csv.DictReader(file)]
    assert [row["loss"] for row in after] == pytest.approx(expected, rel=0.01)
    assert len(Provenance.load(Path("run/best.pth")).record.trained_images) == 24


def test_bundle_gives_the_stored_predictions():
    detector = open_model("bundle")
    predictions = load_json("run/predictions.json")
    for name in {prediction["file_name"] for prediction in predictions}:
        expected = next(row for row in predictions if row["file_name"] == name)
        detections = detector(Path("field/images", name))
        corners = np.add(expected["bbox"], [0, 0, *expected["bbox"][:2]])
        assert detections.scores[0] == pytest.approx(expected["score"], abs=1e-3)
        assert detections.boxes[0] == pytest.approx(corners, abs=0.1)


def test_study_keeps_its_finished_run_and_resumes_the_other():
    stored = load_json("study/results.json")
    rebuild_report("study/results.json", "report")
    assert Path("report/tables/accuracy.csv").read_text() == (
        Path("study/tables/accuracy.csv").read_text()
    )
    finished = Path("study/runs/tiny/seed0/best.pth").read_bytes()
    interrupted = load_history(Path("study/runs/tiny/seed1"))
    results = run_study("study.yaml", "study", dict(device="cpu"))
    assert Path("study/runs/tiny/seed0/best.pth").read_bytes() == finished
    assert load_history(Path("study/runs/tiny/seed1"))[:-1] == interrupted
    (first, second), (stored_first, stored_second) = (
        r["rows"][0]["runs"] for r in (results, stored)
    )
    assert get_scores(first) == get_scores(stored_first)
    assert second["history"]["loss"] == pytest.approx(stored_second["history"]["loss"], rel=0.01)
