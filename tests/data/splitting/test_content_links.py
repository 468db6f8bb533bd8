"""Links by image content: near-duplicates, crops and overlapping tiles."""

import shutil
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.dataset_builders import make_soil_image, write_files
from tests.scanned_images import ROOT, count_scenes, get_leak_stems, make_scanned_images
from weedet_mm.data.commands import build_check_report
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.splitting.scenes import (
    find_duplicates,
    find_leaks,
    find_split_leaks,
    group_scenes,
    remove_leaks,
)
from weedet_mm.data.synthetic import generate_field


def stretch_image(image):
    return cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA)


def letterbox_image(image):
    return np.pad(image, ((40, 40), (0, 0), (0, 0)), constant_values=114)


def recompress_image(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], 1)


EDITS = {  # of a 320x240 image
    "stretched": stretch_image,
    "stretched_flipped": lambda image: recompress_image(stretch_image(image))[:, ::-1],
    "stretched_wide": lambda image: cv2.resize(image, (480, 160)),
    "letterboxed": letterbox_image,
    "letterboxed_rotated": lambda image: np.rot90(recompress_image(letterbox_image(image))),
    "padded_on_one_side": lambda image: np.pad(image, ((0, 80), (0, 0), (0, 0))),
    "cropped_10_percent": lambda image: image[24:, :288],
    "cropped_30_percent_flipped": lambda image: image[10:178, 90:314][::-1],
    "cropped_to_half": lambda image: image[100:220, 20:180],
    "cropped_to_square": lambda image: image[:, 70:310],
    "cropped_and_stretched": lambda image: stretch_image(image[:216, 32:]),
}


def generate_images(count):
    return [make_soil_image(seed, 320, 240) for seed in range(count)]


def scan_with_shuffled_names(images, directory="train"):
    """Use shuffled names that have no trailing number, so that only content can link them."""
    numbers = np.random.default_rng(0).permutation(len(images))
    return make_scanned_images(
        {f"{directory}/{n}x.jpg": image for n, image in zip(numbers, images, strict=True)}
    )


def cut_tiles(seed, stride, size=200):
    source = make_soil_image(seed, 2 * stride + size, stride + size)
    origins = product(range(0, 2 * stride, stride), range(0, 3 * stride, stride))
    return [source[y : y + size, x : x + size] for y, x in origins]


def test_check_reports_stretched_copy_as_leak_and_duplicate():
    original = make_soil_image(50, 160, 120)
    files = {f"train/m{index}.jpg": make_soil_image(index, 96, 96) for index in range(12)}
    files |= {"train/a.jpg": original, "test/z.jpg": cv2.resize(original, (128, 128))}
    labels = {name.replace(".jpg", ".txt"): "0 0.5 0.5 0.2 0.2" for name in files}
    report = build_check_report(load_dataset(write_files(files | labels | {"classes.txt": "weed"})))
    leak, duplicate = report["faults"]
    assert (leak["kind"], Path(leak["file"]).name) == ("leak", "z.jpg")
    assert f"is a copy of {ROOT.resolve() / 'train/a.jpg'} in train" in str(leak)
    assert duplicate["kind"] == "duplicate"


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_copy_leaks_from_and_shares_scene_with_its_original(edit):
    originals = generate_images(16)
    seen = scan_with_shuffled_names(originals)
    held_out = make_scanned_images(
        {f"test/z{index}x.jpg": edit(originals[index]) for index in range(4)}
    )
    expected = {copy.path: original.path for copy, original in zip(held_out, seen[:4], strict=True)}
    assert find_leaks(held_out, seen, ROOT) == expected
    assert group_scenes(seen + held_out, ROOT).tolist() == [*range(16), *range(4)]


@pytest.mark.parametrize("stride", [100, 160, 180])
def test_group_scenes_joins_unnamed_tiles_by_overlap(stride):
    tiles = scan_with_shuffled_names(
        [tile for seed in range(6) for tile in cut_tiles(seed, stride)]
    )
    assert group_scenes(tiles, ROOT).tolist() == np.repeat(range(6), 6).tolist()


def test_group_scenes_joins_unnamed_tiles_that_were_flipped_and_rotated():
    tiles = [tile for seed in range(4) for tile in cut_tiles(seed, 160)]
    tiles = [np.rot90(tile[::-1] if i % 3 else tile, i) for i, tile in enumerate(tiles)]
    assert (
        group_scenes(scan_with_shuffled_names(tiles), ROOT).tolist()
        == np.repeat(range(4), 6).tolist()
    )


def test_find_leaks_reports_only_tiles_that_overlap_a_seen_tile():
    tiles = scan_with_shuffled_names(cut_tiles(0, 160)[:3] + generate_images(1))
    assert find_leaks(tiles[1:], tiles[:1], ROOT) == {tiles[1].path: tiles[0].path}


def test_find_copies_excludes_crops_and_tiles():
    image = make_soil_image(9, 320, 240)
    images = [image, *cut_tiles(0, 160), image[60:, 80:], letterbox_image(image)]
    assert list(find_duplicates(scan_with_shuffled_names(images))) == [(8, 0)]


def add_timestamp(image, index):
    image[-36:] = 0
    cv2.putText(image, f"2026-05-01 10:{index:02}:07", (8, 230), 0, 0.8, (255, 255, 255), 2)


def add_watermark(image, _):
    for y in (100, 150):
        cv2.putText(image, "FARM CO", (50, y), 0, 1.5, (255, 255, 255), 4)


def add_repeating_watermark(image, _):
    overlay = image.copy()
    for origin in product((10, 170), (50, 130, 210)):
        cv2.putText(overlay, "stock", origin, 0, 1.2, (255, 255, 255), 2)
    cv2.addWeighted(image, 0.5, overlay, 0.5, 0, dst=image)


def add_chassis(image, _):
    image[:, :90] = make_soil_image(99, 90, 240)


def add_identical_rails(image, _):
    image[:, :50] = image[:, -50:] = make_soil_image(99, 50, 240)


@pytest.mark.parametrize(
    "add_overlay",
    [add_timestamp, add_watermark, add_repeating_watermark, add_chassis, add_identical_rails],
)
def test_overlay_at_fixed_position_links_no_images(add_overlay):
    images = generate_images(20)
    for index, image in enumerate(images):
        add_overlay(image, index)
    assert count_scenes(scan_with_shuffled_names(images)) == 20


def test_timestamp_does_not_hide_overlap_of_frames():
    frames = [tile[:, :320] for seed in range(10) for tile in cut_tiles(seed, 120, 320)[:2]]
    frames = [frame[:240].copy() for frame in frames]
    for index, frame in enumerate(frames):
        add_timestamp(frame, index)
    assert (
        group_scenes(scan_with_shuffled_names(frames), ROOT).tolist()
        == np.repeat(range(10), 2).tolist()
    )


def test_similar_plants_in_similar_rows_link_no_images():
    field = load_dataset(generate_field(Path("field"), dict(train=60), size=128))
    assert len(set(group_scenes(field.images, field.root))) == 60


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 5), (64, 64)])
def test_tiny_or_uniform_images_link_only_by_equal_bytes(shape):
    grey = np.full((*shape, 3), 90, np.uint8)
    noise = np.random.default_rng(0).integers(0, 255, grey.shape, np.uint8)
    seen = make_scanned_images({"a.png": grey, "b.jpg": make_soil_image(0)})
    held_out = make_scanned_images({"c.png": grey, "d.png": grey + 60, "e.png": noise})
    assert get_leak_stems(held_out, seen) == {"c": "a"}


def test_find_leaks_compares_content_not_paths():
    names = ["a.jpg", "b_jpg.rf.1a.jpg", "clip_frame3.jpg", "c.jpg"]
    seen = make_scanned_images(dict(zip(names, generate_images(4), strict=True)))
    replacements = [*generate_images(7)[4:], generate_images(4)[3]]
    held_out = make_scanned_images(dict(zip(names, replacements, strict=True)))
    shutil.rmtree(ROOT)
    assert get_leak_stems(held_out, seen) == {"c": "c"}


def test_find_leaks_recognizes_crop_of_deleted_image_outside_root():
    originals = generate_images(3)
    seen = make_scanned_images(
        {f"{i}.jpg": image for i, image in enumerate(originals)}, Path("old")
    )
    shutil.rmtree("old")
    held_out = make_scanned_images({"0.jpg": originals[2][30:, 40:], "1.jpg": make_soil_image(7)})
    assert find_leaks(held_out, seen, ROOT) == {ROOT / "0.jpg": Path("old/2.jpg")}


def test_find_leaks_reports_every_copy_when_held_out_copies_resemble_each_other():
    image = make_soil_image(0, 240, 240)
    seen = make_scanned_images({"a.jpg": image[20:, 20:]})
    copies = [np.rot90(flipped, count) for flipped in (image, image[::-1]) for count in range(4)]
    assert len(find_leaks(scan_with_shuffled_names(copies, "test"), seen, ROOT)) == 8


def test_splits_along_scenes_have_no_leak_in_any_order():
    images = [tile for seed in range(3) for tile in cut_tiles(seed, 170)]
    images += [
        edit(make_soil_image(index + 3, 320, 240)) for index, edit in enumerate(EDITS.values())
    ]
    images = scan_with_shuffled_names(images + generate_images(14)[3:])
    scenes = group_scenes(images, ROOT)
    splits = [[images[i] for i in np.flatnonzero(scenes % 3 == split)[::-1]] for split in range(3)]
    assert scenes.max() + 1 == 14
    assert find_split_leaks(splits, ROOT) == []


def test_remove_leaks_removes_all_of_more_copies_than_one_search_compares():
    rng, image = np.random.default_rng(0), make_soil_image(0, 240, 240)
    copies = [image + rng.integers(0, 8, image.shape, np.uint8) for _ in range(40)]
    train = scan_with_shuffled_names([image, make_soil_image(1)])
    test = scan_with_shuffled_names([*copies, make_soil_image(2)], "test")
    assert remove_leaks([train, [], test], ROOT) == [train, [], test[-1:]]
