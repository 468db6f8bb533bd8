import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import CONFIGS, YOLOV8N, load_history, make_edited_copy, run_pycocotools
from weedet_mm.engine import evaluate
from weedet_mm.errors import UserError

RVDR = CONFIGS / "rvdr/rvdr.py"


def evaluate_run(run, split="test", **overrides):
    return evaluate(RVDR, run / "best.pth", overrides, split, work_dir="out")


def test_evaluate_writes_metrics_and_predictions(run, field):
    metrics = evaluate_run(run)
    assert json.loads(Path("out/metrics.json").read_text()) == metrics
    assert metrics["size_mb"] == (run / "best.pth").stat().st_size / 1e6
    assert metrics["fps"] * metrics["latency_ms"] == pytest.approx(1000)
    assert (metrics["params"], metrics["protocol"]["size"]) == (1_717_793, 64)

    truth = json.loads((field / "annotations/test.json").read_text())
    results = json.loads(Path("out/predictions.json").read_text())
    names = {image["id"]: image["file_name"] for image in truth["images"]}
    assert all(names[row["image_id"]] == row["file_name"] for row in results)
    assert metrics["mAP50"] == pytest.approx(run_pycocotools(truth, results).stats[1])


def test_the_confidence_comes_from_val(run, field):
    def move_boxes(coco):
        for annotation in coco["annotations"]:
            annotation["bbox"] = [0, 0, 96, 96]

    other_test = make_edited_copy(field, move_boxes, ["test"])
    assert (
        evaluate_run(run, data=other_test)["confidence"] == evaluate_run(run, "val")["confidence"]
    )


def test_evaluate_on_val_matches_the_history(run):
    best = max(row["mAP50_95"] for row in load_history(run))
    assert evaluate_run(run, "val")["mAP50_95"] == pytest.approx(best, abs=1e-3)


def test_classes_are_matched_by_name(run, field):
    def renumber(coco):
        coco["categories"].reverse()
        for category in coco["categories"]:
            category["id"] = 10 - category["id"]
        for annotation in coco["annotations"]:
            annotation["category_id"] = 10 - annotation["category_id"]

    expected, before = evaluate_run(run), json.loads(Path("out/predictions.json").read_text())
    assert (
        evaluate_run(run, data=make_edited_copy(field, renumber))["per_class"]
        == expected["per_class"]
    )
    after = json.loads(Path("out/predictions.json").read_text())
    assert [row["category_id"] for row in after] == [10 - row["category_id"] for row in before]


def test_classes_that_the_checkpoint_lacks_are_refused_with_both_lists(run, field):
    other = make_edited_copy(field, lambda coco: coco["categories"][0].update(name="maize"))
    with pytest.raises(UserError, match=r"best.pth has \['crop', .* has \['maize', "):
        evaluate_run(run, data=other)


def test_evaluate_gives_null_ap_for_an_absent_class(run, field):
    def drop_crop(coco):
        del coco["categories"][0]
        coco["annotations"] = [row for row in coco["annotations"] if row["category_id"] != 1]

    per_class = evaluate_run(run, data=make_edited_copy(field, drop_crop))["per_class"]
    assert (per_class["crop"]["boxes"], per_class["crop"]["AP50"]) == (0, None)


def test_a_different_test_does_not_replace_the_results(run):
    checkpoint = shutil.copy(run / "best.pth", ".")
    for split in ("test", "val", "test"):
        evaluate(RVDR, checkpoint, split=split)
    results = {
        str(p): json.loads(p.read_text())["protocol"]["split"] for p in Path().rglob("metrics.json")
    }
    assert results == {"metrics.json": "test", str(Path("val2/metrics.json")): "val"}


def test_a_checkpoint_of_another_model_is_an_error(run):
    with pytest.raises(UserError, match="does not fit"):
        evaluate(YOLOV8N, run / "best.pth")


def test_checkpoints_load_safely(run):
    for name in ("best.pth", "last.pth"):
        assert torch.load(run / name, weights_only=True)["weedet_format"] == 2


def test_load_checkpoint_names_a_metadata_key_of_the_wrong_type(run):
    contents = torch.load(run / "best.pth")
    contents["meta"]["dataset_meta"]["classes"] = "crop"
    torch.save(contents, "edited.pth")
    with pytest.raises(UserError, match=r"edited\.pth is corrupt.*meta\.dataset_meta\.classes"):
        evaluate(RVDR, "edited.pth")


def test_damaged_and_foreign_checkpoints_run_no_code(run):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save(dict(weedet_format=1, meta=Trap()), "trap.pth")
    torch.save(dict(state_dict={}), "foreign.pth")
    Path("pickle.pth").write_bytes(pickle.dumps(Trap(), protocol=2))
    Path("cut.pth").write_bytes((run / "best.pth").read_bytes()[:5000])
    for name in ("trap.pth", "foreign.pth", "pickle.pth", "cut.pth"):
        with pytest.raises(UserError, match=f"{name}.* not a weedet_mm checkpoint"):
            evaluate(RVDR, name)
    assert not Path("sprung").exists()
