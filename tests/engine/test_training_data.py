"""Training and testing on data as users bring it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.dataset_builders import build_voc, make_soil_image, write_files
from tests.support import (
    SHARED,
    YOLOV8N,
    load_history,
    make_edited_copy,
    make_training_overrides,
    needs_real_images,
    write_text_file,
)
from weedet_mm.cli import main
from weedet_mm.config.resolver import validate_config
from weedet_mm.data import commands
from weedet_mm.engine import evaluate, load_config, train
from weedet_mm.engine.data_setup import load_data
from weedet_mm.errors import UserError


def get_evaluated_names(run):
    return {row["file_name"] for row in json.loads((run / "predictions.json").read_text())}


def add_images(numbers):
    write_files(
        {
            f"{n}.{suffix}": content
            for n in numbers
            for suffix, content in dict(jpg=make_soil_image(n), xml=build_voc()).items()
        }
    )


def test_each_format_trains_to_the_same_losses(field):
    losses = []
    for format in ("coco", "voc", "yolo"):
        commands.convert_dataset(field, Path(format), None, format)
        settings = make_training_overrides(
            format, work_dir=f"{format}_run", **{"optim_wrapper.precision": "float32"}
        )
        losses.append(load_history(train(YOLOV8N, settings))[0]["loss"])
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_automatic_split_is_stable_when_images_are_added():
    add_images(range(20))
    run = train(YOLOV8N, make_training_overrides("set"))
    first = evaluate(YOLOV8N, run / "best.pth")["protocol"]
    before = get_evaluated_names(run)
    assert (first["photos"], len(before), first["split_made_automatically"]) == (2, 2, True)
    add_images(range(20, 45))
    evaluate(YOLOV8N, run / "best.pth")
    assert get_evaluated_names(run) == before
    with pytest.raises(UserError, match="cannot resume"):
        train(YOLOV8N, make_training_overrides("set"), resume=True)

    # A new split would score images that the starting weights have seen.
    tuned = train(YOLOV8N, make_training_overrides("set", load_from=str(run), work_dir="tuned"))
    evaluate(YOLOV8N, tuned / "best.pth")
    assert get_evaluated_names(tuned) == before
    assert load_history(tuned)[0]["photos_seen"] == 41


def test_train_accepts_a_batch_of_background_images(field):
    def keep_one_image_annotated(coco):
        coco["annotations"] = [row for row in coco["annotations"] if row["image_id"] == 1]

    settings = make_training_overrides(make_edited_copy(field, keep_one_image_annotated), batch=2)
    (row,) = load_history(train(YOLOV8N, settings | {"train_cfg.mosaic": False}))
    assert row["photos_seen"] == 16
    assert 0 < row["loss"] < float("inf")


def test_a_truncated_image_is_named_before_training(field):
    image = Path(shutil.copytree(field, "set"), "images/train_0007.jpg")
    image.write_bytes(image.read_bytes()[:-400])
    with pytest.raises(UserError, match=r"train_0007\.jpg: cannot be decoded"):
        train(YOLOV8N, make_training_overrides("set"))
    assert not Path("run").exists()


def test_a_leak_is_reported_beside_the_clean_score(field, run, capsys):
    leaky = Path(shutil.copytree(field, "leaky"))
    shutil.copy(leaky / "images/train_0003.jpg", leaky / "images/test_0002.jpg")
    arguments = ["test", run / "config.py", run / "best.pth", "--data", leaky, "--work-dir", "out"]
    assert main(list(map(str, arguments))) == 0
    assert "The split leaks: 1 of these" in capsys.readouterr().out
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (metrics["protocol"]["leaked_photos"], metrics["clean"]["photos"]) == (
        ["test_0002.jpg"],
        3,
    )

    def drop_leaked(coco):
        del coco["images"][1]
        coco["annotations"] = [row for row in coco["annotations"] if row["image_id"] != 2]

    without = dict(data=make_edited_copy(field, drop_leaked, ["test"]))
    expected = evaluate(run / "config.py", run / "best.pth", without, work_dir="without")
    assert expected["clean"] is None
    for name, class_metrics in expected["per_class"].items():
        assert metrics["clean"]["per_class"][name] == pytest.approx(class_metrics, abs=1e-3)


def test_leaks_are_judged_by_what_the_checkpoint_saw(field, run):
    swapped = Path(shutil.copytree(field, "swapped"))
    (swapped / "annotations/train.json").replace(swapped / "annotations/test.json")
    metrics = evaluate(run / "config.py", run / "best.pth", dict(data=swapped), work_dir="out")
    assert len(metrics["protocol"]["leaked_photos"]) == 16


def test_a_checkpoint_carries_its_class_options_to_the_test(field):
    name = "Shepherd's purse"
    options = dict(rename={"grassy_weed": name}, classes=[name], roles={name: "weed"})
    run = train(YOLOV8N, make_training_overrides(field, **options))
    for config in (YOLOV8N, run / "config.py"):
        metrics = evaluate(config, run / "best.pth")
        assert (list(metrics["per_class"]), metrics["roles"]) == ([name], {name: "weed"})


def test_training_on_tiles_scores_whole_images(field):
    run = train(YOLOV8N, make_training_overrides(field, tile=64))
    assert load_history(run)[0]["photos_seen"] == 16 * 4
    protocol = evaluate(YOLOV8N, run / "best.pth")["protocol"]
    assert (protocol["tile"], protocol["photos"]) == (64, 4)
    boxes = [row["bbox"] for row in json.loads((run / "predictions.json").read_text())]
    assert 80 < max(x + width for x, _, width, _ in boxes) <= 96.001


@pytest.mark.parametrize(
    ("name", "directories", "classes", "sizes"),
    [
        ("wheat_artemisia", ["wheat_artemisia"], 1, [9, 3, 3]),
        ("weed25", ["velvetleaf", "bidens", "sedge"], 12, [11 * 12, 12, 12]),
    ],
)
def test_paper_data_configs_give_their_classes_and_splits(name, directories, classes, sizes):
    config = write_text_file(
        "c.py", f"_base_ = [{str(YOLOV8N)!r}, 'weedet_mm::_base_/data/{name}.py']"
    )
    cfg = load_config(config)
    directories += [name.lower() for name in cfg.classes if name not in cfg.rename.values()]
    files = {}
    for directory in directories:
        for index in range(15):
            stem = f"{directory}/{directory} ({index})"
            files |= {f"{stem}.jpg": None, f"{stem}.xml": build_voc([(directory, 1, 1, 9, 9)])}
    write_files(files, f"data/{name}")
    dataset = load_data(validate_config(cfg))[0]
    assert list(dataset.roles.values()) == ["weed"] * classes
    assert [len(images) for images in dataset.splits.values()] == sizes


@needs_real_images
@pytest.mark.parametrize(
    ("name", "image_count", "leaked"),
    [
        ("soy", 155, []),
        # Each shows a plant that was photographed again for train.
        ("sesame", 116, ["agri_0_1959.jpeg", "agri_0_6904.jpeg", "agri_0_7232.jpeg"]),
        ("seedlings", 66, []),
    ],
)
def test_real_sets_train_and_test_through_data_alone(name, image_count, leaked):
    run = train(YOLOV8N, make_training_overrides(SHARED / name, batch=64))
    protocol = evaluate(YOLOV8N, run / "best.pth")["protocol"]
    assert (protocol["photos"], protocol["leaked_photos"]) == (image_count, leaked)
