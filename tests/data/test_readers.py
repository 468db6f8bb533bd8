"""Each annotation format and directory layout, as annotation tools and users save it."""

import json
import unicodedata
from pathlib import Path

import pytest

from tests.dataset_builders import (
    BOXES,
    CLASSES,
    YOLO,
    build_coco,
    build_labelme,
    build_voc,
    get_boxes,
    get_stems_by_split,
    inspect_files,
    list_issues,
    write_files,
)
from tests.support import SHARED, needs_real_images
from weedet_mm.data.loading.loader import inspect_dataset, load_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError

NAMES = "names: [crop, weed]\n"
UNRELATED_FILES = {
    "README.txt": "1 field, 2 days",
    "notes.json": "{broken",
    "settings.xml": "<project/>",
    "args.yaml": "a: [",
    "Thumbs.db": b"\0",
    ".DS_Store": b"\0",
    "__MACOSX/._a.jpg": b"\0",
}
# In each, image a is for training and image b for validation.
LAYOUTS = {
    "voc beside, lists": {
        "p/a.jpg": None, "p/a.xml": build_voc(), "p/b.JPG": None, "p/B.XML": build_voc(),
        "splits/train.txt": "a.jpg\n", "splits/Valid.txt": '\r\n"C:\\old\\p\\b.jpg"\r\n\r\n',
    },
    "VOCdevkit": {
        "VOC2007/JPEGImages/a.jpg": None, "VOC2007/Annotations/a.xml": build_voc(),
        "VOC2007/JPEGImages/b.jpg": None, "VOC2007/Annotations/b.xml": build_voc(),
        "VOC2007/SegmentationClass/a.png": None, "VOC2007/ImageSets/Segmentation/val.txt": "a",
        "VOC2007/ImageSets/Main/train.txt": "a", "VOC2007/ImageSets/Main/val.txt": "b",
        "VOC2007/ImageSets/Main/trainval.txt": "a\nb", "VOC2007/ImageSets/Main/weed_val.txt": "b 1",
    },
    "a directory per split and class": {
        "Train/x/a.png": None, "Train/x/a.xml": build_voc(),
        "validation/y/b.png": None, "validation/y/b.xml": build_voc(),
    },
    "another computer's data.yaml": {
        "images/early/a.jpg": None, "labels/early/a.txt": YOLO,
        "images/late/b.jpg": None, "labels/late/b.txt": YOLO,
        "data.yaml": "path: D:\\sets\ntrain: D:\\sets\\images\\early\nval: /home/x/images/late/\n"
        "test:\nnames:\n  0: crop\n  1: weed\n",
    },
    "Roboflow YOLO": {
        "train/images/a.jpg": None, "train/labels/a.txt": YOLO,
        "valid/images/b.jpg": None, "valid/labels/b.txt": YOLO,
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        f"nc: 2\n{NAMES}",
    },
    "data.yaml with lists": {
        "images/a.jpg": None, "labels/a.txt": YOLO, "images/b.jpg": None, "labels/b.txt": YOLO,
        "one.txt": "./images/a.jpg", "two.txt": "./images/b.jpg",
        "set.yml": f"train: one.txt\nval: [two.txt]\n{NAMES}",
    },
    "CVAT YOLO": {
        "obj_train_data/a.jpg": None, "obj_train_data/a.txt": YOLO, "obj.names": CLASSES,
        "obj_valid_data/b.jpg": None, "obj_valid_data/b.txt": YOLO,
        "train.txt": "data/obj_train_data/a.jpg", "valid.txt": "data/obj_valid_data/b.jpg",
    },
    "directories of any name": {
        "weedImages/a.jpg": None, "annotation_YOLO_txt/a.txt": YOLO, "classes.txt": CLASSES,
        "weedImages/b.jpg": None, "annotation_YOLO_txt/b.txt": YOLO,
        "train.txt": "a", "val.txt": "b",
    },
    "COCO": {
        "train2017/a.jpg": None, "annotations/instances_train2017.json": build_coco("a.jpg"),
        "val2017/b.jpg": None, "annotations/instances_val2017.json": build_coco("b.jpg"),
    },
    "Roboflow COCO": {
        "train/a.jpg": None, "train/_annotations.coco.json": build_coco("a.jpg"),
        "valid/b.jpg": None, "valid/_annotations.coco.json": build_coco("..\\valid\\b.jpg"),
    },
    "two formats, which agree": {
        "train/a.jpg": None, "train/a.xml": build_voc(), "train/a.txt": YOLO,
        "val/b.jpg": None, "val/b.txt": YOLO, "classes.txt": CLASSES,
    },
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_equal_records(layout):
    dataset = inspect_files(LAYOUTS[layout] | UNRELATED_FILES)
    assert list_issues(dataset) == []
    assert dataset.classes == ("crop", "weed")
    stems = get_stems_by_split(dataset)
    assert {split: [*map(str.lower, stems[split])] for split in stems} == dict(
        train=["a"], val=["b"]
    )
    assert [get_boxes(dataset, image) for image in dataset.images] == [BOXES] * 2


def test_duplicate_file_names_are_matched_within_their_split():
    files = {"images/train/1.jpg": None, "labels/train/1.txt": YOLO, "classes.txt": CLASSES}
    files |= {"images/val/1.jpg": None, "labels/val/1.txt": "", "labels/test/1.txt": YOLO}
    dataset = inspect_files(files)
    assert [(image.name, len(image.boxes)) for image in dataset.images] == [
        ("images/train/1.jpg", 2),
        ("images/val/1.jpg", 0),
    ]
    assert list_issues(dataset) == [("orphan_labels", "1.txt", None)]


def test_load_dataset_accepts_data_yaml_or_coco_file():
    root = write_files(LAYOUTS["COCO"] | {"labels/a.txt": "1 .5 .5 .1 .1", "classes.txt": CLASSES})
    assert "conflicting_labels" in [issue.kind for issue in inspect_dataset(root).issues]
    only_val = load_dataset(root / "annotations/instances_val2017.json")
    assert get_stems_by_split(only_val) == dict(val=["b"])
    write_files(LAYOUTS["Roboflow YOLO"], "far")
    Path("configs").mkdir()
    Path("configs/d.yaml").write_text(f"path: ../far\ntrain: valid/images\nval: train\n{NAMES}")
    assert get_stems_by_split(load_dataset(Path("configs/d.yaml"))) == dict(train=["b"], val=["a"])


ENCODERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "ansi": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
ACCENTED = [("blé", *BOXES[0][1:]), BOXES[1]]
FORMATS = {
    "voc": {
        "é.xml": '<?xml version="1.0" encoding="utf-8"?>\n' + build_voc(ACCENTED),
        "train.txt": "é\n",
    },
    "yolo": {"é.txt": YOLO, "classes.txt": "blé\nweed\n"},
    "yaml": {"é.txt": YOLO, "data.yaml": "nc: 2\nnames:\n- blé\n- weed\n"},
    "coco": {"all.json": build_coco("é.jpg", boxes=ACCENTED, classes=("blé", "weed"))},
    "labelme": {"é.json": build_labelme("é.jpg", ACCENTED)},
}


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("format", FORMATS)
def test_encoding_and_line_endings_do_not_change_boxes(format, encoder):
    files = {name: ENCODERS[encoder](text) for name, text in FORMATS[format].items()}
    if (
        encoder == "empty rows" and "classes.txt" in files
    ):  # a blank line between classes is ambiguous
        files["classes.txt"] = "\nblé  \nweed\n\n"
    options = ReadOptions(encoding="cp1252" if encoder == "ansi" else None)
    dataset = inspect_files({"é.jpg": None} | files, options)
    assert list_issues(dataset) == []
    assert get_boxes(dataset, dataset.images[0]) == ACCENTED


@pytest.mark.parametrize(
    "row",
    [
        "1\t0.7\t0.5\t0.4\t0.8",
        "  1.0   .7 5e-1 0.4 0.8  # a note",
        "1,0.7,0.5,0.4,0.8",
        "1, 0.7, 0.5, 0.4, 0.8,",
        "1 0,7 0,5 0,4 0,8",
        "1;0,7;0,5;0,4;0,8",
        "1 0.5 0.1 0.9 0.3 0.7 0.9 0.6 0.5",
    ],
)
def test_yolo_reader_accepts_delimiter_and_number_variants(row):
    dataset = inspect_files({"a.jpg": None, "a.txt": row, "classes.txt": CLASSES})
    assert (get_boxes(dataset, dataset.images[0]), list_issues(dataset)) == (BOXES[1:], [])


def test_coco_reader_parses_weedcoco_roles_polygons_and_none_category():
    names = ("crop: triticum aestivum", "weed: triticum aestivum (BBCH10-12)", "none")
    annotations = [
        dict(id=1, image_id=0, category_id=1, segmentation=[[10, 20, 50, 30, 30, 60]]),
        dict(id=2, image_id=1, category_id=3),
        dict(id=3, image_id=2, category_id=2),
    ]
    file_names = ("a.jpg", "b.jpg", "c.jpg")
    labels = build_coco(
        *file_names, boxes=[], classes=names, annotations=annotations, agcontexts=[]
    )
    files = {f"images/{name}": None for name in file_names}
    dataset = inspect_files(files | {"weedcoco.json": labels})
    assert dataset.roles == {names[0]: "crop", names[1]: "weed"}
    assert [get_boxes(dataset, image) for image in dataset.images] == [
        [(names[0], 10, 20, 50, 60)],
        [],
    ]
    assert list_issues(dataset) == [("no_box", "weedcoco.json", None)]


def test_roboflow_root_category_is_not_class():
    content = json.loads(build_coco("a.jpg"))
    root_category = dict(id=0, name="plants", supercategory="none")
    categories = [dict(category, supercategory="plants") for category in content["categories"]]
    content["categories"] = [root_category, *categories]
    dataset = inspect_files({"a.jpg": None, "labels.json": json.dumps(content)})
    assert dataset.classes == ("crop", "weed")


def test_classes_are_matched_by_name_across_files():
    swapped = {
        "val.json": build_coco("b.jpg", classes=("weed", "crop")),
        "train.json": build_coco("a.jpg"),
    }
    swapped |= {"test/c.txt": "1 .15 .4 .2 .4\n0 .7 .5 .4 .8", "test/classes.txt": "weed\ncrop"}
    files = {"a.jpg": None, "b.jpg": None, "test/c.jpg": None} | swapped
    dataset = inspect_dataset(write_files(files), resplit=True)
    assert [get_boxes(dataset, image) for image in dataset.images] == [BOXES] * 3


def test_read_options_select_rename_and_assign_roles():
    files = {"a.jpg": None, "a.xml": build_voc(), "b.jpg": None, "b.xml": build_voc(BOXES[:1])}
    files |= {"c.jpg": None, "c.xml": build_voc([])}
    dataset = inspect_files(files, ReadOptions(["dock"], dict(weed="dock"), dict(dock="weed")))
    assert (dataset.classes, dataset.roles) == (("dock",), dict(dock="weed"))
    assert [(image.name, len(image.boxes)) for image in dataset.images] == [
        ("a.jpg", 1),
        ("c.jpg", 0),
    ]
    assert list_issues(dataset) == [("class_left_out", "set", None)]
    with pytest.raises(UserError, match=r"rename names 'wede'.*\['crop', 'weed'\]"):
        inspect_files(files, ReadOptions(rename=dict(wede="dock")))


def test_load_dataset_rereads_edited_label_file():
    root = write_files({"a.jpg": None, "a.txt": "0 .5 .5 .2 .2", "classes.txt": CLASSES})
    assert load_dataset(root).images[0].labels.tolist() == [0]
    (root / "a.txt").write_text("1 .5 .5 .2 .2")
    assert load_dataset(root).images[0].labels.tolist() == [1]


@needs_real_images
@pytest.mark.parametrize(
    ("name", "image_counts", "box_counts"),
    [
        ("soy", [706, 139, 155], dict(caruru_weed=451, grassy_weed=427, soy_plant=13_951)),
        ("sesame", [376, 88, 116], dict(crop=797, weed=224)),
        ("seedlings", [286, 66, 66], dict(crop=4, weed=2758)),
    ],
)
def test_load_dataset_counts_images_and_boxes_of_real_datasets(name, image_counts, box_counts):
    dataset = load_dataset(SHARED / name)
    assert [len(images) for images in dataset.splits.values()] == image_counts
    assert (
        dict(zip(dataset.classes, dataset.count_boxes(dataset.images), strict=True)) == box_counts
    )
