"""Export: a bundle's outputs match its checkpoint's on each backend."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from tests.support import CONFIGS, build_model, make_training_overrides, run_python, write_text_file
from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.cli import main
from weedet_mm.deploy.export import exporter
from weedet_mm.deploy.export.box_decoders import CandidateLevel, DenseLevel
from weedet_mm.deploy.export.converters import save_network
from weedet_mm.deploy.export.network import CandidateNetwork, Network, UltralyticsNetwork
from weedet_mm.deploy.export.open_weed_locator import format_directory_name
from weedet_mm.deploy.export.rewrites import REWRITES
from weedet_mm.deploy.inference.checkpoint_detector import CheckpointDetector
from weedet_mm.engine import evaluate, train
from weedet_mm.errors import UserError
from weedet_mm.evaluation.complexity import fuse_model
from weedet_mm.models.layers.common import CBS
from weedet_mm.runtime import Detector
from weedet_mm.runtime.backends import BackendOptions, import_without_telemetry, load_network
from weedet_mm.runtime.bundle import NETWORK_FILES
from weedet_mm.runtime.detections import compute_box_ious

FORMATS = ("onnx", "openvino", "ncnn")
LOW_THRESHOLD = 0.02
SCALED_MODULES = ("backbone", "neck", "bbox_head.head_module")


def build_randomized_model(config, **overrides):
    """Build an untrained model with no weight at an initial value that would hide an error."""
    torch.manual_seed(0)
    model = build_model(config, 3, overrides)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bn.weight", "input_weights", "alpha")):
            tensor.uniform_(0.5, 1.5)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1
    model(torch.rand(4, 3, 96, 96))
    return model.eval()


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("rvdr/rvdr.py", {}),
        (
            "rvdr/rvdr.py",
            {"model.neck.type": "WeightedBiFPN", "model.neck.block_cfg.type": "VoVGSCSPC"},
        ),
        ("rvdr/slimneck.py", {"model.neck.deepen_factor": 0.67}),
        ("mbm/mbm.py", {"model.data_preprocessor.mean": [120, 110, 100]}),
        ("mbm/bifpn.py", {"model.neck.fusion": "sum", "model.data_preprocessor.bgr_to_rgb": False}),
        ("comparison/yolov5nu.py", {}),
        ("sprig/sprig.py", {}),
    ],
)
def test_rewrites_preserve_boxes_and_scores(config, overrides):
    model = build_randomized_model(config, **overrides)
    model.bbox_head.test_cfg.score_thr = -1
    image = torch.randint(0, 256, (1, 64, 96, 3), dtype=torch.uint8)
    with torch.no_grad():
        inputs = model.data_preprocessor(dict(inputs=image.permute(0, 3, 1, 2)))["inputs"]
        meta = [dict(ori_shape=(64, 96), scale_factor=(1, 1))]
        (expected,) = model.bbox_head.predict_by_feat(
            *model(inputs), batch_img_metas=meta, with_nms=False
        )
    boxes, scores = Network(model, (96, 64), REWRITES)(image)
    max_scores = scores.max(dim=1).values
    torch.testing.assert_close(
        max_scores.sort(descending=True).values, expected.scores, atol=1e-4, rtol=0
    )
    clipped = boxes.clamp(torch.zeros(4), torch.tensor([96.0, 64, 96, 64]))
    assert (clipped[:, None] - expected.bboxes).abs().amax(dim=2).amin(dim=0).max() < 0.05


@pytest.fixture(scope="module")
def branches():
    head = fuse_model(build_randomized_model("yolov8/yolov8n.py")).bbox_head.head_module
    return head.cls_preds[0], head.reg_preds[0]


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_candidate_level_matches_dense_level_above_the_threshold(
    branches, columns, rows, quantile, seed
):
    feature = torch.randn(1, 64, rows, columns, generator=torch.Generator().manual_seed(seed))
    level = (*branches, 8, (8 * columns, 8 * rows))
    with torch.no_grad():
        boxes, scores = (output[0].T for output in DenseLevel(*level)(feature))
        threshold = scores.amax(dim=1).quantile(quantile) - 1e-5 * (quantile < 1)
        candidates = CandidateLevel(*level)(feature, threshold)
    is_expected, is_valid = scores.amax(dim=1) > threshold, candidates[1][:, 0] >= 0
    torch.testing.assert_close(candidates[0][is_valid], boxes[is_expected], atol=1e-3, rtol=0)
    torch.testing.assert_close(candidates[1][is_valid], scores[is_expected])


@pytest.fixture
def wide_image(field):
    image = np.hstack([cv2.imread(str(path)) for path in sorted(field.glob("images/test_*"))[:2]])
    cv2.imwrite("wide.png", image)
    return image


def assert_detections_match(actual, expected, box_tolerance=0.1):
    assert len(actual) == len(expected) > 0
    matches = abs(expected.boxes[:, None] - actual.boxes).max(axis=2)
    matches = (matches + 1000 * (expected.labels[:, None] != actual.labels)).argmin(axis=1)
    np.testing.assert_allclose(actual.boxes[matches], expected.boxes, atol=box_tolerance)
    np.testing.assert_allclose(actual.scores[matches], expected.scores, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_detector_matches_the_checkpoint_on_a_non_square_image(
    bundles, trained_run, wide_image, format
):
    detector = Detector(bundles[format], LOW_THRESHOLD, precision="float32")
    assert (detector.bundle.height, detector.bundle.width) == (64, 96)
    assert detector.load_frame(wide_image).image.shape == (48, 96, 3)
    detections = detector("wide.png")
    assert_detections_match(
        detections,
        CheckpointDetector(load_model(trained_run), LOW_THRESHOLD, size=(96, 64))(wide_image),
    )
    assert detections.boxes[:, 2].max() > 150
    for repeated in detector([wide_image, Path("wide.png"), wide_image]):
        assert_detections_match(repeated, detections)


def test_detector_applies_exif_orientation(bundles, wide_image):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(wide_image[..., ::-1])).save("rotated.png", exif=exif)
    detector = Detector(bundles["onnx"], LOW_THRESHOLD)
    assert_detections_match(detector("rotated.png"), detector(wide_image))


def test_candidate_network_loses_no_box_in_a_crowded_image(trained_run, wide_image):
    crowded, options = np.tile(wide_image, (6, 3, 1)), dict(size=576)
    sparse, dense = (
        Detector(exporter.export(trained_run, "onnx", f"out{dense}", dense=dense, **options), 0.003)
        for dense in (False, True)
    )
    assert len(sparse(crowded)) > 300
    assert_detections_match(sparse(crowded), dense(crowded))
    assert len(Detector("outFalse", 0.003, max_detections=150)(crowded)) == 150


def test_export_metrics_match_evaluate(trained_run, field, capsys):
    roles = ["--roles", "crop=crop", "Grassy weed=weed", "broadleaf_weed=weed"]
    flags = ["--format", "onnx", "--out", "out", "--data", str(field), "--max-crop-hits", "100%"]
    assert main(["export", str(trained_run), *flags, *roles]) == 0
    assert "as exported" in capsys.readouterr().out
    bundle = Detector("out").bundle
    settings = dict(roles=bundle.roles, max_crop_hits=1)
    metrics = evaluate(
        trained_run / "config.py", trained_run / "best.pth", settings, work_dir="tested"
    )
    assert bundle.scores["mAP50"] == pytest.approx(metrics["mAP50"], abs=0.001)
    assert bundle.scores["checkpoint"]["mAP50"] == pytest.approx(metrics["mAP50"], abs=0.001)
    assert bundle.threshold == bundle.spraying["threshold"] == metrics["spraying"]["threshold"]
    assert bundle.spraying["weeds_hit"] == metrics["spraying"]["weeds_hit"]


@pytest.mark.parametrize("format", [pytest.param("onnx", marks=pytest.mark.slow), "openvino"])
def test_int8_export_is_smaller_and_records_its_accuracy(trained_run, bundles, format):
    bundle_directory = exporter.export(trained_run, format, "out", int8=True)

    def get_max_file_size(directory):
        return max(path.stat().st_size for path in directory.iterdir())

    bundle = Detector(bundle_directory).bundle
    assert bundle.precision == "int8"
    assert get_max_file_size(bundle_directory) < 0.6 * get_max_file_size(bundles[format])
    assert bundle.scores["mAP50"] > 0.5 * bundle.scores["checkpoint"]["mAP50"] > 0


@pytest.mark.parametrize("network_type", [Network, CandidateNetwork])
def test_int8_does_not_round_corners_to_a_grid(network_type):
    """With a constant box branch, any change in a corner is the decoding's."""
    model = build_randomized_model("yolov8/yolov8n.py", **make_width_overrides(0.03))
    for branch in model.bbox_head.head_module.reg_preds:
        nn.init.zeros_(branch[-1].weight)
    network, image = network_type(model, (640, 32)), np.full((32, 640, 3), 99, np.uint8)
    inputs = dict(image=image[None], threshold=np.zeros(1, np.float32))
    save_network(network, "onnx", Path(), [{name: inputs[name] for name in network.input_names}])
    boxes, scores = load_network("onnx", [Path("model.onnx").read_bytes()], BackendOptions())[0](
        image, -1
    )
    expected = Network(model, (640, 32))(torch.from_numpy(image[None]))[0]
    np.testing.assert_allclose(boxes[scores[:, 0] >= 0], expected, atol=0.05)


@pytest.mark.parametrize("format", ["onnx", "ncnn"])
def test_save_network_converts_a_remaining_channel_shuffle(format):
    model = build_randomized_model(
        "rvdr/slimneck.py", **make_width_overrides(0.0625), **{"model.neck.deepen_factor": 0.67}
    )
    assert_converts(model, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fusion", [{}, {"model.neck.fusion": "sum"}])
def test_save_network_converts_mbm_attention_and_fusion(format, fusion):
    assert_converts(
        build_randomized_model("mbm/mbm.py", **make_width_overrides(0.125), **fusion),
        format,
        size=96,
    )


def make_width_overrides(factor):
    return {f"model.{part}.widen_factor": factor for part in SCALED_MODULES}


def assert_converts(model, format, size=64):
    network = (UltralyticsNetwork if format == "ncnn" else Network)(model, (size, size))
    save_network(network, format, Path())
    files = [Path(name).read_bytes() for name in NETWORK_FILES[format]]
    image = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    boxes, _ = load_network(format, files, BackendOptions(precision="float32"))[0](image, 0)
    expected, _ = Network(model, (size, size))(torch.from_numpy(image[None]))
    np.testing.assert_allclose(boxes, expected, atol=0.05)


def test_candidate_level_supports_only_standard_box_branches(branches):
    assert CandidateLevel.supports_branch(branches[1])
    for hidden in ([], [CBS(64, 64, 1)], [CBS(64, 64, 3, groups=64)], [nn.Conv2d(64, 64, 3)]):
        assert not CandidateLevel.supports_branch([*hidden, branches[1][-1]])


def test_export_writes_nothing_if_verification_fails(trained_run, monkeypatch):
    def save_shifted_network(network, *arguments):
        network.levels[1].centres += 1
        save_network(network, *arguments)

    monkeypatch.setattr(exporter, "save_network", save_shifted_network)
    with pytest.raises(UserError, match="disagrees with its checkpoint"):
        exporter.export(trained_run, "onnx", "out")
    assert not [*Path().glob("*out*")]


def test_export_accepts_a_barely_trained_checkpoint(run):
    assert Detector(exporter.export(run, "onnx", "out", size=384)).size == (384, 384)


def test_export_rejects_invalid_arguments(trained_run, field):
    yolov5_run = train(CONFIGS / "comparison/yolov5s.py", make_training_overrides(field))
    Path("cut.pth").write_bytes((trained_run / "best.pth").read_bytes()[:9999])
    for checkpoint, options, message in [
        (yolov5_run, {}, "only models with YOLOv8's head"),
        ("cut.pth", {}, "cut.pth is damaged"),
        (trained_run, dict(size=100), "multiple of 32"),
        (trained_run, dict(format="ncnn", int8=True), "no quantiser"),
        (trained_run, dict(roles=dict(maize="crop")), "roles must .* got maize=crop"),
        (trained_run, dict(out=field), "is not empty"),
    ]:
        with pytest.raises(UserError, match=message):
            exporter.export(checkpoint, **dict(format="onnx", out="out") | options)


@pytest.mark.parametrize("format", FORMATS)
def test_detector_names_a_truncated_bundle_file(bundles, format):
    for path in bundles[format].glob("[mb][ou]*"):
        copy = Path(shutil.copytree(bundles[format], path.name))
        (copy / path.name).write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UserError, match=f"{path.name} is .*(corrupt|damaged)"):
            Detector(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(format_version=2), "newer weedet_mm"),
        (dict(format_version=1.5), "newer weedet_mm"),
        (dict(format_version="1"), "is damaged"),
        (dict(height=0), "invalid height: 0"),
        (dict(format="pickle"), "is corrupt"),
        (dict(height="big"), "is corrupt: invalid height: 'big'"),
        (dict(threshold="0,3"), "is corrupt: invalid threshold: '0,3'"),
        (dict(height=96, width=64), "does not run"),
        (dict(classes=["one"]), "has 3 classes, expected 1"),
    ],
)
def test_detector_rejects_invalid_bundle_metadata(bundles, change, message):
    path = Path(shutil.copytree(bundles["onnx"], "copy"), "bundle.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Detector("copy")


def test_detector_rejects_an_unavailable_provider(bundles):
    if (
        "TensorrtExecutionProvider"
        not in import_without_telemetry("onnxruntime").get_available_providers()
    ):
        with pytest.raises(UserError, match="Install onnxruntime-gpu"):
            Detector(bundles["onnx"], provider="tensorrt")
    with pytest.raises(UserError, match="provider 'cuda' is not supported for format ncnn"):
        Detector(bundles["ncnn"], provider="cuda")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("format", FORMATS)
def test_backend_threads_respect_the_affinity_mask(bundles, wide_image, format):
    core = min(os.sched_getaffinity(0))
    script = f"""
import os
os.sched_setaffinity(0, [{core}])
from weedet_mm.runtime import Detector
detector = Detector({str(bundles[format])!r})
detector("wide.png")
print(set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))))
"""
    assert run_python("-c", script).stdout.strip() == str({core})


def test_predict_runs_a_bundle_without_torch_or_telemetry(bundles, wide_image):
    script = f"""
import os, sys
sys.modules.update(dict.fromkeys(["torch", "mmcv", "mmengine", "scipy", "yaml", "bs4"]))
from weedet_mm.cli import main
for name, bundle in { {name: str(path) for name, path in bundles.items()}!r}.items():
    assert main(["predict", bundle, "wide.png", "--out", name]) == 0
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert not any(module for name, module in sys.modules.items() if "openvino_telemetry" in name)
"""
    assert run_python("-c", script).stdout.count("The results are in") == 3


def test_ncnn_export_writes_openweedlocator_metadata_and_settings(trained_run, capsys):
    shutil.copytree(trained_run, "weeds_seg", ignore=shutil.ignore_patterns("last.pth"))
    roles = ["--roles", "crop=crop", "grassy_weed=weed", "broadleaf_weed=weed"]
    assert (
        main(["export", "weeds_seg/best.pth", "--format", "ncnn", "--size", "64x96", *roles]) == 0
    )
    assert "detect_classes = broadleaf_weed,grassy_weed\n" in capsys.readouterr().out
    text = Path("weeds_seg/weedsseg_ncnn_model/metadata.yaml").read_text()
    assert "task: detect" in text.splitlines()
    assert yaml.safe_load(text)["imgsz"] == [64, 96]
    assert format_directory_name("a-seg") == "aseg_ncnn_model"


@pytest.mark.skipif(
    "ULTRALYTICS_PYTHON" not in os.environ, reason="needs a Python with Ultralytics"
)
def test_ultralytics_loads_the_ncnn_bundle(bundles, wide_image, monkeypatch):
    image = cv2.resize(
        wide_image[:, :144], (96, 64)
    )  # fills the input, which the two pad differently
    cv2.imwrite("image.png", image)
    script = f"""
import cv2, json, ultralytics
model = ultralytics.YOLO({str(bundles["ncnn"])!r}, task="detect")
(result,) = model.predict(cv2.imread("image.png"), conf={LOW_THRESHOLD}, iou=0.7, verbose=False)
print(json.dumps([result.names, result.boxes.data.tolist()]))
"""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setattr("sys.executable", os.environ["ULTRALYTICS_PYTHON"])
    names, rows = json.loads(run_python(write_text_file("owl.py", script)).stdout.splitlines()[-1])
    detector = Detector(bundles["ncnn"], LOW_THRESHOLD)
    detections, rows = detector(image), np.array(rows)
    assert list(names.values()) == detector.classes
    assert len(rows) == len(detections) > 0
    assert compute_box_ious(rows[:, :4], detections.boxes).max(axis=1).min() > 0.99
    np.testing.assert_allclose(rows[:, 4], detections.scores, atol=1e-4)
