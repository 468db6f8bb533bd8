"""An image becomes a background image only on evidence."""

import json
from pathlib import Path

import pytest

from tests.dataset_builders import (
    CLASSES,
    YOLO,
    build_coco,
    build_labelme,
    build_voc,
    build_yolo_files,
    get_boxes_by_path,
    get_paths_by_split,
    inspect_files,
    list_errors,
    write_files,
)
from weedet_mm.cli import main
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import inspect_dataset, load_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError

NINE_ANNOTATED = build_yolo_files("images/train", *"012345678") | {"classes.txt": CLASSES}
UNANNOTATED = {"images/train/x.jpg": None}
ORPHAN = dict(id=9, image_id=7, category_id=1, bbox=[1, 1, 9, 9])
ORPHAN_COCO = json.loads(build_coco("x.jpg", boxes=[], annotations=[ORPHAN]))


def list_backgrounds(dataset):
    return sorted(image.path.stem for image in dataset.images if not len(image.boxes))


@pytest.mark.parametrize(
    ("files", "stems"),
    [
        (
            build_yolo_files("images", *"0123") | {f"images/{s}.jpg": None for s in "abcdefgh"},
            "abcdefgh",
        ),
        (NINE_ANNOTATED | UNANNOTATED | {"labels/train/x (1).txt": YOLO}, "x"),
        (NINE_ANNOTATED | UNANNOTATED | {"images/train/x.json": '{"regions": []}'}, "x"),
        (NINE_ANNOTATED | {"images/train/later/x.jpg": None}, "x"),
        ({"a.jpg": None, "a.xml": build_voc(), "x.jpg": None, "train.txt": "a\nx"}, "x"),
        (
            {
                "a.jpg": None,
                "a.json": build_coco("a.jpg"),
                "x.jpg": None,
                "x.json": json.dumps(ORPHAN_COCO),
            },
            "x",
        ),
        (
            {
                "a.jpg": None,
                "a.json": build_coco("a.jpg"),
                "x.jpg": None,
                "x.json": build_coco("x.jpg", annotations=None),
            },
            "x",
        ),
    ],
    ids=["most", "orphan", "other format", "subdirectory", "listed", "COCO orphan", "COCO list"],
)
def test_ambiguous_background_is_error_until_missing_labels_is_set(files, stems):
    root = write_files(files)
    with pytest.raises(UserError, match=rf"(?s)errors \({len(stems)}\).*--missing-labels"):
        load_dataset(root)
    for setting, expected in dict(background=list(stems), skip=[]).items():
        dataset = load_dataset(root, ReadOptions(missing_labels=setting))
        assert list_backgrounds(dataset) == expected


def test_rare_image_with_no_label_file_is_background_unless_others_have_empty_files():
    assert list_backgrounds(load_dataset(write_files(NINE_ANNOTATED | UNANNOTATED))) == ["x"]
    assert list_errors(inspect_files({"labels/train/0.txt": ""})) == [("missing_labels", "x.jpg")]


@pytest.mark.parametrize(
    "path", ["images/train/backgrounds/x.jpg", "images/val/Negatives/wet/x.jpg"]
)
def test_image_in_backgrounds_directory_is_background(path):
    files = build_yolo_files("images/train", "a") | build_yolo_files("images/val", "b")
    files["data.yaml"] = "train: images/train\nval: images/val\nnames: [crop, weed]"
    dataset = load_dataset(write_files(files | {path: None}))
    assert list_backgrounds(dataset) == ["x"]
    assert path in get_paths_by_split(dataset)[Path(path).parts[1]]


@pytest.mark.parametrize("setting", [None, "background"])
def test_split_with_no_labels_is_left_out(setting):
    root = write_files(build_yolo_files("images/train", "a") | {"images/test/x.jpg": None})
    assert list(load_dataset(root, ReadOptions(missing_labels=setting)).splits) == ["train"]


@pytest.mark.parametrize(
    "files",
    [
        {"x.xml": "<annotation><object><name>weed</name></object></annotation>"},
        {"x.xml": build_voc([("weed", 5, 5, 5, 5)])},
        {
            "x.json": build_labelme(
                "x.jpg", [], [dict(label="weed", points=[[5, 5]], shape_type="point")]
            )
        },
    ],
)
def test_image_whose_objects_have_no_usable_box_is_left_out(files):
    dataset = inspect_files({"a.jpg": None, "a.xml": build_voc(), "x.jpg": None} | files)
    assert list(get_boxes_by_path(dataset)) == ["a.jpg"]
    assert "x.jpg is left out" in dataset.issues[-1].message


def test_stored_split_keeps_its_backgrounds_and_ignores_new_images():
    root = write_files(
        build_yolo_files("images", *"abcd") | dict.fromkeys(["images/x.jpg", "images/y.jpg"])
    )
    arguments = ["data", "split", "set", "--out", "split", "--missing-labels", "background"]
    assert main(arguments) == 0
    manifest = json.loads(Path("split/weedet_split.json").read_text())
    assert manifest["read"].pop("missing_labels") == "background"
    Path("split/weedet_split.json").write_text(json.dumps(manifest))
    write_files({"images/z.jpg": None})
    assert list_backgrounds(load_dataset(Path("split"))) == ["x", "y"]
    (root / "labels/old").mkdir()
    (root / "labels/old/x.txt").write_text(YOLO)
    assert list_errors(inspect_dataset(Path("split"))) == [("missing_labels", "x.jpg")]


def test_converted_backgrounds_need_no_setting():
    root = write_files(build_yolo_files("images", "a") | {"images/x.jpg": None})
    commands.convert_dataset(root, Path("out"), ReadOptions(missing_labels="background"), "yolo")
    assert list_backgrounds(load_dataset(Path("out"))) == ["x"]
