"""Class names, their encodings and their roles are read from the right file, or not at all."""

import json
from pathlib import Path

import pytest

from tests.dataset_builders import (
    BOXES,
    CLASSES,
    YOLO,
    build_coco,
    build_voc,
    build_yolo_files,
    get_boxes_by_path,
    get_stems_by_split,
    inspect_files,
    list_errors,
    list_issues,
    write_files,
)
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError

SWAPPED = "weed\ncrop\n"
TWO_SEASONS = build_yolo_files("2025", "a") | build_yolo_files("2026", "b")


@pytest.mark.parametrize(
    ("lists", "path"),
    [
        ({"2025/classes.txt": CLASSES, "2026/labels.txt": SWAPPED}, "2026"),
        ({"2025/classes.txt": CLASSES}, "2026"),
        ({"classes.txt": CLASSES, "2026/labels.txt": SWAPPED}, "labels.txt"),
        ({"data.yaml": "names: [crop, weed]", "2026/klassen.txt": SWAPPED}, "klassen.txt"),
        ({"2025/field.names": CLASSES, "2026/field.names": SWAPPED}, "field.names"),
    ],
)
def test_class_list_of_other_labels_is_not_applied(lists, path):
    assert list_errors(inspect_files(TWO_SEASONS | lists)) == [("ambiguous_class_list", path)]


@pytest.mark.parametrize("path", ["labels/train/classes.txt", "meta/classes.txt"])
def test_class_list_is_shared_between_splits(path):
    files = build_yolo_files("images/train", "a") | build_yolo_files("images/val", "b")
    dataset = inspect_files(files | {path: CLASSES, "labels/val/labels.txt": CLASSES})
    assert (list(get_boxes_by_path(dataset).values()), dataset.issues) == ([BOXES] * 2, [])


@pytest.mark.parametrize(
    ("text", "line"),
    [("crop\n\nthistle\ndock\n", 2), ("# field 3\ncrop\nweed", 1), ("crop\r\r\nweed\r\r\n", 2)],
)
def test_line_that_may_shift_classes_is_error(text, line):
    dataset = inspect_files({"a.jpg": None, "a.txt": YOLO, "classes.txt": text})
    assert list_issues(dataset) == [("class_list_gap", "classes.txt", line)]


def test_yaml_with_nc_alone_gives_splits_and_limits_classes():
    files = build_yolo_files("images/early", "a") | build_yolo_files("images/late", "b")
    root = write_files(files | {"data.yaml": "train: images/early\nval: images/late\nnc: 2"})
    dataset = load_dataset(root / "data.yaml")
    assert (dataset.classes, get_stems_by_split(dataset)) == (
        ("0", "1"),
        dict(train=["a"], val=["b"]),
    )
    assert list_errors(inspect_files({"labels/late/b.txt": "2 .5 .5 .1 .1"})) == [
        ("unknown_class", "b.txt")
    ]
    assert inspect_files({"labels/late/b.txt": YOLO, "classes.txt": CLASSES}).classes == (
        "crop",
        "weed",
    )


LEGACY_NAMES = [("cp1250", "řepa"), ("cp1251", "пырей"), ("gbk", "杂草"), ("shift_jis", "雑草")]


@pytest.mark.parametrize(("encoding", "name"), [*LEGACY_NAMES, ("utf-16-le", "dock")])
@pytest.mark.parametrize("file_name", ["classes.txt", "a.xml", "labels.json"])
def test_other_encoding_is_error_until_it_is_named(encoding, name, file_name):
    boxes = [(name, *BOXES[0][1:])]
    texts = {
        "classes.txt": name,
        "a.xml": build_voc(boxes),
        "labels.json": build_coco("a.jpg", boxes=boxes, classes=[name]),
    }
    files = {"a.txt": YOLO.splitlines()[0]} if file_name == "classes.txt" else {}
    root = write_files(files | {"a.jpg": None, file_name: texts[file_name].encode(encoding)})
    with pytest.raises(UserError, match=rf"{file_name}:\d+: not valid UTF-8.*`encoding`"):
        load_dataset(root)
    assert load_dataset(root, ReadOptions(encoding=encoding)).classes == (name,)


@pytest.mark.parametrize(("encoding", "name"), [*LEGACY_NAMES, ("GB2312", "大豆")])
def test_xml_declaration_selects_encoding(encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>\n{build_voc([(name, 1, 1, 9, 9)])}'
    assert inspect_files({"a.jpg": None, "a.xml": text.encode(encoding)}).classes == (name,)


def test_unrelated_files_in_other_encoding_are_ignored():
    strays = {name: "é: [".encode("cp1252") for name in ("x.json", "x.yaml", "x.txt", "x.xml")}
    assert inspect_files({"a.jpg": None, "a.xml": build_voc()} | strays).issues == []


@pytest.mark.parametrize(
    ("file_name", "root_name", "expected"),
    [
        ("labels.json", "weed", {}),
        ("_annotations.coco.json", None, {}),
        ("labels.json", None, dict(maize="weed", ragweed="weed")),
    ],
)
def test_supercategory_gives_role_unless_it_is_roboflow_project(file_name, root_name, expected):
    content = json.loads(build_coco("a.jpg", boxes=[], classes=("maize", "ragweed")))
    content["categories"] = [dict(entry, supercategory="weed") for entry in content["categories"]]
    if root_name:
        content["categories"].append(dict(id=0, name=root_name, supercategory="none"))
    dataset = inspect_files({"a.jpg": None, file_name: json.dumps(content)})
    assert (dataset.classes, dataset.roles) == (("maize", "ragweed"), expected)


@pytest.mark.parametrize("output", ["split", "coco", "yolo", "voc"])
def test_configured_role_overrides_name_when_read_back(output):
    root = write_files(build_yolo_files("images", *"abc") | {"classes.txt": "crop: zea mays\ncrop"})
    options = ReadOptions(roles={"crop: zea mays": "weed"})
    if output == "split":
        commands.split_dataset(root, Path("out"), options)
    else:
        commands.convert_dataset(root, Path("out"), options, output)
    assert load_dataset(Path("out")).roles == {"crop: zea mays": "weed", "crop": "crop"}


def test_role_is_read_from_name_with_full_width_colon_or_period():
    dataset = inspect_files({"a.jpg": None, "a.txt": YOLO, "classes.txt": "crop\uff1a大豆\nweed."})
    assert list(dataset.roles.values()) == ["crop", "weed"]


def test_merged_class_of_crop_and_weed_has_no_role():
    files = {"a.jpg": None, "a.txt": YOLO}
    files["data.yaml"] = "names: [soy, dock]\nroles: {soy: crop, dock: weed}"
    assert inspect_files(files, ReadOptions(rename=dict(soy="plant", dock="plant"))).roles == {}


def test_options_apply_to_names_that_stored_split_gives():
    root = write_files(build_yolo_files("images", *"abc") | {"classes.txt": "soy\nw"})
    stored = ReadOptions(["Broad dock", "soy"], dict(w="Broad dock"), {"Broad dock": "weed"})
    commands.split_dataset(root, Path("split"), stored)
    dataset = load_dataset(Path("split"), ReadOptions(rename=dict(broad_dock="rumex")))
    assert (dataset.classes, dataset.roles) == (("rumex", "soy"), dict(rumex="weed"))


def test_merge_prefers_overrides_and_merges_dicts_by_key():
    stored = ReadOptions(["b"], dict(a="b"), dict(b="crop", c="weed"), "stored", encoding="gbk")
    merged = stored.merge(
        ReadOptions(rename=dict(d="e"), roles=dict(b="weed"), exif_frame="upright")
    )
    assert merged == ReadOptions(
        ["b"], dict(a="b", d="e"), dict(b="weed", c="weed"), "upright", "gbk"
    )
    assert stored.merge(ReadOptions()) == stored.merge(stored) == stored


@pytest.mark.parametrize("setting", ["encoding", "missing_labels", "iscrowd", "yolo_rows"])
def test_invalid_option_value_is_rejected(setting):
    with pytest.raises(UserError, match=f"{setting}.*'base64'"):
        ReadOptions(**{setting: "base64"})
