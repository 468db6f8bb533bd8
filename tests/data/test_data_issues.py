"""Each issue is reported with its file and line, and is repaired only if that is unambiguous."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.dataset_builders import (
    BOXES,
    CLASSES,
    YOLO,
    build_coco,
    build_labelme,
    build_voc,
    get_boxes,
    inspect_files,
    list_issues,
    write_files,
)
from weedet_mm.cli import main
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions
from weedet_mm.errors import UserError
from weedet_mm.runtime.images import load_image


def test_voc_file_with_no_size_takes_image_size():
    dataset = inspect_files({"a.jpg": None, "a.xml": build_voc(width=0, height=0)})
    assert (dataset.images[0].size, get_boxes(dataset, dataset.images[0])) == ((200, 100), BOXES)
    assert list_issues(dataset) == [("missing_size", "a.xml", None)]


def encode_oriented_image(orientation, box):
    """Return a 200x100 JPEG that is black except for `box`, and `box` after EXIF transposition."""
    stored, exif, file = Image.new("RGB", (200, 100)), Image.Exif(), io.BytesIO()
    stored.paste("white", box)
    exif[0x0112] = orientation
    stored.save(file, "JPEG", exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(file)).convert("L").point(lambda v: v > 128)
    return file.getvalue(), upright.getbbox()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled_as", ["upright", "stored", "upright, with the stored size"])
def test_exif_frame_is_inferred_for_every_quarter_rotation(orientation, labelled_as):
    stored_box = (
        (120, 10, 170, 40) if orientation < 7 or labelled_as == "stored" else (20, 5, 60, 40)
    )
    image, upright_box = encode_oriented_image(orientation, stored_box)
    annotated_box = stored_box if labelled_as == "stored" else upright_box
    size = (100, 200) if labelled_as == "upright" else (200, 100)
    dataset = inspect_files({"a.jpg": image, "a.xml": build_voc([("weed", *annotated_box)], *size)})
    assert get_boxes(dataset, dataset.images[0]) == [("weed", *upright_box)]
    x1, y1, x2, y2 = upright_box
    assert load_image(Path("set/a.jpg"))[0][y1:y2, x1:x2].min() > 128
    assert [issue.kind for issue in dataset.issues] == ["exif_clash"] * (size == (200, 100))


def test_box_that_fits_both_orientations_requires_exif_frame():
    image, upright_box = encode_oriented_image(6, (10, 20, 50, 60))
    files = {"a.jpg": image, "a.xml": build_voc(BOXES[:1])}
    with pytest.raises(UserError, match="--exif-frame"):
        load_dataset(write_files(files))
    dataset = inspect_files(files, ReadOptions(exif_frame="stored"))
    assert get_boxes(dataset, dataset.images[0]) == [("crop", *upright_box)]


def test_class_index_out_of_range_is_error_with_file_and_line():
    root = write_files(
        {"a.jpg": None, "a.txt": "0 .5 .5 .1 .1\n\n2 .5 .5 .1 .1", "classes.txt": "weed"}
    )
    with pytest.raises(UserError, match=r"errors \(1\).*\n.*a\.txt:3: class 2, but .*classes\.txt"):
        load_dataset(root)


def test_yolo_overshoot_is_clipped_and_pixel_coordinates_are_rejected(caplog):
    rows = "0 0.95 0.5 0.14 0.2\n1 0.7 0.5 0.4 0.8\n"
    dataset = inspect_files(
        {"a.jpg": None, "a.txt": f"{rows}1 140 50 80 80", "classes.txt": CLASSES}
    )
    assert get_boxes(dataset, dataset.images[0]) == [("crop", 176, 40, 200, 60), BOXES[1]]
    assert list_issues(dataset) == [("box_past_edge", "a.txt", 1), ("impossible_box", "a.txt", 3)]
    load_dataset(write_files({"a.txt": rows}))
    assert "Repaired in memory: box past edge (1)" in caplog.text


@pytest.mark.parametrize(
    ("files", "is_background"),
    [
        ({"a.xml": build_voc(), "b.xml": build_voc([])}, True),
        ({"a.txt": YOLO, "b.txt": ""}, True),
        ({"a.json": build_coco("a.jpg"), "b.json": build_coco("b.jpg", boxes=[])}, True),
        ({"a.xml": build_voc()}, False),
        ({"a.txt": YOLO}, False),
        ({"a.json": build_coco("a.jpg")}, False),
    ],
)
def test_background_image_is_kept_and_unlabelled_image_is_skipped(files, is_background):
    dataset = inspect_files({"a.jpg": None, "b.jpg": None, "classes.txt": CLASSES} | files)
    assert [len(image.boxes) for image in dataset.images] == ([2, 0] if is_background else [2])
    assert is_background or list_issues(dataset) == [("unlabelled_photo", "b.jpg", None)]


def build_png_header(width, height):
    def build_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + build_chunk(b"IHDR", header) + build_chunk(b"IDAT", b"")


ENTITIES = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>'
TWO_IDS = build_coco("a.jpg", images=[dict(id=0, file_name="a.jpg"), dict(id=0, file_name="b.jpg")])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("files", "expected_issue", "expected_text"),
    [
        ({"a.xml": build_voc()[:-30]}, ("unreadable_labels", "a.xml", 6), "not valid XML"),
        ({"a.xml": ""}, ("unreadable_labels", "a.xml", None), "empty"),
        ({"a.txt": YOLO, "data.yaml": ""}, ("unreadable_labels", "data.yaml", None), "empty"),
        ({"a.xml": ENTITIES}, ("unreadable_labels", "a.xml", None), "entities"),
        ({"a.xml": " " * 17_000_000}, ("unreadable_labels", "a.xml", None), "limit of 16 MB"),
        (
            {"a.xml": build_voc([("weed", 1, 2, "", 9)])},
            ("unreadable_labels", "a.xml", 3),
            "four numbers",
        ),
        (
            {"a.xml": build_voc([BOXES[0], ("weed", 1, 2, "nan", 9)])},
            ("impossible_box", "a.xml", 5),
            "number",
        ),
        (
            {"a.xml": build_voc([("weed", 0.1, 0.2, 0.5, 0.6)])},
            ("impossible_box", "a.xml", 3),
            "fractions",
        ),
        ({"a.xml": build_voc(width=400, height=200)}, ("size_mismatch", "a.xml", None), "400x200"),
        ({"a.xml": build_voc(), "a.png": None}, ("ambiguous_photo", "a.xml", None), "both"),
        (
            {"a.xml": build_voc(BOXES[:1]), "a.txt": YOLO},
            ("conflicting_labels", "a.txt", None),
            "a.xml",
        ),
        (
            {"annotations.xml": "<annotations/>"},
            ("unreadable_labels", "annotations.xml", None),
            "CVAT",
        ),
        ({"a.txt": "0 .5 .5 .1 .1 .9"}, ("unreadable_labels", "a.txt", 1), "5 numbers"),
        ({"a.txt": "weed .5 .5 .1 .1"}, ("unreadable_labels", "a.txt", 1), "expected numbers"),
        ({"a.txt": "0 .5 .5 -.1 .1"}, ("impossible_box", "a.txt", 1), "negative"),
        (
            {"a.txt": YOLO, "d.yaml": "names: [weed, crop]"},
            ("conflicting_labels", "classes.txt", None),
            "d.yaml",
        ),
        (
            {"a.txt": YOLO, "d.yaml": "nc: 3\nnames: [a, b]"},
            ("unreadable_labels", "d.yaml", None),
            "nc",
        ),
        ({"a.txt": YOLO, "val.txt": "\nz.jpg"}, ("missing_photo", "val.txt", 2), "z.jpg"),
        ({"l.json": build_coco("a.jpg", "z.jpg")}, ("missing_photo", "l.json", None), "z.jpg"),
        (
            {"l.json": build_coco("a.jpg")[:60]},
            ("unreadable_labels", "l.json", 6),
            "not valid JSON",
        ),
        (
            {"a.xml": build_voc(), "val.json": ""},
            ("unreadable_labels", "val.json", 1),
            "not valid JSON",
        ),
        ({"l.json": TWO_IDS}, ("unreadable_labels", "l.json", None), "two images"),
        (
            {"a.xml": build_voc(), "a.jpg": b"text"},
            ("unreadable_photo", "a.jpg", None),
            "not an image",
        ),
        (
            {"a.xml": build_voc(), "a.jpg": build_png_header(13_000, 12_000)},
            ("unreadable_photo", "a.jpg", None),
            "150 megapixels",
        ),
        (
            {"a.xml": build_voc(), "a.jpg": build_png_header(10**6, 10**6)},
            ("unreadable_photo", "a.jpg", None),
            "150 megapixels",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_dataset_rejects_invalid_annotations(files, expected_issue, expected_text):
    dataset = inspect_files({"a.jpg": None, "classes.txt": CLASSES} | files)
    (error,) = [issue for issue in dataset.issues if issue.severity == "error"]
    assert (error.kind, error.file.name, error.line) == expected_issue
    assert expected_text in error.message
    with pytest.raises(UserError, match=expected_text):
        load_dataset(Path("set"))


def test_inspect_dataset_repairs_unambiguous_issues():
    boxes = [("crop", 50, 60, 10, 20), ("weed", 5, 5, 5, 9), (" Weed\t", *BOXES[1][1:])]
    dataset = inspect_files(
        {
            "a.jpg": None,
            "a.xml": build_voc(boxes),
            "b.jpg": None,
            "b.xml": build_voc(BOXES + BOXES[1:]),
        }
    )
    assert get_boxes(dataset, dataset.images[0]) == BOXES
    assert list_issues(dataset) == [
        ("swapped_corners", "a.xml", 3),
        ("empty_box", "a.xml", 5),
        ("repeated_box", "b.xml", 7),
        ("class_case", "a.xml", 7),
    ]


def test_load_image_scales_16_bit_image_to_8_bits():
    Image.fromarray(np.full((8, 8), 100 << 8, np.uint16)).save("deep.png")
    assert (load_image(Path("deep.png"))[0] == 100).all()


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_inspect_dataset_does_not_raise_for_corrupt_label_file(data):
    files = {
        "a.xml": build_voc(),
        "b.txt": YOLO,
        "c.json": build_coco("c.jpg"),
        "d.yaml": "train: .\nnames: [crop, weed]",
        "e.json": build_labelme("e.jpg"),
    }
    name = data.draw(st.sampled_from(list(files)))
    offset = data.draw(st.integers(0, len(files[name])))
    inserted_text = data.draw(
        st.sampled_from(["", "-", "e999", "null", "[]", '"', "<", "\0", "{", ":", "9" * 400])
    )
    files[name] = (
        files[name][:offset] + inserted_text + files[name][offset + data.draw(st.integers(0, 6)) :]
    )
    for image in inspect_files(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "e.jpg"]) | files).images:
        assert (image.boxes[:, :2] >= -0.5).all()
        assert (image.boxes[:, 2:] <= (200.5, 100.5)).all()
        assert (image.boxes[:, 2:] > image.boxes[:, :2]).all()


def test_data_check_reports_all_issues_and_modifies_no_file(capsys):
    root = write_files(
        {"train/a.jpg": None, "train/a.txt": YOLO, "val/b.txt": "5 .5 .5 .1 .1", "val/z.txt": YOLO}
        | {"classes.txt": "crop\nweed\n$\\frac$\n"}
    )
    (root / "val/b.jpg").write_bytes((root / "train/a.jpg").read_bytes())
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    for _ in range(2):  # the report's figures are not part of the dataset
        assert main(["data", "check", "set", "--json", "--out", "set/report"]) == 1
        report = json.loads(capsys.readouterr().out)
        assert (report["photos"], report["boxes"]) == (2, 2)
        assert report["classes"] == {"crop": 1, "weed": 1, "$\\frac$": 0}
        kinds = [issue["kind"] for issue in report["faults"]]
        assert kinds == ["unknown_class", "orphan_labels", "leak", "duplicate"]
    assert {path: path.read_bytes() for path in before} == before
    for name in ("classes.png", "box_sizes.png", "samples.jpg"):
        assert load_image(root / "report" / name)[0].std() > 5
    main(["data", "check", "set"])
    assert "b.txt:1: class 5" in capsys.readouterr().out
