"""Unreviewed pseudo-labels are trained on, and never become val, test or background."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dataset_builders import (
    build_voc,
    get_boxes,
    get_stems_by_split,
    make_soil_image,
    write_files,
)
from tests.support import make_detections
from weedet_mm.data import commands
from weedet_mm.data.formats.pseudo_labels import mark_yolo_rows, read_yolo_marks
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import SplitOptions
from weedet_mm.data.splitting.held_out import add_missing_splits
from weedet_mm.deploy.inference.predict import predict
from weedet_mm.errors import UserError
from weedet_mm.runtime.base_detector import BaseDetector

BOXES = [("crop", 10, 20, 50, 60), ("weed", 100, 10, 180, 90)]
BLACK = np.zeros((100, 200, 3), np.uint8)
each_format = pytest.mark.parametrize("format", ["voc", "yolo", "coco"])


class FixedDetector(BaseDetector):
    """Reports `BOXES` in a 200x100 image, unless it is black."""

    def __init__(self):
        super().__init__(["crop", "weed"], {}, (200, 100), None, 0.5)

    def infer(self, input_image):
        fixed = make_detections([box[1:] for box in BOXES], [0.9, 0.8], [0, 1])
        return fixed if input_image.any() else fixed[:0]


def write_pseudo_labels(format, output_directory="set"):
    predict(FixedDetector(), "set", output_directory, draw=False, save_labels=format)


def make_field(annotated_count, unannotated_count):
    annotated_images = {
        f"old{index}.jpg": make_soil_image(index) for index in range(annotated_count)
    }
    labels = {f"old{index}.xml": build_voc(BOXES[:1]) for index in range(annotated_count)}
    unannotated_images = {
        f"new{index}.jpg": make_soil_image(100 + index) for index in range(unannotated_count)
    }
    return write_files(annotated_images | labels | unannotated_images)


def list_pseudo_label_stems(root):
    images = load_dataset(Path(root)).images
    return [image.path.stem for image in images if image.has_pseudo_labels]


@each_format
def test_pseudo_labels_are_counted_and_only_trained_on(format):
    root = make_field(10, 30)
    write_files({"empty.jpg": BLACK})
    write_pseudo_labels(format)
    dataset = load_dataset(root)
    issue_count = sum(issue.kind == "pseudo_label" for issue in dataset.issues)
    assert issue_count == (30 if format == "yolo" else 31)
    for split in (
        add_missing_splits(dataset, SplitOptions()),
        commands.split_dataset(root, Path("split")),
    ):
        stems = get_stems_by_split(split)
        assert [stem[:3] for stem in stems["val"] + stems["test"]] == ["old", "old"]
        assert len(stems["train"]) == 38
    assert get_boxes(dataset, dataset.images[0]) == BOXES


@pytest.mark.parametrize(("format", "pattern"), [("voc", "*.xml"), ("yolo", "*.txt")])
def test_marker_survives_copying_and_crlf_but_not_editing(format, pattern):
    make_field(0, 3)
    write_pseudo_labels(format, output_directory="predictions")
    for path in Path("predictions/labels").glob(pattern):
        Path("set", path.name).write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    edited = Path("set/new1").with_suffix(pattern[1:])
    edited.write_text(edited.read_text().replace(">10<", ">12<").replace("0.15", "0.16"))
    assert list_pseudo_label_stems("set") == ["new0", "new2"]


def test_an_edited_coco_image_counts_as_reviewed():
    make_field(0, 2)
    write_pseudo_labels("coco")
    path = Path("set/labels/drafts.json")
    content = json.loads(path.read_text())
    content["annotations"][0]["category_id"] = 2
    path.write_text(json.dumps(content))
    assert list_pseudo_label_stems("set") == ["new1"]


@each_format
def test_convert_dataset_preserves_marker(format):
    make_field(2, 2)
    write_pseudo_labels("voc")
    commands.convert_dataset(Path("set"), Path("converted"), None, format)
    assert list_pseudo_label_stems("converted") == ["new0", "new1"]


def test_pseudo_labels_are_left_out_of_a_predefined_test_split():
    annotated_images = [f"{split}/a.jpg" for split in ("train", "val", "test")]
    write_files(dict.fromkeys([*annotated_images, "test/b.jpg"]))
    write_files({name.replace(".jpg", ".xml"): build_voc() for name in annotated_images})
    write_pseudo_labels("voc")
    assert get_stems_by_split(load_dataset(Path("set")))["test"] == ["a"]


def test_an_image_with_no_yolo_detection_is_not_background_in_the_ultralytics_layout():
    write_files({f"images/{index}.jpg": None for index in range(12)} | {"images/empty.jpg": BLACK})
    predict(FixedDetector(), "set/images", "set", draw=False, save_labels="yolo")
    assert "empty" not in get_stems_by_split(load_dataset(Path("set")))["unsplit"]


def test_reviewed_labels_in_another_directory_take_precedence():
    write_files({"a.jpg": None, "annotations/a.xml": build_voc(BOXES[1:])})
    write_pseudo_labels("yolo")
    dataset = load_dataset(Path("set"))
    assert get_boxes(dataset, dataset.images[0]) == BOXES[1:]


@pytest.mark.parametrize("class_list", ["weed\ncrop\n", "dog\nperson\nweed\n"])
def test_a_class_list_that_labelimg_rewrote_stops_training(class_list):
    make_field(0, 2)
    write_pseudo_labels("yolo")
    write_files({"labels/classes.txt": class_list, "labels/new0.txt": "0 0.700000 0.5 0.4 0.8\n"})
    with pytest.raises(UserError, match=r"new1\.txt: class 0 was not .*LabelImg"):
        load_dataset(Path("set"))


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_images_with_one_stem_each_get_pseudo_labels(format):
    write_files({"a.jpg": None, "a.png": None})
    write_pseudo_labels(format)
    assert list_pseudo_label_stems("set") == ["a", "a"]


fractions = st.lists(st.floats(0, 1), min_size=4, max_size=4)


@given(st.lists(st.tuples(st.integers(0, 30), fractions), min_size=1, max_size=5))
def test_the_yolo_mark_changes_no_value_and_detects_a_deleted_row(boxes):
    rows = [" ".join([str(label), *(f"{value:.8f}" for value in box)]) for label, box in boxes]
    marked = mark_yolo_rows(rows, ["weed"] * len(rows))
    assert np.loadtxt(marked) == pytest.approx(np.loadtxt(rows), abs=1e-8)
    assert read_yolo_marks(marked).keys() == {label for label, _ in boxes}
    assert not read_yolo_marks(marked[1:])
    assert not read_yolo_marks(rows)
