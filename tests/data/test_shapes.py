"""Masks, rotations, LabelMe shapes, long YOLO rows and EXIF frames all give the right box."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as mask_api

from tests.dataset_builders import (
    BOXES,
    CLASSES,
    build_coco,
    build_labelme,
    build_voc,
    get_boxes,
    inspect_files,
    list_errors,
    list_issues,
    write_files,
)
from weedet_mm.data.formats.geometry import compute_mask_box, compute_rotated_box
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError

# The box (90, 10, 92, 40) in a 200x100 image, by columns.
MASK = dict(size=[100, 200], counts=[9010, 30, 70, 30, 10860])


def build_coco_files(*annotations, classes=("crop", "weed"), **fields):
    entries = [dict(id=1, image_id=0, category_id=2) | entry for entry in annotations]
    text = build_coco("a.jpg", boxes=[], classes=classes, annotations=entries, **fields)
    return {"a.jpg": None, "labels.json": text}


def get_first_boxes(dataset):
    return get_boxes(dataset, dataset.images[0])


@pytest.mark.parametrize(
    "annotations",
    [
        [dict(segmentation=MASK, attributes={}), dict(bbox=[1, 1, 9, 9], iscrowd=0)],
        [dict(bbox=[90, 10, 2, 30])],
    ],
    ids=["CVAT mask", "only iscrowd in its class"],
)
def test_ambiguous_iscrowd_is_error_until_it_is_set(annotations):
    root = write_files(build_coco_files(*(dict(iscrowd=1) | entry for entry in annotations)))
    with pytest.raises(UserError, match=r"labels\.json: 1 annotations of weed.*--iscrowd"):
        load_dataset(root)
    for setting, is_crowd in dict(object=False, ignore=True).items():
        dataset = load_dataset(root, ReadOptions(iscrowd=setting))
        assert get_first_boxes(dataset)[0] == ("weed", 90, 10, 92, 40)
        assert (dataset.images[0].crowd[0], dataset.issues) == (is_crowd, [])


def test_coco_crowd_region_is_ignored_with_warning():
    dataset = inspect_files(
        build_coco_files(dict(segmentation=MASK, iscrowd=1), dict(bbox=[1, 1, 9, 9]))
    )
    assert dataset.images[0].crowd.tolist() == [True, False]
    assert list_issues(dataset) == [("crowd_region", "labels.json", None)]


@given(st.integers(0, 150), st.integers(0, 60), st.integers(1, 50), st.integers(1, 40))
def test_compute_mask_box_encloses_compressed_mask(x, y, width, height):
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[y : y + height, x : x + width] = 1
    counts = mask_api.encode(mask)["counts"].decode()
    assert compute_mask_box(MASK | dict(counts=counts)) == (x, y, x + width, y + height)


@pytest.mark.parametrize("bbox", [{}, dict(bbox=[]), dict(bbox=[0, 0, 0, 0])])
def test_mask_gives_box_when_bbox_is_absent(bbox):
    dataset = inspect_files(build_coco_files(dict(segmentation=MASK) | bbox))
    assert (get_first_boxes(dataset), dataset.issues) == ([("weed", 90, 10, 92, 40)], [])


@pytest.mark.parametrize(
    "change",
    [dict(size=[200, 100]), dict(counts=[9010, 30]), dict(counts=[-1, 20001]), dict(counts=None)],
)
def test_malformed_mask_is_error(change):
    dataset = inspect_files(build_coco_files(dict(segmentation=MASK | change)))
    assert list_errors(dataset) == [("unreadable_labels", "labels.json")]


@pytest.mark.parametrize("name", ["none (stubble)", "None: soil"])
def test_weedcoco_none_is_not_class(name):
    dataset = inspect_files(build_coco_files({}, classes=("weed", name), agcontexts=[]))
    assert (dataset.classes, get_first_boxes(dataset), dataset.issues) == (("weed",), [], [])


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize(
    ("box", "degrees", "expected"),
    [
        ((24, 42, 104, 54), 90, (58, 8, 70, 88)),
        ((24, 42, 104, 54), 0, (24, 42, 104, 54)),
        ((50, 40, 70, 60), 315, (45.86, 35.86, 74.14, 64.14)),
        ((24, 4, 104, 16), 90, (58, 0, 70, 50)),
    ],
)
def test_cvat_rotation_gives_enclosing_box(format, box, degrees, expected):
    x1, y1, x2, y2 = box
    files = build_coco_files(
        dict(bbox=[x1, y1, x2 - x1, y2 - y1], attributes=dict(rotation=degrees))
    )
    if format == "voc":
        rotation = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
        text = build_voc([("weed", *box)]).replace(
            "</bndbox>", f"</bndbox><attributes>{rotation}</attributes>"
        )
        files = {"a.jpg": None, "a.xml": text}
    assert get_first_boxes(load_dataset(write_files(files))) == [("weed", *expected)]


@given(st.floats(1, 90), st.floats(1, 90), st.floats(-360, 360))
def test_compute_rotated_box_matches_opencv(width, height, degrees):
    points = cv2.boxPoints(((width / 2, height / 2), (width, height), degrees))
    expected = [*points.min(axis=0), *points.max(axis=0)]
    assert compute_rotated_box((0, 0, width, height), degrees) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("shape_type", "points"),
    [
        ("rectangle", [[80, 64], [48, 32]]),
        ("rectangle", [[48, 32], [80, 32], [80, 64], [48, 64]]),
        ("rotation", [[64, 32], [80, 48], [64, 64], [48, 48]]),
        ("circle", [[64, 48], [64, 32]]),
        ("mask", [[48, 32], [80, 64]]),
        (None, [[48, 32], [80, 40], [60, 64]]),
    ],
)
def test_labelme_shape_gives_enclosing_box(shape_type, points):
    shape = dict(label="weed", points=points, shape_type=shape_type)
    dataset = inspect_files({"a.jpg": None, "a.json": build_labelme("D:\\old\\a.jpg", [], [shape])})
    assert (get_first_boxes(dataset), dataset.issues) == ([("weed", 48, 32, 80, 64)], [])


def test_labelme_polygons_of_one_group_are_one_object():
    shapes = [
        dict(label="weed", points=[[x, 10], [x + 9, 10], [x, 30]], group_id=group)
        for x, group in ((10, 0), (50, None), (30, 0), (70, None))
    ]
    dataset = inspect_files({"a.jpg": None, "a.json": build_labelme("a.jpg", [], shapes)})
    assert [(box[1], box[3]) for box in get_first_boxes(dataset)] == [(10, 39), (50, 59), (70, 79)]


@pytest.mark.parametrize(
    "text",
    [
        build_labelme("a.jpg")[:90],
        build_labelme("a.jpg").replace("rectangle", "spline"),
        build_labelme("a.jpg", [], [dict(label="weed", points=[1, 2, 3, 4])]),
    ],
    ids=["truncated", "unknown shape", "flat points"],
)
def test_malformed_labelme_file_is_error(text):
    assert list_errors(inspect_files({"a.jpg": None, "a.json": text})) == [
        ("unreadable_labels", "a.json")
    ]


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.xml": build_voc().replace(
                "</annotation>", "<object><name>stem</name></object></annotation>"
            )
        },
        {
            "a.json": build_labelme(
                "a.jpg", shapes=[dict(label="stem", points=[[5, 5]], shape_type="point")]
            )
        },
    ],
)
def test_object_with_no_box_is_skipped_with_count(files, caplog):
    dataset = load_dataset(write_files({"a.jpg": None} | files))
    assert (dataset.classes, get_first_boxes(dataset)) == (("crop", "weed"), BOXES)
    assert "no box (1)" in caplog.text


@pytest.mark.parametrize("columns", ["0.87", "0.87 1", "0.7 0.6", "0.7 0.6 2"])
def test_yolo_extra_columns_are_error_until_yolo_rows_is_set(columns):
    root = write_files({"a.jpg": None, "a.txt": f"1 .7 .5 .4 .8 {columns}", "classes.txt": CLASSES})
    with pytest.raises(UserError, match=r"a\.txt:1: .*extra columns") as error:
        load_dataset(root)
    assert "--yolo-rows" in str(error.value)
    assert get_first_boxes(load_dataset(root, ReadOptions(yolo_rows="box"))) == BOXES[1:]


def test_yolo_triangle_is_polygon_by_setting_or_beside_longer_polygons():
    files = {"a.jpg": None, "a.txt": "1 .5 .1 .9 .3 .7 .9", "classes.txt": CLASSES}
    assert (
        get_first_boxes(load_dataset(write_files(files), ReadOptions(yolo_rows="polygon")))
        == BOXES[1:]
    )
    root = write_files({"b.jpg": None, "b.txt": "1 .5 .1 .9 .3 .7 .9 .6 .5"})
    assert get_first_boxes(load_dataset(root)) == BOXES[1:]


def encode_oriented_image(orientation, box, size=(200, 100)):
    """Return a JPEG that is black except for `box`, and that box after EXIF transposition."""
    image, exif, buffer = Image.new("L", size), Image.Exif(), io.BytesIO()
    image.paste(255, box)
    exif[0x0112] = orientation
    image.save(buffer, "JPEG", exif=exif, quality=95)
    transposed = ImageOps.exif_transpose(Image.open(buffer))
    return buffer.getvalue(), transposed.point(lambda value: value > 128).getbbox()


@pytest.mark.parametrize("format", ["voc", "yolo", "square", "no size"])
def test_exif_frame_stored_applies_to_every_orientation(format):
    box, files, expected = (10, 20, 50, 60), {"classes.txt": CLASSES}, []
    for orientation in range(1, 9):
        size = (100, 100) if format == "square" else (200, 100)
        files[f"{orientation}.jpg"], upright_box = encode_oriented_image(orientation, box, size)
        if format == "yolo":
            files[f"{orientation}.txt"] = "0 0.15 0.4 0.2 0.4"
        else:
            files[f"{orientation}.xml"] = build_voc(
                BOXES[:1], *((0, 0) if format == "no size" else size)
            )
        expected.append([("crop", *upright_box)])
    dataset = load_dataset(write_files(files), ReadOptions(exif_frame="stored"))
    assert [get_boxes(dataset, image) for image in dataset.images] == expected


def test_180_degree_rotation_is_ambiguous_when_other_labels_ignore_exif():
    files = {}
    for orientation in (3, 6):
        files[f"{orientation}.jpg"] = encode_oriented_image(orientation, BOXES[1][1:])[0]
        files[f"{orientation}.xml"] = build_voc(BOXES[1:])
    assert list_errors(inspect_files(files)) == [("exif_in_doubt", "3.xml")]
