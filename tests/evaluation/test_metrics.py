import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_detections, make_image_record, run_pycocotools
from weedet_mm.cli.formatting import format_metrics
from weedet_mm.evaluation.coco_results import to_coco_results
from weedet_mm.evaluation.metrics import METRIC_NAMES, compute_max_detections, compute_metrics
from weedet_mm.runtime.detections import convert_to_xywh

A, B, C = (0, 0, 10, 10), (20, 20, 40, 40), (60, 60, 70, 70)


def test_compute_metrics_without_detections_is_zero():
    metrics = compute_metrics([make_image_record([A, B])], [make_detections([], [])], ["weed"])
    assert [metrics[key] for key in METRIC_NAMES] == [0] * 5


def test_compute_metrics_with_half_recall_gives_half_ap():
    metrics = compute_metrics([make_image_record([A, B])], [make_detections([A], [0.9])], ["weed"])
    assert metrics["mAP50"] == pytest.approx(51 / 101)
    assert (metrics["precision"], metrics["recall"], metrics["f1"]) == pytest.approx(
        (1, 0.5, 2 / 3)
    )


def test_compute_metrics_excludes_class_without_ground_truth_from_means():
    metrics = compute_metrics(
        [make_image_record([A])], [make_detections([A, B], [0.9, 0.9], [0, 1])], ["weed", "crop"]
    )
    assert [metrics[key] for key in METRIC_NAMES] == [1] * 5
    assert metrics["per_class"]["crop"] == dict.fromkeys(METRIC_NAMES.values()) | dict(
        boxes=0, false_positives=1
    )


@pytest.mark.parametrize(
    "image", [make_image_record([]), make_image_record([C], crowd=[1])], ids=["background", "crowd"]
)
def test_compute_metrics_without_ground_truth_gives_null_means_and_false_positives(image):
    predictions = make_detections([A, B, A, B], [0.9, 0.8, 0.7, 0.2], [0, 0, 1, 1])
    metrics = compute_metrics([image], [predictions], ["weed", "crop"], confidence=0.5)
    assert [metrics[key] for key in METRIC_NAMES] == [None] * 5
    protocol = dict(split="test", photos=1, size=64, leaked_photos=[], device="CPU")
    complexity = dict.fromkeys(["params", "gflops", "size_mb", "latency_ms", "fps"], 1)
    text = format_metrics(dict(metrics, **complexity, protocol=protocol, spraying=None))
    assert "False positives at that confidence: 3 (weed 2, crop 1)." in text


def test_false_positives_exclude_matches_crowds_and_scores_at_the_confidence():
    predictions = make_detections([A, A, B, C], [0.9, 0.8, 0.7, 0.5])
    metrics = compute_metrics(
        [make_image_record([A, B], crowd=[0, 1])], [predictions], ["weed"], confidence=0.5
    )
    assert (metrics["false_positives"], metrics["precision"]) == (1, 0.5)


def test_detections_on_background_images_are_false_positives():
    detections = [make_detections([A], [0.6]), make_detections([A], [0.9])]
    metrics = compute_metrics(
        [make_image_record([A]), make_image_record([])], detections, ["weed"], confidence=0.5
    )
    assert (metrics["mAP50"], metrics["precision"]) == pytest.approx((0.5, 0.5))


def test_compute_metrics_selects_best_f1_threshold_unless_specified():
    images, detections = [make_image_record([A, B])], [make_detections([A, B, C], [0.8, 0.6, 0.3])]
    metrics = compute_metrics(images, detections, ["weed"])
    assert (metrics["confidence"], metrics["f1"]) == pytest.approx((0.45, 1), abs=0.005)
    assert compute_metrics(images, detections, ["weed"], confidence=0.7)["recall"] == 0.5


def test_compute_max_detections_allows_full_recall_on_dense_image():
    boxes = [(x, y, x + 8, y + 8) for x in range(0, 400, 10) for y in range(0, 250, 10)]
    images = [make_image_record(boxes)]
    detections = [make_detections(boxes, np.linspace(0.9, 0.5, 1000))]
    limit = compute_max_detections(images)
    assert compute_metrics(images, detections, ["weed"], max_detections=limit)["mAP50_95"] == 1
    assert compute_max_detections([make_image_record(boxes[:100])]) == 100


@given(st.integers(0, 10**6))
def test_compute_metrics_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images, detections = [], []
    for index in range(1, 5):
        corners = rng.uniform(0, 100, (rng.integers(index == 1, 8), 2))
        boxes = np.hstack([corners, corners + rng.uniform(20, 60, corners.shape)])
        labels = rng.integers(0, 3, len(boxes))
        images.append(
            make_image_record(boxes, labels, (rng.random(len(boxes)) < 0.2) & (index > 1), index)
        )
        pred_boxes = np.repeat(boxes, 3, axis=0) + rng.uniform(-9, 9, (3 * len(boxes), 4))
        pred_labels = np.where(rng.random(len(pred_boxes)) < 0.8, np.repeat(labels, 3), 0)
        detections.append(make_detections(pred_boxes, rng.random(len(pred_boxes)), pred_labels))
    annotations = [
        dict(image_id=image.id, category_id=label + 1, bbox=box, area=1, iscrowd=int(crowd))
        for image in images
        for box, label, crowd in zip(
            convert_to_xywh(image.boxes).tolist(), image.labels, image.crowd, strict=True
        )
    ]
    ground_truth = dict(
        images=[dict(id=image.id) for image in images],
        categories=[dict(id=id) for id in (1, 2, 3)],
        annotations=[dict(entry, id=id) for id, entry in enumerate(annotations, 1)],
    )
    reference = run_pycocotools(
        ground_truth, to_coco_results(images, detections, lambda _: [1, 2, 3])
    )
    metrics = compute_metrics(images, detections, "abc", confidence=0.4)
    assert (metrics["mAP50_95"], metrics["mAP50"]) == pytest.approx(reference.stats[:2], abs=1e-9)

    for category, class_metrics in enumerate(metrics["per_class"].values(), 1):
        is_true_positive = [
            matched > 0
            for entry in reference.evalImgs
            if entry and entry["category_id"] == category and entry["aRng"] == [0, 1e10]
            for matched, ignored, confidence in zip(
                entry["dtMatches"][0], entry["dtIgnore"][0], entry["dtScores"], strict=True
            )
            if confidence > 0.4 and not ignored
        ]
        if class_metrics["boxes"]:
            assert class_metrics["recall"] == pytest.approx(
                sum(is_true_positive) / class_metrics["boxes"]
            )
            assert class_metrics["precision"] == pytest.approx(
                sum(is_true_positive) / max(len(is_true_positive), 1)
            )
