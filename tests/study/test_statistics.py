"""The statistics behind a study's tables."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support import (
    SHARED,
    make_detections,
    make_image_record,
    needs_real_images,
    run_pycocotools,
)
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.evaluation.bootstrap import compute_bootstrap_ap
from weedet_mm.evaluation.coco_results import from_coco_results, to_coco_results
from weedet_mm.evaluation.matching import compute_confusion_matrix, find_missed_boxes
from weedet_mm.runtime.detections import convert_to_xywh
from weedet_mm.study.analysis.statistics import (
    RESAMPLE_COUNT,
    assign_blocks,
    compute_difference,
    resample_blocks,
)


def make_random_sample(rng, id):
    corners = rng.uniform(0, 300, (rng.integers(1, 6), 2))
    boxes = np.hstack([corners, corners + rng.uniform(30, 90, corners.shape)])
    labels = rng.integers(0, 2, len(boxes))
    gt_indices = rng.integers(0, len(boxes), rng.integers(1, 12))
    predicted_boxes = boxes[gt_indices] + rng.normal(0, 5, (len(gt_indices), 4))
    predicted_labels = np.where(
        rng.random(len(gt_indices)) < 0.8, labels[gt_indices], 1 - labels[gt_indices]
    )
    image = make_image_record(boxes, labels, rng.random(len(boxes)) < 0.15, id)
    return image, make_detections(predicted_boxes, rng.random(len(gt_indices)), predicted_labels)


@given(st.integers(0, 10**6))
def test_bootstrap_ap_matches_pycocotools_on_repeated_images(seed):
    rng = np.random.default_rng(seed)
    images, detections = zip(*(make_random_sample(rng, id) for id in range(6)), strict=True)
    blocks, block_counts = np.array([0, 0, 1, 2, 3, 3]), rng.multinomial(4, [0.25] * 4)
    indices = np.repeat(np.arange(6), block_counts[blocks])
    repeated = [replace(images[index], id=id) for id, index in enumerate(indices)]
    boxes = [
        dict(image_id=image.id, category_id=label, bbox=box, area=box[2] * box[3], iscrowd=crowd)
        for image in repeated
        for box, label, crowd in zip(
            convert_to_xywh(image.boxes).tolist(), image.labels, image.crowd, strict=True
        )
    ]
    coco = dict(
        info={},
        images=[dict(id=image.id) for image in repeated],
        categories=[dict(id=0), dict(id=1)],
        annotations=[dict(box, id=id) for id, box in enumerate(boxes, 1)],
    )
    results = to_coco_results(repeated, [detections[index] for index in indices], lambda _: [0, 1])
    expected = run_pycocotools(coco, results).eval["precision"][..., 0, -1].mean(axis=1).T
    (ap,) = compute_bootstrap_ap(
        images, detections, blocks, block_counts[:, None].astype(float), 2, 100
    )
    np.testing.assert_allclose(np.nan_to_num(ap, nan=-1), expected, atol=1e-9)


def test_bootstrap_ap_applies_max_detections_and_accepts_no_detections():
    images, single_block = (
        [make_image_record([[0, 0, 10, 10]])],
        (np.zeros(1, int), np.ones((1, 1)), 1),
    )
    detections = make_detections([[50, 50, 60, 60], [0, 0, 10, 10]], [0.9, 0.8])
    assert compute_bootstrap_ap(images, [detections], *single_block, 2).mean() == pytest.approx(0.5)
    assert compute_bootstrap_ap(images, [detections], *single_block, 1).mean() == 0
    assert compute_bootstrap_ap(images, [make_detections([], [])], *single_block, 100).mean() == 0


def test_coco_results_round_trip():
    image, detections = make_random_sample(np.random.default_rng(0), 7)
    results = to_coco_results([image], [detections], lambda _: [9, 4])
    restored, empty = from_coco_results(
        [image, make_image_record([], id=8)], results, lambda _: [9, 4]
    )
    np.testing.assert_allclose(restored.boxes, detections.boxes)
    assert (restored.labels.tolist(), len(empty.boxes)) == (detections.labels.tolist(), 0)


def test_confusion_matrix_and_missed_boxes_count_wrong_labels():
    a, b, c, background = ([x, 0, x + 10, 10] for x in (0, 20, 40, 60))
    image = make_image_record([a, b, c], [0, 1, 1])
    detections = make_detections([a, a, b, background], [0.9, 0.8, 0.7, 0.6], [1, 0, 0, 0])
    assert compute_confusion_matrix([image], [detections], 2).tolist() == [
        [1, 1, 1],
        [0, 0, 1],
        [0, 1, 0],
    ]
    assert find_missed_boxes(image, detections).tolist() == [False, True, True]


def test_compute_difference_matches_welch_interval_without_scene_variance():
    candidate, baseline = np.array([0.5, 0.54, 0.51]), np.array([0.47, 0.48, 0.45, 0.5])
    difference = compute_difference(
        *(np.tile(runs[:, None], RESAMPLE_COUNT) for runs in (candidate, baseline)), 20
    )
    expected = stats.ttest_ind(candidate, baseline, equal_var=False).confidence_interval()
    assert (difference["low"], difference["high"]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seed_sd", "scene_sd"), [(1, 0.2), (0.1, 4), (1, 4)])
def test_compute_difference_interval_has_95_percent_coverage(seed_sd, scene_sd):
    rng, block_count, covered_count = np.random.default_rng(0), 15, 0
    weights = resample_blocks(block_count) / block_count
    for _ in range(600):
        candidate, baseline = (
            (true_mean + rng.normal(0, seed_sd, (3, 1)) + rng.normal(0, scene_sd, block_count))
            @ weights
            for true_mean in (2, 0)
        )
        difference = compute_difference(candidate, baseline, block_count)
        covered_count += difference["low"] < 2 < difference["high"]
    assert 0.925 < covered_count / 600 < 0.98


def test_compute_difference_returns_no_interval_for_one_seed():
    difference = compute_difference(np.full((1, 5), 0.5), np.full((3, 5), 0.25), 10)
    assert difference == dict(value=0.25, low=None, high=None)


@needs_real_images
def test_assign_blocks_cuts_videos_and_groups_near_duplicates():
    for name in ("soy", "sesame"):
        dataset = load_dataset(SHARED / name)
        images = dataset.split("test")
        blocks, scene_count = assign_blocks(images, dataset.root)
        if name == "sesame":
            assert np.bincount(blocks).min() == 2
            assert scene_count == blocks.max() + 1 >= 55
        else:
            videos = {
                (block, image.name.split("_frame")[0])
                for block, image in zip(blocks, images, strict=True)
            }
            assert (
                scene_count == len({video for _, video in videos}) < blocks.max() + 1 == len(videos)
            )
