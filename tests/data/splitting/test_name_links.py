"""Links that only file names reveal. No two images here have content in common."""

from itertools import product
from pathlib import Path

import pytest

from tests.dataset_builders import YOLO, get_stems_by_split, make_soil_image, write_files
from tests.scanned_images import ROOT, count_scenes, get_leak_stems, make_scanned_images
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.splitting.leakage import find_leak_issues
from weedet_mm.data.splitting.scenes import find_leaks, group_scenes


def scan_names(names):
    return make_scanned_images(dict.fromkeys(f"{name}.jpg" for name in names))


def make_dataset(names):
    files = {f"{name}.jpg": None for name in names} | {f"{name}.txt": YOLO for name in names}
    return write_files(files | {"classes.txt": "crop\nweed"})


def test_check_reports_one_roboflow_source_in_two_splits():
    root = make_dataset(
        ["train/IMG_1_jpg.rf.aa11", "test/IMG_1_jpg.rf.bb22", "test/IMG_2_jpg.rf.c"]
    )
    (issue,) = find_leak_issues(load_dataset(root))
    assert issue.file.name == "IMG_1_jpg.rf.bb22.jpg"
    assert "the same source image as" in str(issue)


@pytest.mark.parametrize(
    "templates",
    [
        ("{}_jpg.rf.aa11", "{}_jpg.rf.bb22"),
        ("IMG ({})", "IMG-{}-_JPG.rf.aa11", "IMG-{}-_jpg.rf.bb22_jpg.rf.cc33"),
        ("10m_cache ({})_x0_y0", "10m_cache ({})_x2048_y1536"),
        ("DJI_000{}", "DJI_000{}_x512_y0"),
        ("f{}-y0-x0", "f{}-y640-x1280"),
        ("DJI_000{}_0_0_200_100", "DJI_000{}_800_400_1000_500"),
        ("DJI_000{}_0_0_512_512", "DJI_000{}_1230_410_1742_922_png.rf.aa11"),
        ("P000{}__1024__0___824", "P000{}__1024__1648___0", "P000{}__0.5__0___0"),
        ("field{}_r0_c1", "field{}_r4_c7"),
        ("field{}_row_00_col_01", "field{}_row_04_col_07"),
        ("field{}_tile_3", "field{}_tile_17_jpg.rf.aa11"),
        ("field{}_tile_0_1", "field{}_tile_5_5"),
        ("IMG_{}_patch_0", "IMG_{}_patch_9"),
        ("IMG_{}_jpg.rf.aa11_x0_y0", "IMG_{}_jpg.rf.bb22_x900_y900"),
        ("ortho{}_0_0", "ortho{}_200_0", "ortho{}_400_100"),
    ],
    ids=lambda templates: templates[-1],
)
def test_names_of_one_source_share_a_scene_and_leak(templates):
    images = scan_names([template.format(source) for source in (1, 2) for template in templates])
    count = len(templates)
    assert group_scenes(images, ROOT).tolist() == [0] * count + [1] * count
    assert get_leak_stems(images[1:], images[:1]) == {
        image.path.stem: images[0].path.stem for image in images[1:count]
    }


@pytest.mark.parametrize(
    "names",
    [
        ["IMG_20230512_101530", "IMG_20230512_101544", "IMG_20230513_000000"],
        ["DJI_0001", "DJI_0002", "DJI_0003"],
        ["plot_3_12", "plot_3_13", "plot_0_0", "plot_1_0", "plot_0_1"],
        ["agri_0_0", "agri_0_123", "agri_0_128", "agri_0_256"],
        ["img_1920x1080", "img_1280x720", "img_1920x1080_2"],
        ["cam_2023_5_12_10", "cam_2023_5_12_11", "cam_10_15_30_35", "cam_10_15_40_45"],
        ["field_crop_1", "field_crop_2", "weed_patch_1", "weed_patch_2", "tile_1", "tile_2"],
        ["1_jpg.rf.aa11", "2_jpg.rf.aa11", "day2/1_jpg.rf.bb22"],
        ["plot1/DJI_0001_x0_y0", "plot2/DJI_0001_x512_y0"],
        ["train/1", "test/1"],
    ],
    ids=lambda names: names[0],
)
def test_ordinary_names_link_no_images(names):
    assert count_scenes(scan_names(names)) == len(names)


@pytest.mark.parametrize("template", ["clip_frame{}", "clip_mp4-{}_jpg.rf.a{}b"])
def test_only_consecutive_frames_of_a_video_leak(template):
    numbers = [0, 30, 60, 90, 120, 180, 210]
    frames = scan_names([template.format(number, number) for number in numbers])
    assert count_scenes(frames) == 1
    assert find_leaks(frames[3:], frames[:3], ROOT) == {frames[3].path: frames[2].path}
    assert find_leaks(frames[5:], frames[:5], ROOT) == {}


def test_frame_numbers_that_restart_in_each_split_do_not_leak():
    frames = scan_names([f"{split}/frame_{n}" for split in ("train", "test") for n in range(4)])
    assert find_leaks(frames[4:], frames[:4], ROOT) == {}


def test_only_unique_names_link_across_roots():
    sources = ["1", "IMG_20230512_101530"]
    images = {f"train/{name}_jpg.rf.aa11.jpg": make_soil_image(9 + len(name)) for name in sources}
    seen = make_scanned_images(images, Path("old"))
    held_out = scan_names([f"test/{name}_jpg.rf.bb22" for name in sources])
    assert find_leaks(held_out, seen, ROOT) == {held_out[1].path: seen[1].path}


def test_split_keeps_tiles_of_each_source_together():
    origins = list(product((0, 512), repeat=2))
    names = [f"10m_cache ({n})_x{x}_y{y}" for n in range(10) for x, y in origins]
    commands.split_dataset(make_dataset(names), Path("out"))
    dataset = load_dataset(Path("out"))
    sources = [
        {name.split("_x")[0] for name in split} for split in get_stems_by_split(dataset).values()
    ]
    assert list(map(len, sources)) == [8, 1, 1]
    assert find_leak_issues(dataset) == []


@pytest.mark.parametrize(
    "names",
    [
        [f"clip_frame{20 * number}" for number in range(60)],
        [f"clip_frame{number + number // 3 * 4}" for number in range(60)],
        [f"ortho_x{512 * x}_y{512 * y}" for x in range(40) for y in range(3)],
    ],
    ids=["video", "irregular_video", "orthomosaic"],
)
def test_split_of_one_long_sequence_passes_the_check(names):
    commands.split_dataset(make_dataset(names), Path("out"))
    dataset = load_dataset(Path("out"))
    assert find_leak_issues(dataset) == []
    assert len(dataset.images) > 0.9 * len(names)
    assert min(map(len, dataset.splits.values())) > 0.05 * len(names)
