"""The trained Sprig in the package."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.spy import Spy, make_spy_overrides
from tests.support import CONFIGS, SHARED, needs_real_images, run_python
from weedet_mm.cli import main
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.deploy.inference.model_factory import open_model
from weedet_mm.engine import train
from weedet_mm.errors import UserError
from weedet_mm.evaluation.metrics import compute_metrics
from weedet_mm.runtime import Detector
from weedet_mm.runtime.detections import compute_box_ious
from weedet_mm.weights import WEIGHTS_DIRECTORY

SPRIG, CONFIG = WEIGHTS_DIRECTORY / "sprig", CONFIGS / "sprig/sprig.py"
CLASSIFIER_WEIGHT_KEY = "bbox_head.head_module.cls_preds.0.1.weight"
PREDICT_SCRIPT = """
import sys
from weedet_mm.cli import main
assert main(["predict", "Sprig", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""


def test_sprig_is_under_10_mb_and_stores_no_path():
    assert sum(path.stat().st_size for path in SPRIG.iterdir()) < 10e6
    meta = torch.load(SPRIG / "best.pth")["meta"]
    assert "/" not in json.dumps(meta) + (SPRIG / "bundle.json").read_text()


def test_predict_runs_sprig_by_name_without_torch(field):
    run_python("-c", PREDICT_SCRIPT, field / "images")
    lines = Path("work_dirs/predict/detections.jsonl").read_text().splitlines()
    assert len(lines) == 24


def test_sprig_bundle_matches_its_checkpoint(field):
    path = min((field / "images").iterdir())
    bundle, checkpoint = (open_model(model, 0.01)(path) for model in (SPRIG, SPRIG / "best.pth"))
    assert len(bundle.scores) > 0
    np.testing.assert_allclose(bundle.scores, checkpoint.scores, atol=1e-3)
    np.testing.assert_allclose(bundle.boxes, checkpoint.boxes, atol=0.1)


@pytest.mark.parametrize("model", [SPRIG, SPRIG / "best.pth"], ids=["bundle", "checkpoint"])
def test_open_model_applies_class_agnostic_nms_by_default(field, model):
    def count_conflicts(detector):
        conflict_count = 0
        for detections in detector.stream(sorted((field / "images").iterdir())[:4]):
            crop, weed = (detections.boxes[detections.labels == label] for label in (0, 1))
            conflict_count += (compute_box_ious(crop, weed) > 0.75).sum()
        return conflict_count

    assert count_conflicts(open_model(model, 0.01, class_agnostic=False)) > 0
    assert count_conflicts(open_model(model, 0.01)) == 0


@pytest.mark.parametrize("stored_fields, expected", [({}, None), (dict(image_size=640), 640)])
def test_a_bundle_loads_with_or_without_image_size(stored_fields, expected):
    path = Path(shutil.copytree(SPRIG, "copy"), "bundle.json")
    content = json.loads(path.read_text())
    content.pop("image_size", None)
    path.write_text(json.dumps(content | stored_fields))
    assert Detector("copy").image_size == expected


@needs_real_images
def test_sprig_detects_sesame_and_weeds():
    dataset, detector = load_dataset(SHARED / "sesame"), Detector("sprig", 0.001)
    images = dataset.split("test")
    detections = list(detector.stream([image.path for image in images]))
    assert list(detector.classes) == list(dataset.classes) == ["crop", "weed"]
    per_class = compute_metrics(images, detections, dataset.classes)["per_class"]
    assert min(metrics["AP50"] for metrics in per_class.values()) > 0.6


def test_load_from_sprig_initializes_each_class_by_role(field):
    first, second, third = load_dataset(field).classes
    rename, roles = {first: "dock", second: "beet", third: "Weed"}, dict(dock="weed", beet="crop")
    train(CONFIG, make_spy_overrides(field, load_from="sprig", rename=rename, roles=roles))
    crop, weed = torch.load(SPRIG / "best.pth")["state_dict"][CLASSIFIER_WEIGHT_KEY]
    assert torch.equal(Spy.start[CLASSIFIER_WEIGHT_KEY], torch.stack([weed, crop, weed]))


def test_commands_write_sprig_results_outside_the_package(field):
    original_paths = set(SPRIG.iterdir())
    rename_options = [f"rename.{name}=weed" for name in load_dataset(field).classes]
    flags = ["--data", str(field), "--size", "64", "--cfg-options", *rename_options]
    assert main(["test", str(CONFIG), "sprig", *flags]) == 0
    assert main(["export", "sprig", "--format", "onnx", "--size", "64"]) == 0
    assert Path("work_dirs/shipped_sprig/metrics.json").is_file()
    assert Detector("work_dirs/shipped_sprig/shipped_sprig_onnx").bundle.width == 64
    assert set(SPRIG.iterdir()) == original_paths


def test_open_model_prefers_a_local_directory_named_sprig(bundles):
    shutil.copytree(bundles["onnx"], "sprig")
    assert len(open_model("sprig").classes) == 3
    with pytest.raises(UserError, match="no such bundle"):
        open_model("./SPRIG")
