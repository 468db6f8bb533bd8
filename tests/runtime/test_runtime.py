"""`BaseDetector`: tiling, NMS, streaming and cameras."""

import threading

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from tests.support import make_detections, write_text_file
from weedet_mm.errors import UserError
from weedet_mm.runtime import newest_frames
from weedet_mm.runtime.base_detector import MAX_DECODING_THREADS, BaseDetector
from weedet_mm.runtime.tiling import compute_tile_grid, merge_tiles


class WhiteRegionDetector(BaseDetector):
    def __init__(self, size=(128, 96), tile=None):
        super().__init__(["white"], {}, size, tile, 0.5)

    def infer(self, input_image):
        assert input_image.shape == (*self.size[::-1], 3)
        x, y, width, height = cv2.connectedComponentsWithStats(np.uint8(input_image[..., 0] > 127))[
            2
        ][1:, :4].T
        return make_detections(np.column_stack([x, y, x + width, y + height]), [0.9] * len(x))


def draw_white_boxes(boxes, size=(1000, 700)):
    image = np.zeros((*size[::-1], 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


@given(st.integers(0, 600), st.integers(0, 300), st.integers(20, 400), st.integers(20, 400))
def test_tiled_detection_returns_one_box_for_a_plant_of_any_size(x, y, width, height):
    box = [x, y, x + width, y + height]
    detections = WhiteRegionDetector((128, 128), tile=256)(draw_white_boxes([box]))
    np.testing.assert_allclose(detections.boxes, [box], atol=3)


def test_merge_tiles_keeps_adjacent_plants_separate():
    left, right = compute_tile_grid((180, 100), 100)  # they overlap in x from 80 to 100
    detections = merge_tiles(
        [left, right],
        [
            make_detections(
                [[50, 0, 100, 30], [60, 50, 88, 80], [91, 50, 100, 80]], [0.5, 0.9, 0.3]
            ),
            make_detections([[0, 0, 60, 30], [0, 50, 8, 80], [11, 50, 40, 80]], [0.7, 0.95, 0.8]),
        ],
    )
    assert detections.boxes.tolist() == [[60, 50, 88, 80], [91, 50, 120, 80], [50, 0, 140, 30]]
    assert detections.scores.tolist() == [0.9, 0.8, 0.7]


@given(st.integers(0, 999), st.integers(0, 60))
def test_apply_nms_matches_torchvision(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 20, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(30, 50, (count, 2))])
    detections = make_detections(boxes, rng.random(count), rng.integers(0, 3, count))
    keep_indices = batched_nms(
        *map(torch.tensor, (boxes + 20, detections.scores, detections.labels)), 0.6
    )
    assert (
        detections.apply_nms(0.6).scores.tolist()
        == detections.scores[keep_indices.numpy()].tolist()
    )


def test_class_agnostic_nms_keeps_the_highest_scoring_class():
    boxes = [[0, 0, 50, 50], [1, 1, 50, 50], [60, 0, 90, 30]]
    candidates = make_detections(boxes, [0.5, 0.8, 0.4], [1, 0, 1])
    assert candidates.apply_nms(0.7).labels.tolist() == [0, 1, 1]
    assert candidates.apply_nms(0.7, class_agnostic=True).scores.tolist() == [0.8, 0.4]


@pytest.mark.parametrize("agnostic_iou, expected_labels", [(0.7, [0]), (None, [1, 0])])
def test_merge_gives_a_plant_across_a_seam_one_class(agnostic_iou, expected_labels):
    """The left tile sees all of a crop plant, and the right tile calls a part of it a weed."""
    detector = BaseDetector(["crop", "weed"], {}, (100, 100), 100, 0.1, agnostic_iou)
    tile_detections = [
        make_detections([[60, 0, 97, 30]], [0.6], [0]),
        make_detections([[0, 0, 21, 30]], [0.9], [1]),
    ]
    merged = detector.merge(compute_tile_grid((180, 100), 100), tile_detections)
    assert merged.labels.tolist() == expected_labels


def test_detector_decodes_a_large_jpeg_at_reduced_scale_and_rescales_boxes():
    cv2.imwrite("large.jpg", draw_white_boxes([[2000, 1000, 3000, 2500]], (4000, 3000)))
    detector = WhiteRegionDetector((640, 480))
    assert detector.decode_file("large.jpg").content.shape[1::-1] == (1000, 750)
    np.testing.assert_allclose(detector("large.jpg").boxes, [[2000, 1000, 3000, 2500]], atol=7)


def test_stream_preserves_order_and_limits_prefetching():
    read_indices = []

    def generate_paths():
        for index in range(40):
            read_indices.append(index)
            cv2.imwrite(f"{index}.png", draw_white_boxes([[index, 0, index + 9, 9]], (128, 96)))
            yield f"{index}.png"

    for index, detections in enumerate(WhiteRegionDetector().stream(generate_paths())):
        assert detections.boxes[0, 0] == index
        assert len(read_indices) <= index + MAX_DECODING_THREADS + 2


@pytest.mark.parametrize("image", [np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), None, "no.jpg"])
def test_detector_rejects_an_invalid_image(image):
    write_text_file("no.jpg", "text")
    with pytest.raises(UserError, match="image"):
        WhiteRegionDetector()(image)


def test_newest_frames_drops_stale_frames_and_propagates_errors():
    burst_requested, burst_finished = threading.Semaphore(0), threading.Semaphore(0)

    def generate_frames():
        yield draw_white_boxes([[0, 0, 9, 9]], (128, 96))
        for burst in (range(1, 50), range(50, 100)):
            burst_requested.acquire()
            yield from (draw_white_boxes([[x, 0, x + 9, 9]], (128, 96)) for x in burst)
            burst_finished.release()
        raise OSError("unplugged")

    results, positions = WhiteRegionDetector().stream(newest_frames(generate_frames())), []
    for _ in range(2):
        positions.append(next(results).boxes[0, 0])
        burst_requested.release()
        burst_finished.acquire()
    assert [*positions, next(results).boxes[0, 0]] == [0, 49, 99]
    with pytest.raises(OSError, match="unplugged"):
        next(results)
