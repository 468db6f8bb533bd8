import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from tests.dataset_builders import build_coco, build_voc, get_boxes, write_files
from weedet_mm.cli import main
from weedet_mm.data import commands, writer
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.offline_augmentation import OFFLINE_AUGMENTATIONS
from weedet_mm.data.options import ReadOptions
from weedet_mm.data.splitting.leakage import find_leak_issues
from weedet_mm.registry import TRANSFORMS

NAMES = ("zea mays", "no", "007", "a<b & 'c': d", "小麦")
corners = st.tuples(st.floats(0, 150), st.floats(0, 60), st.floats(2, 50), st.floats(2, 40))
boxes = st.lists(st.tuples(st.sampled_from(NAMES), corners), max_size=4).map(
    lambda rows: [(name, x, y, x + width, y + height) for name, (x, y, width, height) in rows]
)


@settings(max_examples=20)
@given(boxes, boxes, st.permutations(["voc", "yolo", "coco"]))
def test_convert_dataset_preserves_labels_in_any_format_order(train, val, formats):
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = {
            "train/a.b.jpg": None,
            "train/l.json": build_coco("a.b.jpg", boxes=train, classes=NAMES),
        }
        files |= {
            "val/a.b.png": None,
            "val/l.json": build_coco("a.b.png", boxes=val, classes=NAMES),
        }
        source, options = (
            write_files(files, Path(temporary_directory, "set")),
            ReadOptions(roles={"no": "crop"}),
        )
        for format in formats:
            commands.convert_dataset(source, source.with_name(format), options, format)
            source, options = source.with_name(format), None
            dataset = load_dataset(source)
            assert (dataset.classes, dataset.roles) == (NAMES, {"no": "crop"})
            for split, expected in dict(train=train, val=val).items():
                (image,) = dataset.splits[split]
                actual = get_boxes(dataset, image)
                assert [row[0] for row in actual] == [row[0] for row in expected]
                assert [row[1:] for row in actual] == [
                    pytest.approx(row[1:], abs=0.011) for row in expected
                ]


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_convert_leaves_out_image_with_only_crowd_regions(format):
    content = json.loads(build_coco("a.jpg", "b.jpg"))
    for annotation in content["annotations"][2:]:
        annotation["iscrowd"] = 1
    source = write_files({"a.jpg": None, "b.jpg": None, "all.json": json.dumps(content)})
    commands.convert_dataset(source, Path("out"), None, format)
    assert [image.name for image in load_dataset(Path("out")).images] == ["a.jpg"]


def test_data_convert_writes_expected_coordinates():
    write_files({"a.jpg": None, "a.xml": build_voc()})
    for format in ("yolo", "coco"):
        arguments = ["data", "convert", "set", "--format", format, "--out", format]
        assert main([*arguments, "--classes", "weed"]) == 0
    assert np.loadtxt("yolo/labels/a.txt").tolist() == [0, 0.7, 0.5, 0.4, 0.8]
    (annotation,) = json.loads(Path("coco/annotations/all.json").read_text())["annotations"]
    assert (annotation["bbox"], annotation["category_id"]) == ([100, 10, 80, 80], 1)
    assert Path("coco/images/a.jpg").read_bytes() == Path("set/a.jpg").read_bytes()


@pytest.mark.parametrize("output_directory", ["set", "set/inside", "taken"])
def test_data_convert_rejects_nonempty_or_nested_output_directory(output_directory):
    write_files({"a.jpg": None, "a.xml": build_voc()})
    write_files({"mine.txt": "mine"}, "taken")
    before = sorted(Path().rglob("*"))
    assert main(["data", "convert", "set", "--format", "yolo", "--out", output_directory]) == 1
    assert sorted(Path().rglob("*")) == before


def test_data_convert_removes_partial_output_on_failure(monkeypatch, field):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "write_json", fill_disk)
    assert main(["data", "convert", str(field), "--format", "coco", "--out", "out"]) == 1
    assert list(Path().iterdir()) == []


@given(
    st.sampled_from(list(OFFLINE_AUGMENTATIONS)),
    st.integers(120, 160),
    st.integers(80, 160),
    st.data(),
)
def test_offline_augmentation_keeps_box_on_object(kind, width, height, data):
    x, y = data.draw(st.integers(0, width - 30)), data.draw(st.integers(0, height - 20))
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + 20, x : x + 30, 1] = 255
    results = dict(img=image, gt_bboxes=HorizontalBoxes([[x, y, x + 30, y + 20]]))
    results = TRANSFORMS.build(dict(type="RandomExpansion", kinds=[kind], prob=1))(results)
    assert not np.array_equal(results["img"], image) or kind.startswith("mirror")
    rows, columns = np.nonzero(np.diff(results["img"][..., :2].astype(int))[..., 0] > 100)
    plant_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    tolerance = 1.2 if kind == "rotate45" else 1e-4
    assert results["gt_bboxes"].tensor[0].tolist() == pytest.approx(plant_box, abs=tolerance)


def test_data_expand_augments_only_train_split(field):
    assert main(["data", "expand", str(field), "--out", "out", "--format", "voc"]) == 0
    before, after = load_dataset(field), load_dataset(Path("out"))
    assert [len(images) for images in after.splits.values()] == [16 * 7, 4, 4]
    train_boxes = [dataset.count_boxes(dataset.splits["train"]) for dataset in (before, after)]
    assert (7 * train_boxes[0]).tolist() == train_boxes[1].tolist()
    assert (after.issues, find_leak_issues(after)) == ([], [])
    assert Path("out/preview/expansions.jpg").exists()
