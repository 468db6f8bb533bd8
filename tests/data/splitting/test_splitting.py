import csv
import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.dataset_builders import build_voc, get_stems_by_split, make_soil_image, write_files
from tests.support import SHARED, needs_real_images
from weedet_mm.cli import main
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.offline_augmentation import OFFLINE_AUGMENTATIONS
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.splitting.held_out import add_missing_splits
from weedet_mm.data.splitting.leakage import find_leak_issues
from weedet_mm.data.splitting.scenes import group_scenes
from weedet_mm.errors import UserError
from weedet_mm.runtime.images import decode_image

NO_BOXES = np.zeros((0, 4))
EDITS = {
    name: lambda image, augment=augment: augment(
        image, NO_BOXES, np.random.default_rng(image.sum())
    )[0]
    for name, augment in OFFLINE_AUGMENTATIONS.items()
} | dict(
    relit=lambda image: (255 * (image / 255) ** 1.8).astype(np.uint8),
    recompressed=lambda image: cv2.imdecode(cv2.imencode(".jpg", image[::2, ::2], [1, 30])[1], 1),
    tilted=lambda image: cv2.warpAffine(
        image, cv2.getRotationMatrix2D((99.5, 49.5), 17, 1), (200, 100)
    ),
)


def write_annotated_images(images, get_class_name=lambda _: "weed"):
    files = {}
    for name, image in images.items():
        files[f"{name}.jpg"] = image
        files[f"{name}.xml"] = build_voc(
            [(get_class_name(name), 5, 5, 30, 30)], *image.shape[1::-1]
        )
    return write_files(files)


def write_stills(count, name="{}".format, **options):
    return write_annotated_images(
        {name(index): make_soil_image(index) for index in range(count)}, **options
    )


def make_video_frames(name, frames, seed, step=12):
    strip = make_soil_image(seed, 200 + step * frames)
    return {name.format(index): strip[:, step * index :][:, :200].copy() for index in range(frames)}


def run_split(root, output_directory="out", **method):
    commands.split_dataset(root, Path(output_directory), method=SplitOptions(**method))
    return get_stems_by_split(load_dataset(Path(output_directory)))


def test_group_scenes_joins_exactly_the_edited_copies_of_an_image():
    images, shuffled = {}, iter(np.random.default_rng(0).permutation(10 * (len(EDITS) + 1)))
    for scene in range(10):
        for edit in [np.copy, *EDITS.values()]:
            images[f"{next(shuffled)}_scene{scene}"] = edit(make_soil_image(scene))
    dataset = load_dataset(write_annotated_images(images))
    groups = group_scenes(dataset.images, dataset.root)
    scenes = [image.path.stem[-1] for image in dataset.images]
    assert len(set(zip(groups, scenes, strict=True))) == len(set(groups)) == 10


def test_group_scenes_ignores_a_caption_on_every_image():
    captioned = {str(index): make_soil_image(index, 400, 300) for index in range(20)}
    for image in captioned.values():
        cv2.putText(image, "PLOT 7  2026-05-01", (8, 285), 0, 1, (255, 255, 255), 3)
    dataset = load_dataset(write_annotated_images(captioned))
    assert len(set(group_scenes(dataset.images, dataset.root))) == 20


@pytest.mark.parametrize(
    ("ratios", "sizes"), [((8, 1, 1), [80, 10, 10]), ((6, 2, 2), [60, 20, 20])]
)
def test_split_follows_ratios_for_images_and_a_rare_class(ratios, sizes):
    root = write_stills(100, get_class_name=lambda name: "rare" if int(name) < 10 else "common")
    splits = run_split(root, ratios=ratios).values()
    assert [len(split) for split in splits] == sizes
    assert [sum(int(name) < 10 for name in split) for split in splits] == [n // 10 for n in sizes]


def test_split_is_determined_by_seed():
    root = write_stills(30)
    assert run_split(root, "a") == run_split(root, "b") != run_split(root, "c", seed=1)


def test_split_keeps_overlapping_frames_together_whatever_their_names():
    images = {}
    for run in range(10):
        images |= make_video_frames(f"IMG_{run}{{}}", 10, seed=run)
    splits = run_split(write_annotated_images(images)).values()
    assert [sorted(Counter(name[4] for name in split).values()) for split in splits] == [
        [10] * 8,
        [10],
        [10],
    ]


def test_split_keeps_a_numbered_pass_together_despite_a_missing_overlap():
    images = {}
    for run in range(10):
        images |= make_video_frames(f"{run}0{{}}", 3, seed=run) | {
            f"{run}04": make_soil_image(100 + run)
        }
    splits = run_split(write_annotated_images(images)).values()
    assert [len({name[0] for name in split}) for split in splits] == [8, 1, 1]


def test_split_cuts_one_long_video_into_blocks_that_do_not_overlap():
    root = write_annotated_images(make_video_frames("{}", 300, seed=0, step=25))
    train, val, test = (sorted(map(int, split)) for split in run_split(root).values())
    assert [block == list(range(block[0], block[-1] + 1)) for block in (train, val, test)] == [
        True
    ] * 3
    assert min(val[0] - train[-1], test[0] - val[-1]) * 25 >= 200
    assert len(train) > 200
    assert len(val) == len(test) > 25
    assert load_dataset(Path("out")).issues == []


def test_split_cuts_a_sequence_if_val_and_test_would_have_no_boxes():
    root = write_annotated_images(make_video_frames("frame{}", 160, seed=0, step=25))
    write_files({f"soil{n}.jpg": make_soil_image(n + 1) for n in range(40)})
    write_files({f"soil{n}.xml": build_voc([]) for n in range(40)})
    dataset = commands.split_dataset(root, Path("out"))
    assert min(dataset.count_boxes(images).sum() for images in dataset.splits.values()) >= 10


def test_tiles_of_three_source_images_are_split_by_source():
    root = write_stills(48, lambda index: f"field{index // 16}_x{512 * (index % 16)}_y0")
    sources = [{stem[:6] for stem in stems} for stems in run_split(root).values()]
    assert [len(names) for names in sources] == [1, 1, 1]


def test_split_decodes_only_the_images_that_changed_since_the_check(monkeypatch):
    monkeypatch.setattr("weedet_mm.data.loading.scan_cache.MIN_CACHED_IMAGES", 0)
    root = write_stills(12)
    commands.check_dataset(root)
    write_files({"3.jpg": make_soil_image(4)[::-1].copy()})
    decoded = []
    monkeypatch.setattr(
        "weedet_mm.data.loading.image_scan.decode_image",
        lambda path: decoded.append(path.name) or decode_image(path),
    )
    assert any(
        {"3", "4"} <= set(stems)
        for stems in get_stems_by_split(commands.split_dataset(root, Path("out"))).values()
    )
    assert decoded == ["3.jpg"]


def test_in_sequence_cuts_each_class_in_name_order():
    root = write_stills(
        44, lambda index: f"{'ab'[index % 2]}{index // 2}", get_class_name=lambda name: name[0]
    )
    splits = run_split(root, in_sequence=True)
    assert (splits["val"], splits["test"]) == (
        ["a17", "a18", "b17", "b18"],
        ["a20", "a21", "b20", "b21"],
    )


@pytest.mark.parametrize(
    ("name", "group_by"),
    [
        ("plot{}_{}", r"plot\d"),
        ("day{}/p{}", "folder"),
        ("clip{}_frame{}", None),
        ("{}_jpg.rf.{}", None),
    ],
)
def test_split_keeps_named_groups_together(name, group_by):
    root = write_stills(40, lambda index: name.format(index % 10, index))
    commands.split_dataset(root, Path("out"), method=SplitOptions(group_by=group_by))
    splits = load_dataset(Path("out")).splits.values()
    indices = [
        [int(image.path.stem.split(".")[-1].split("_")[-1].strip("framep")) for image in split]
        for split in splits
    ]
    assert [len({index % 10 for index in split}) for split in indices] == [8, 1, 1]


def test_split_rejects_a_dataset_of_one_duplicated_image():
    with pytest.raises(UserError, match="cannot be split without a leak"):
        run_split(write_annotated_images({str(index): make_soil_image(0) for index in range(30)}))


def test_find_leak_issues_names_the_leaks_of_a_predefined_split():
    frames = make_video_frames("{}", 2, seed=7)
    images = {"train/a": make_soil_image(1), "train/v0": frames["0"], "train/z": make_soil_image(2)}
    images |= {"test/flipped": EDITS["mirror_vertical"](make_soil_image(1)), "test/v1": frames["1"]}
    dataset = load_dataset(write_annotated_images(images | {"test/new": make_soil_image(3)}))
    assert sorted(issue.file.stem for issue in find_leak_issues(dataset)) == ["flipped", "v1"]


def test_add_missing_splits_takes_val_from_train_and_keeps_test():
    dataset = load_dataset(write_stills(20, lambda i: f"{'train' if i < 18 else 'test'}/{i}"))
    splits = get_stems_by_split(add_missing_splits(dataset, SplitOptions()))
    assert (len(splits["train"]), len(splits["val"]), splits["test"]) == (16, 2, ["18", "19"])


def test_split_directory_stores_options_is_relocatable_and_is_not_overwritten(capsys):
    write_stills(20)
    arguments = ["data", "split", "set", "--out", "set/mine", "--rename", "weed=dock"]
    assert main([*arguments, "--roles", "dock=Weed", "--ratios", "6:2:2"]) == 0
    assert main(arguments) == 1
    assert "already holds a split" in capsys.readouterr().err
    assert list(load_dataset(Path("set"), ReadOptions()).splits) == ["unsplit"]
    shutil.move("set", "moved")
    dataset = load_dataset(Path("moved/mine"))
    assert (dataset.roles, len(dataset.splits["val"])) == (dict(dock="weed"), 4)


@needs_real_images
@pytest.mark.parametrize("seed", range(3))
def test_split_separates_no_sesame_duplicates(seed):
    splits = run_split(SHARED / "sesame/photos", seed=seed)
    split_by_name = {name: split for split, names in splits.items() for name in names}
    with (SHARED / "sesame/scenes.csv").open() as file:
        scene_splits = {
            (row["scene"], split_by_name[Path(row["file"]).stem]) for row in csv.DictReader(file)
        }
    assert len(scene_splits) == 290
    assert [len(names) for names in splits.values()] == pytest.approx([464, 58, 58], abs=6)


@needs_real_images
def test_grouping_separates_sesame_scenes_and_keeps_soy_videos_together():
    sesame = load_dataset(SHARED / "sesame/photos")
    sizes = np.bincount(group_scenes(sesame.images, sesame.root))
    assert len(sizes) >= 280
    assert sizes.max() <= 4
    splits = run_split(SHARED / "soy").values()
    assert sum(len({name.split("_frame")[0] for name in split}) for split in splits) == 12
