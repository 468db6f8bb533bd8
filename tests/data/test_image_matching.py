"""A path that exists is used literally, and labels go only to their own image."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dataset_builders import (
    BOXES,
    CLASSES,
    YOLO,
    build_coco,
    build_labelme,
    build_voc,
    build_yolo_files,
    get_boxes_by_path,
    get_paths_by_split,
    get_stems_by_split,
    inspect_files,
    list_errors,
    list_issues,
    write_files,
)
from weedet_mm.data import commands
from weedet_mm.data.loading.image_index import ImageIndex
from weedet_mm.data.loading.loader import inspect_dataset, load_dataset
from weedet_mm.errors import UserError
from weedet_mm.runtime.images import IMAGE_SUFFIXES

NAMES = "names: [crop, weed]\n"
ROOT = Path("/absent/dataset")


@pytest.mark.parametrize(
    "files",
    [
        {"labels.json": build_coco("plot1/a.jpg")},
        {"labels.json": build_coco("D:\\survey\\plot1\\a.jpg")},
        {"labels.json": build_coco("plot3/a.jpg")},
        {"plot1/labels.json": build_coco("a.jpg")},
        {"annotations/instances_plot1.json": build_coco("a.jpg")},
        {"plot2/a.xml": build_voc(), "val.txt": "plot1/a.jpg"},
    ],
)
def test_missing_image_is_not_replaced_by_same_name_in_other_directory(files):
    dataset = inspect_files({"plot1/b.jpg": None, "plot2/a.jpg": None} | files)
    assert [kind for kind, _ in list_errors(dataset)] == ["missing_photo"]


@pytest.mark.parametrize(
    "files",
    [
        {"val/b.jpg": None, "train/a.jpg": None, "annotations/val.json": build_coco("a.jpg")},
        {"images/b.jpg": None, "images/old/a.jpg": None, "labels.json": build_coco("images/a.jpg")},
        {"2025/plot/a.jpg": None, "2026/plot/b.jpg": None, "l.json": build_coco("2026/plot/a.jpg")},
    ],
)
def test_missing_image_is_not_replaced_from_other_split_or_depth(files):
    assert [kind for kind, _ in list_errors(inspect_files(files))] == ["missing_photo"]


@pytest.mark.parametrize(
    ("label_path", "text"),
    [
        ("labels/plot1/a.txt", YOLO),
        ("labels/plot3/a.txt", YOLO),
        ("images/plot1/a.xml", build_voc()),
        ("annotation_voc/plot1/a.xml", build_voc()),
        ("labels/plot1/a.json", build_labelme("a.jpg")),
    ],
    ids=lambda value: value[:24],
)
def test_label_file_of_missing_image_is_orphan(label_path, text):
    files = build_yolo_files("images/plot1", "b") | {"images/plot2/a.jpg": None}
    dataset = inspect_files(files | {label_path: text, "classes.txt": CLASSES})
    assert list(get_boxes_by_path(dataset)) == ["images/plot1/b.jpg"]
    assert ("orphan_labels", Path(label_path).name, None) in list_issues(dataset)


@pytest.mark.parametrize(
    ("image_path", "label_path"),
    [
        ("fotos/plot1/a.jpg", "etiquetas/plot1/a.xml"),
        ("images/plot1/a.jpg", "Annotations/a.xml"),
        ("images/a.jpg", "labels/checked/a.xml"),
        ("plot1/rgb/a.jpg", "plot1/gt/a.xml"),
    ],
)
def test_label_directory_of_any_name_is_paired(image_path, label_path):
    assert get_boxes_by_path(inspect_files({image_path: None, label_path: build_voc()})) == {
        image_path: BOXES
    }


def test_directories_related_only_by_file_names_are_reported():
    dataset = inspect_files({"south/a.jpg": None, "north/a.xml": build_voc()})
    assert list_issues(dataset) == [("label_directory", "north", None)]


@pytest.mark.parametrize("written", ["/data/upload/7/a.jpg", "C:\\old\\images\\A.JPEG", "a"])
def test_path_from_other_computer_is_matched(written):
    dataset = inspect_files({"images/a.jpg": None, "result.json": build_coco(written)})
    assert (get_boxes_by_path(dataset), list_issues(dataset)) == ({"images/a.jpg": BOXES}, [])


def test_image_with_other_extension_is_reported():
    dataset = inspect_files({"a.png": None, "labels.json": build_coco("a.jpg")})
    assert list_issues(dataset) == [("image_suffix", "labels.json", None)]


def test_labelme_image_path_is_literal_and_must_agree_with_file_name():
    files = {"plot1/a.jpg": None, "plot2/a.jpg": None}
    dataset = inspect_files(files | {"json/a.json": build_labelme("..\\plot2\\a.jpg")})
    assert get_boxes_by_path(dataset) == {"plot2/a.jpg": BOXES}
    dataset = inspect_files({"plot1/b.jpg": None, "plot1/b.json": build_labelme("a.jpg")})
    assert list_errors(dataset) == [("ambiguous_photo", "b.json")]


relative_paths = st.builds(
    lambda directories, stem: "/".join([*directories, stem]),
    st.tuples(st.sampled_from(["2025", "2026"]), st.sampled_from(["north", "south", "east"])),
    st.sampled_from("ab"),
)


@given(st.sets(relative_paths, min_size=1), st.sets(relative_paths, min_size=1))
def test_index_matches_only_image_at_same_relative_path(image_names, label_names):
    index = ImageIndex([ROOT / f"images/{name}.jpg" for name in sorted(image_names)], ROOT)
    pairs = index.pair(ROOT / f"labels/{name}.txt" for name in sorted(label_names))
    for name in label_names:
        expected = [ROOT / f"images/{name}.jpg"] if name in image_names else []
        assert pairs[ROOT / f"labels/{name}.txt"] == expected
        assert index.find(f"D:/old/{name}.jpg", ROOT) == expected


@pytest.mark.parametrize("label_directory", ["labels", "gt"])
def test_index_lookups_grow_linearly_with_repeated_file_name(label_directory):
    def count_lookups(count):
        images = [ROOT / f"plot{number}/images/0.jpg" for number in range(count)]
        index = ImageIndex(images, ROOT)
        pairs = index.pair(image.parents[1] / label_directory / "0.txt" for image in images)
        matches = [index.find(f"D:/old/plot{number}/0.jpg", ROOT) for number in range(count)]
        assert list(pairs.values()) == matches == [[image] for image in images]
        return index.get_location.cache_info().hits

    assert count_lookups(200) < 5 * count_lookups(50)


@pytest.fixture
def farms():
    files = {}
    for farm in ("farm_a", "farm_b"):
        files |= build_yolo_files(f"{farm}/images/train", "0", "1", "2")
        files |= build_yolo_files(f"{farm}/images/val", "3")
    return write_files(files).resolve()


def list_farms_by_split(dataset):
    return {
        split: [image.path.parts[-4][-1] for image in images]
        for split, images in dataset.splits.items()
    }


@pytest.mark.parametrize("path", ["farm_a", "farm_a/data.yaml"])
@pytest.mark.parametrize(
    ("text", "train", "val"),
    [
        ("train: images/train\nval: ../farm_b/images/val", "aaa", "b"),
        ("train: [images/train, ../farm_b/images/train]\nval: images/val", "aaabbb", "a"),
        ("path: ../farm_b\ntrain: images/train\nval: images/val", "bbb", "b"),
        ("train: images/train\nval: {root}/farm_b/images/val", "aaa", "b"),
        ("train: images/train\nval: holdout.txt", "aaa", "b"),
    ],
)
def test_yaml_path_that_exists_is_used_literally(farms, path, text, train, val):
    (farms / "farm_a/data.yaml").write_text(NAMES + text.format(root=farms))
    (farms / "farm_a/holdout.txt").write_text("../farm_b/images/val/3.jpg")
    dataset = load_dataset(farms / path)
    assert list_farms_by_split(dataset) == dict(train=list(train), val=list(val))
    assert all(boxes == BOXES for boxes in get_boxes_by_path(dataset).values())


def test_yaml_outside_dataset_reads_only_its_directories(farms):
    text = f"{NAMES}train: ../farm_b/images/train\nval: ../farm_b/images/val"
    dataset = load_dataset(write_files({"configs/b.yaml": text}) / "configs/b.yaml")
    assert (dataset.root, dataset.issues) == (farms / "farm_b", [])
    assert list_farms_by_split(dataset) == dict(train=["b"] * 3, val=["b"])


def test_other_farm_keeps_its_class_list_and_survives_split(farms):
    text = f"{NAMES}train: [images/train, ../farm_b/images/train]\nval: images/val"
    write_files({"farm_a/data.yaml": text, "farm_b/data.yaml": "names: [weed, crop]"})
    expected = commands.split_dataset(farms / "farm_a/data.yaml", Path("split"))
    dataset = load_dataset(Path("split"))
    assert get_paths_by_split(dataset) == get_paths_by_split(expected)
    boxes = get_boxes_by_path(dataset)
    assert [boxes[f"farm_{farm}/images/train/0.jpg"][0][0] for farm in "ab"] == ["crop", "weed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/train\nval: images/valid", "`val` names images/valid"),
        ("train: D:\\x\\images\\more\nval: D:\\x\\images\\val", r"`train` names D:.*more"),
        ("train: images/train\nval: images/val\ntest: images/test", "`test` names images/test"),
        ("train: images/train\nval: ../farm_c/images/val", "`val` names ../farm_c"),
        ("train: /x/farm_a/images/train\nval: /x/farm_c/images/val", "`val` names /x/farm_c"),
        ("train: images/train\nval: ../valid/images", "`val` names ../valid/images"),
    ],
)
def test_absent_yaml_directory_is_error_that_names_key(farms, text, message):
    (farms / "farm_a/data.yaml").write_text(NAMES + text)
    with pytest.raises(UserError, match=rf"errors \(1\).*\n.*data\.yaml: {message}"):
        load_dataset(farms / "farm_a")


@pytest.mark.parametrize(
    "text",
    [
        "path: /content/farm_b\ntrain: images/train\nval: images/val",
        "train: ../datasets/farm_b/images/train\nval: ../datasets/farm_b/images/val",
    ],
)
def test_absent_yaml_path_is_matched_by_longest_suffix(farms, text):
    dataset = load_dataset(write_files({"data.yaml": NAMES + text}))
    assert list_farms_by_split(dataset) == dict(train=["b"] * 3, val=["b"])


def test_roboflow_yaml_with_edited_train_and_val_paths_is_matched():
    files = build_yolo_files("train/images", "a") | build_yolo_files("valid/images", "b")
    text = "train: Weeds-3/train/images\nval: Weeds-3/valid/images\ntest: ../test/images"
    root = write_files(files | build_yolo_files("test/images", "c") | {"data.yaml": NAMES + text})
    assert get_stems_by_split(load_dataset(root)) == dict(train=["a"], val=["b"], test=["c"])


def test_two_yamls_that_split_differently_are_error(farms):
    files = {
        f"farm_a/{train}.yaml": f"{NAMES}train: images/{train}\nval: images/{val}"
        for train, val in (("train", "val"), ("val", "train"))
    }
    dataset = inspect_dataset(write_files(files) / "farm_a")
    assert list_errors(dataset) == [("conflicting_splits", "val.yaml")]


def test_repeated_yaml_key_is_error():
    dataset = inspect_files(
        build_yolo_files("images", "a") | {"d.yaml": "names:\n 0: crop\n 0: weed"}
    )
    assert ("unreadable_labels", "d.yaml", 3) in list_issues(dataset)


FLAT = build_yolo_files("images", "a", "b", "c") | {"classes.txt": CLASSES}


@pytest.mark.parametrize(
    "files",
    [
        {
            "instances_trainval.json": build_coco("a.jpg", "b.jpg"),
            "instances_train.json": build_coco("a.jpg"),
        },
        {"train_val.json": build_coco("a.jpg", "b.jpg")},
        {"trainval.txt": "a\nb", "val.txt": "b", "test.txt": "c"},
        {"d.yaml": f"{NAMES}trainval: 1.txt\nval: 2.txt\ntest: images/c.jpg"}
        | {"1.txt": "a\nb", "2.txt": "b"},
    ],
)
def test_trainval_keeps_val_images_out_of_train(files):
    held_out = {
        "instances_val.json": build_coco("b.jpg"),
        "instances_test.json": build_coco("c.jpg"),
    }
    assert get_stems_by_split(inspect_files(FLAT | held_out | files)) == dict(
        train=["a"], val=["b"], test=["c"]
    )


def test_trainval_directory_keeps_copies_of_val_images_out_of_train():
    root = write_files(
        build_yolo_files("images/trainval", "a", "b") | build_yolo_files("images/val", "a", "b")
    )
    (root / "images/val/b.jpg").write_bytes((root / "images/trainval/b.jpg").read_bytes())
    assert get_stems_by_split(load_dataset(root)) == dict(train=["a"], val=["a", "b"])


def test_split_written_into_dataset_does_not_hide_it_from_parent():
    root = write_files(build_yolo_files("a/images", *"0123") | build_yolo_files("b/images", *"45"))
    commands.split_dataset(root / "a", root / "a")
    assert get_stems_by_split(load_dataset(root)) == dict(unsplit=list("012345"))


def test_stored_split_does_not_replace_deleted_image():
    root = write_files(
        {
            f"{name}.{suffix}": text
            for name in ("a", "b", "c", "old/a")
            for suffix, text in dict(jpg=None, xml=build_voc()).items()
        }
    )
    commands.split_dataset(root, Path("split"))
    (root / "a.jpg").unlink()
    assert [kind for kind, _ in list_errors(inspect_dataset(Path("split")))] == ["missing_photo"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"b.gif": b"GIF89a", "c.DNG": b"II"},
            [("unsupported_image", "c.DNG"), ("unsupported_image", "b.gif")],
        ),
        ({"preview/b.jpg": None, "preview/b.xml": build_voc()}, [("skipped_directory", "preview")]),
        (
            {"x/b.jpg": None, "x/b.xml": build_voc(), "x/weedet_check.json": "{}"},
            [("skipped_directory", "x")],
        ),
        ({"masks/a.png": None, "x/samples.jpg": None, "x/weedet_check.json": "{}"}, []),
    ],
)
def test_unread_images_and_labelled_directories_are_reported(files, expected):
    dataset = inspect_files({"a.jpg": None, "a.xml": build_voc()} | files)
    assert [issue[:2] for issue in list_issues(dataset)] == expected


def test_skipped_directory_is_read_when_yaml_names_it():
    files = build_yolo_files("images/train", "a") | build_yolo_files("images/preview", "b")
    files["data.yaml"] = f"{NAMES}train: images/train\nval: images/preview"
    dataset = inspect_files(files)
    assert (get_stems_by_split(dataset), dataset.issues) == (dict(train=["a"], val=["b"]), [])


def test_image_suffixes_include_heif_and_avif():
    assert {".heif", ".hif", ".avif"} <= IMAGE_SUFFIXES
