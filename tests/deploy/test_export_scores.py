"""The metrics that a bundle stores, against the bundle's outputs."""

import logging
from configparser import ConfigParser
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_edited_copy
from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.cli import main
from weedet_mm.deploy.export import open_weed_locator
from weedet_mm.deploy.export.evaluation import evaluate_bundle, load_evaluation_data
from weedet_mm.errors import UserError
from weedet_mm.evaluation.metrics import compute_metrics
from weedet_mm.runtime import Detector
from weedet_mm.runtime.backends import import_without_telemetry
from weedet_mm.runtime.bundle import Bundle, load_bundle, save_bundle

ROLES = dict(crop="crop", broadleaf_weed="weed", grassy_weed="weed")
BUNDLE = Bundle("ncnn", list(ROLES), ROLES, 64, 96, None, 0.314, 0.7, "float32")


@pytest.fixture(scope="module")
def loaded_model(trained_run):
    return load_model(trained_run, device="cpu")


@pytest.fixture(scope="module")
def dataset(loaded_model, field):
    return load_evaluation_data(loaded_model, str(field), {})[0]


def copy_bundle(source, **changes):
    directory = source.copy(Path("bundle"))
    save_bundle(directory, replace(load_bundle(directory)[0], **dict(roles=ROLES) | changes))
    return directory


def count_hits(images, detections, labels):
    """Count the plants with one of `labels` whose centre is in a weed box, and all such plants."""
    hits = [
        any(x1 <= x <= x2 and y1 <= y <= y2 for x1, y1, x2, y2 in output.boxes[output.labels > 0])
        for image, output in zip(images, detections, strict=True)
        for x, y in image.boxes[np.isin(image.labels, labels)].reshape(-1, 2, 2).mean(axis=1)
    ]
    return sum(hits), len(hits)


@pytest.mark.parametrize(
    ("format", "tile", "max_crop_hits"),
    [("ncnn", None, None), ("ncnn", None, 1), ("openvino", None, 1), ("onnx", 64, 0.9)],
)
def test_evaluate_bundle_matches_detector_output_at_the_stored_threshold(
    bundles, loaded_model, dataset, format, tile, max_crop_hits
):
    directory = copy_bundle(bundles[format], tile=tile)
    bundle = evaluate_bundle(directory, loaded_model, dataset, max_crop_hits)
    assert bundle.threshold == bundle.spraying["threshold"] == bundle.scores["confidence"]
    assert bundle.spraying["max_crop_hits"] == max_crop_hits
    # OpenWeedLocator, which NCNN is for, runs per-class NMS.
    detector = Detector(directory, bundle.threshold, class_agnostic=format != "ncnn")
    images = dataset.split("test")
    detections = detector([image.path for image in images])
    for key, labels in dict(crop_hit=[0], weeds_hit=[1, 2]).items():
        hit_count, plant_count = count_hits(images, detections, labels)
        assert bundle.spraying[key] == pytest.approx(hit_count / plant_count)
    expected = compute_metrics(images, detections, detector.classes, confidence=0)
    for key in ("precision", "recall", "f1", "false_positives"):
        assert bundle.scores[key] == pytest.approx(expected[key])
    assert bundle.scores["recall"] > 0


def test_evaluate_bundle_records_the_openvino_inference_precision(bundles, loaded_model, dataset):
    openvino = import_without_telemetry("openvino")
    hint = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    expected = dict(f32="float32", bf16="bfloat16", f16="float16")[hint]
    bundle = evaluate_bundle(copy_bundle(bundles["openvino"]), loaded_model, dataset, None)
    assert bundle.scores["inference_precision"] == expected
    assert bundle.spraying["inference_precision"] == expected


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (ROLES, r"Val has \d+ crop plants, too few .* 1% with 95% .* at least 299"),
        (dict(grassy_weed="weed"), "no val box has the role of crop"),
        ({}, "needs a class with the role of weed"),
    ],
)
def test_evaluate_bundle_rejects_max_crop_hits_that_val_cannot_verify(
    bundles, loaded_model, dataset, roles, message
):
    with pytest.raises(UserError, match=message):
        evaluate_bundle(copy_bundle(bundles["onnx"], roles=roles), loaded_model, dataset, 0.01)


def test_export_on_a_background_test_split_reports_false_positives(trained_run, field, capsys):
    data = make_edited_copy(field, lambda coco: coco["annotations"].clear(), ["test"])
    assert (
        main(["export", str(trained_run), "--format", "onnx", "--out", "out", "--data", str(data)])
        == 0
    )
    detector = Detector("out")
    box_count = sum(map(len, detector(sorted(data.glob("images/test_*")))))
    assert detector.bundle.scores["mAP50"] is None
    assert f"above {detector.threshold:g}: {box_count}." in capsys.readouterr().out
    assert box_count > 0


def get_printed_settings(caplog, directory, bundle):
    with caplog.at_level(logging.INFO, "weedet_mm"):
        open_weed_locator.print_settings(Path(directory), bundle)
    return caplog.messages


@pytest.mark.parametrize(
    ("directory", "model_path"),
    [
        ("soy_ncnn_model", "models/soy_ncnn_model"),
        ("top 5%", "models/top 5%_ncnn_model"),
        ("soy__Seg_ncnn_model", "models/soySeg_ncnn_model"),
    ],
)
def test_print_settings_output_parses_as_an_openweedlocator_config(caplog, directory, model_path):
    roles = {"soy": "crop", "dock, curled": "weed", "50% grass": "weed"}
    bundle = replace(BUNDLE, classes=[*roles, "stone"], roles=roles)
    settings, unassigned, _ = get_printed_settings(caplog, directory, bundle)
    config = ConfigParser()
    config.read_string(settings.partition("\n")[2])
    assert dict(config["System"]) == dict(algorithm="gog")
    assert dict(config["GreenOnGreen"]) == dict(
        model_path=model_path, confidence="0.314", detect_classes="dock curled,50% grass"
    )
    assert unassigned.endswith("are not sprayed: stone.")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(roles={}), "no class has the role of weed"),
        (dict(tile=640), "trained with tile=640"),
        (dict(classes=["Oat", "oat"], roles=dict(Oat="weed", oat="crop")), "cannot tell"),
    ],
)
def test_print_settings_prints_no_config_for_an_incompatible_bundle(caplog, changes, reason):
    (message,) = get_printed_settings(caplog, "soy_ncnn_model", replace(BUNDLE, **changes))
    assert reason in message
    assert " = " not in message
