import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes
from PIL import Image

from tests.support import make_detections
from weedet_mm.data import image_cache
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.synthetic import CLASSES
from weedet_mm.datasets.samplers import MosaicBatchSampler
from weedet_mm.datasets.transforms.batch_augment import BatchAugment
from weedet_mm.datasets.transforms.per_image import Letterbox
from weedet_mm.datasets.weed_dataset import WeedDataset
from weedet_mm.evaluation.coco_results import merge_tile_detections
from weedet_mm.runtime.images import decode_image, load_image
from weedet_mm.runtime.tiling import compute_tile_grid

CPU = torch.device("cpu")
NO_COLOUR_JITTER = dict(hue=0, saturation=0, brightness=0)


def make_marked_result(rng, label):
    """Return a black image with one box, whose colour channel is `label`."""
    height, width = rng.integers(48, 97, 2)
    x, y = rng.integers(0, 20, 2)
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + 24, x : x + 28] = (
        [(255, 0, 0), (0, 255, 0), (0, 0, 255)][label] if label < 3 else 0
    )
    box = HorizontalBoxes(np.array([[x, y, x + 28, y + 24]], np.float32))
    return dict(img=image, gt_bboxes=box, gt_bboxes_labels=np.array([label]))


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 4]),
    st.sampled_from([64, 96]),
    st.sampled_from([0, 0.5]),
)
def test_batch_augment_keeps_boxes_on_their_objects(seed, images_per_sample, size, aim_below):
    np.random.seed(seed)
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    results = [
        make_marked_result(rng, index % images_per_sample) for index in range(6 * images_per_sample)
    ]
    batch = BatchAugment(size, aim_below, flip_vertical=0.5, **NO_COLOUR_JITTER)(
        results, images_per_sample, CPU
    )
    assert batch.images.shape == (6, 3, size, size)
    for sample, label, *box in batch.boxes.tolist():
        if label < 3:
            rows, columns = np.nonzero(batch.images[int(sample), int(label)].numpy() > 160)
            expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert box == pytest.approx(expected, abs=1.5)


def test_batch_augment_with_zero_ranges_is_the_identity():
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    box = HorizontalBoxes(np.array([[3, 4, 30, 40]], np.float32))
    result = dict(img=image, gt_bboxes=box, gt_bboxes_labels=np.array([2]))
    batch = BatchAugment(64, zoom=0, shift=0, flip_horizontal=0, **NO_COLOUR_JITTER)(
        [result], 1, CPU
    )
    np.testing.assert_allclose(batch.images[0].permute(1, 2, 0), image, atol=0.05)
    assert batch.boxes.tolist() == [[0, 2, 3, 4, 30, 40]]


def test_batch_augment_accepts_an_image_with_negative_strides():
    result = make_marked_result(np.random.default_rng(0), 0)
    batch = BatchAugment(96)([result | dict(img=result["img"][:, ::-1])], 1, CPU)
    assert batch.images[0, 0].max() > 120


def test_colour_jitter_varies_hue_within_its_limit():
    torch.manual_seed(0)
    green = torch.tensor([60.0, 160, 60]).view(1, 3, 1, 1).expand(200, 3, 1, 1)
    jittered = BatchAugment(64, hue=0.05, saturation=0, brightness=0)._jitter_colour(green)
    hues = cv2.cvtColor(jittered.view(200, 1, 3).numpy(), cv2.COLOR_BGR2HSV)[:, 0, 0]
    assert (hues.min(), hues.max()) == pytest.approx((120 - 18, 120 + 18), abs=2)


def test_mosaic_batch_sampler_yields_one_sample_per_image():
    batches = list(MosaicBatchSampler(range(17), batch_size=8))
    assert [len(batch) for batch in batches] == [32, 32, 4]
    samples = np.concatenate(batches).reshape(17, 4)
    assert all(index in sample for index, sample in enumerate(samples))


@pytest.mark.parametrize(("capacity", "decode_count"), [(24, 0), (0, 2 * 16)])
def test_dataset_decodes_only_images_that_the_scan_did_not_cache(
    field, monkeypatch, capacity, decode_count
):
    calls = []
    monkeypatch.setattr(
        image_cache, "decode_image", lambda *args: calls.append(args) or decode_image(*args)
    )
    cache = image_cache.ImageCache(64, capacity * 64 * 64 * 3)
    arguments = dict(annotations=load_dataset(field, cache=cache), cache=cache)
    dataset = WeedDataset(str(field), "train", 64, dict(classes=CLASSES), **arguments)
    for index in [*range(16)] * 2:
        image = dataset[index]["img"]
        assert image.any()
        image[:] = 0  # as an in-place transform would
    assert len(calls) == decode_count


def test_image_cache_respects_its_budget_and_decodes_other_images_identically(field):
    small, large = image_cache.ImageCache(64, 5.5 * 64 * 64 * 3), image_cache.ImageCache(64, 1e9)
    images = load_dataset(field, cache=small).images
    assert len(small.cached_images) == 5
    assert all(np.array_equal(small.get(p.path, p.size), large.get(p.path, p.size)) for p in images)


def test_decode_image_reduces_a_large_jpeg(tmp_path):
    Image.new("RGB", (4608, 3456)).save("large.jpg")
    decoded = decode_image(tmp_path / "large.jpg")
    assert (decoded.size, decoded.content.shape[1::-1]) == ((4608, 3456), (1152, 864))


@given(st.integers(40, 900), st.integers(40, 900), st.integers(64, 300), st.data())
def test_tile_grid_has_each_small_box_inside_the_tile_with_its_centre(
    width, height, tile_size, data
):
    box_size = tile_size // 5 - 1
    x, y = (data.draw(st.integers(0, max(0, length - box_size))) for length in (width, height))
    box = np.array([[x, y, min(x + box_size, width), min(y + box_size, height)]])
    (tile,) = [
        tile
        for tile in compute_tile_grid((width, height), tile_size)
        if tile.contains_centres(box)[0]
    ]
    assert (box[0, :2] >= tile.window[:2]).all()
    assert (box[0, 2:] <= tile.window[2:]).all()


def test_merge_tile_detections_restores_ground_truth_from_perfect_detections(field):
    dataset = WeedDataset(str(field), "val", 128, dict(classes=CLASSES), tile=80)
    samples = [dataset[index] for index in range(len(dataset))]
    assert [sample["img"].shape for sample in samples] == [(128, 128, 3)] * 16
    detections = [
        make_detections(sample["gt_bboxes"].numpy() * 80 / 128, [1] * len(labels), labels)
        for sample in samples
        for labels in [sample["gt_bboxes_labels"]]
    ]
    for image, merged in zip(
        dataset.images, merge_tile_detections(dataset.samples, detections), strict=True
    ):
        assert sorted(merged.boxes.round().tolist()) == sorted(image.boxes.tolist())


def test_letterbox_scale_factor_is_relative_to_the_original_image():
    halved = dict(img=np.zeros((150, 400, 3), np.uint8), ori_shape=(300, 800))
    results = Letterbox(64)(halved)
    assert results["scale_factor"] == (0.08, 0.08)
    assert (results["img"][:24] == 0).all()
    assert (results["img"][24:] == 114).all()


@pytest.mark.parametrize("name", ["image.jpg", "image.png", "image.tiff", "image.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_exif_orientation_as_opencv_does(tmp_path, orientation, name):
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (640, 320))
    exif = Image.Exif()
    exif[0x0112] = orientation
    for file_name in {name, "image.jpg"}:
        Image.fromarray(image).save(file_name, exif=exif)
    expected = cv2.imread("image.jpg")
    reduced, size = load_image(tmp_path / name, 64)
    assert size == expected.shape[1::-1]
    resized = cv2.resize(expected, None, fx=0.1, fy=0.1, interpolation=cv2.INTER_AREA)
    assert np.abs(reduced.astype(int) - resized).mean() < 3
