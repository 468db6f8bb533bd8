"""Held-out images stay held out, and a trained image is reported wherever it has moved."""

import json
import shutil
from pathlib import Path

import cv2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.dataset_builders import build_voc, get_stems_by_split, make_soil_image, write_files
from tests.support import (
    CONFIGS,
    SHARED,
    load_history,
    make_edited_copy,
    make_training_overrides,
    needs_real_images,
)
from weedet_mm.checkpoint.format import locate_checkpoint
from weedet_mm.checkpoint.provenance import Provenance
from weedet_mm.data import commands
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import ReadOptions, SplitOptions
from weedet_mm.data.splitting.held_out import add_missing_splits
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.data.splitting.trained_images import find_trained_images
from weedet_mm.deploy.export.exporter import export
from weedet_mm.engine import evaluate, train
from weedet_mm.runtime.bundle import load_bundle

SPRIG = CONFIGS / "sprig/sprig.py"


def add_images(images, root="set"):
    """Write each image of a {stem: array} dict, with its annotations."""
    files = {f"{stem}.jpg": image for stem, image in images.items()}
    return write_files(files | {f"{stem}.xml": build_voc() for stem in images}, root)


def add_stills(numbers, root="set", prefix=""):
    return add_images({f"{prefix}{number}": make_soil_image(number) for number in numbers}, root)


def add_frames(numbers):
    strip = make_soil_image(0, 200 + 25 * 400)
    return add_images({str(n): strip[:, 25 * n : 25 * n + 200].copy() for n in numbers})


def split_automatically(root, *earlier):
    records = [SplitRecord.from_dataset(dataset) for dataset in earlier]
    return add_missing_splits(load_dataset(Path(root)), SplitOptions(), records)


def get_recorded_stems(run, split):
    record = Provenance.load(run / "last.pth").record
    return {Path(image.name).stem for image in record.splits[split]}


def get_leaked_stems(run, **overrides):
    metrics = evaluate(SPRIG, run / "best.pth", overrides, work_dir="out")
    return {Path(name).stem for name in metrics["protocol"]["leaked_photos"]}


def test_evaluate_reports_trained_images_after_a_new_split():
    root = add_stills(range(40))
    trained = set(get_stems_by_split(commands.split_dataset(root, Path("split")))["train"])
    run = train(SPRIG, make_training_overrides("split"))
    assert get_leaked_stems(run) == set()
    resplit = commands.split_dataset(
        root, Path("split"), method=SplitOptions(seed=1), overwrite=True
    )
    expected = trained.intersection(get_stems_by_split(resplit)["test"])
    assert expected
    assert get_leaked_stems(run) == expected


def test_evaluate_reports_recompressed_images_given_only_the_checkpoint():
    add_stills(range(10), prefix="train/")
    add_stills([10, 11], prefix="val/")
    run = train(SPRIG, make_training_overrides("set"))
    Path("alone").mkdir()
    shutil.copy(run / "best.pth", "alone")
    add_stills([20, 21], "other", prefix="test/")
    shutil.copy("set/train/3.jpg", "other/test/20.jpg")
    add_images({"test/resaved": cv2.imread("set/train/4.jpg")[:, :, ::-1].copy()}, "other")
    shutil.rmtree("set")
    assert get_leaked_stems(Path("alone"), data="other") == {"20", "resaved"}


def test_evaluate_reports_images_that_only_the_starting_weights_saw(caplog):
    add_stills(range(10), prefix="train/")
    add_stills([10, 11], prefix="val/")
    first = train(SPRIG, make_training_overrides("set"))
    for split, numbers in dict(train=range(20, 28), val=[1, 30], test=[2, 31]).items():
        add_stills(numbers, "other", prefix=f"{split}/")
    shutil.rmtree("set")
    second = train(SPRIG, make_training_overrides("other", load_from=str(first), work_dir="second"))
    assert "were trained on the scenes of 1 val images" in caplog.text
    shutil.rmtree(first)
    assert get_leaked_stems(second) == {"2"}


def test_export_reports_trained_images_after_the_training_data_is_gone(field, run, caplog):
    data = Path(shutil.copytree(field, "leaky"))
    shutil.copy(data / "images/train_0003.jpg", data / "images/test_0002.jpg")
    shutil.copy(data / "images/train_0004.jpg", data / "images/val_0001.jpg")
    (data / "annotations/train.json").unlink()
    scores = load_bundle(export(run, "onnx", "bundle", data=data))[0].scores
    assert (scores["leaked_photos"], scores["leaked_val_photos"]) == (
        ["test_0002.jpg"],
        ["val_0001.jpg"],
    )
    assert "scenes of 1 test images, such as test_0002.jpg" in caplog.text


def test_evaluate_on_a_background_only_split_counts_false_positives(field, run):
    data = make_edited_copy(field, lambda coco: coco.update(annotations=[]), ["test"])
    metrics = evaluate(run / "config.py", run, dict(data=str(data)), work_dir="out")
    predictions = json.loads(Path("out/predictions.json").read_text())
    assert metrics["mAP50"] is None
    assert metrics["false_positives"] == sum(
        p["score"] > metrics["confidence"] for p in predictions
    )


def test_evaluate_on_train_reports_no_leak_and_no_cache_warning(run, caplog):
    metrics = evaluate(run / "config.py", run, split="train", work_dir="out")
    assert metrics["protocol"]["leaked_photos"] == []
    assert "cache_gb" not in caplog.text


def test_gap_frames_stay_unused_on_resume_and_fine_tuning():
    add_frames(range(200))
    run = train(SPRIG, make_training_overrides("set", batch=32))
    splits = {split: get_recorded_stems(run, split) for split in ("train", "val", "test", "unused")}
    assert len(splits["unused"]) >= 16
    train(run / "config.py", resume=True)
    tuned = train(
        SPRIG, make_training_overrides("set", batch=32, load_from=str(run), work_dir="tuned")
    )
    assert {split: get_recorded_stems(tuned, split) for split in splits} == splits
    assert get_leaked_stems(tuned) == set()


def test_overwrite_keeps_held_out_images_when_the_dataset_grows_and_moves():
    add_stills(range(20))
    run = train(SPRIG, make_training_overrides("set"))
    held_out = [get_recorded_stems(run, split) for split in ("val", "test")]
    Path("field").mkdir()
    shutil.move("set", "field/2026")
    add_stills(range(20, 40), "field/2027")
    train(SPRIG, make_training_overrides("field", load_from="sprig"), overwrite=True)
    assert [get_recorded_stems(run, split) for split in ("val", "test")] == held_out
    assert load_history(run)[0]["photos_seen"] == 36


def test_new_frames_join_train_only_a_whole_gap_from_held_out_frames():
    first = split_automatically(add_frames(range(200)))
    grown = split_automatically(add_frames(range(200, 300)), first)
    before, after = (
        {split: set(map(int, stems)) for split, stems in get_stems_by_split(dataset).items()}
        for dataset in (first, grown)
    )
    assert (after["val"], after["test"]) == (before["val"], before["test"])
    new_frames = after["train"] - before["train"]
    assert 299 in new_frames
    assert (min(new_frames) - max(after["test"])) * 25 >= 200


def test_a_new_copy_of_a_held_out_image_stays_unused():
    first = split_automatically(add_stills(range(20)))
    add_images({"mirrored": cv2.imread(str(first.splits["test"][0].path))[:, ::-1].copy()})
    grown = split_automatically("set", first)
    assert get_stems_by_split(grown) == get_stems_by_split(first)
    assert [image.name for image in grown.unused] == ["mirrored.jpg"]


def test_equal_names_in_another_dataset_pin_nothing():
    first = split_automatically(add_stills(range(20)))
    other = load_dataset(add_images({str(n): make_soil_image(100 + n) for n in range(20)}, "other"))
    assert SplitRecord.from_dataset(first).match_images(other, other.images) == {}


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 15), min_size=1, max_size=3), st.integers(0, 9))
def test_data_split_moves_no_image_as_the_dataset_grows(tmp_path_factory, additions, seed):
    directory, method, count = tmp_path_factory.mktemp("growing"), SplitOptions(seed=seed), 12
    root = add_stills(range(count), directory / "set")
    before = get_stems_by_split(commands.split_dataset(root, directory / "split", method=method))
    for addition in additions:
        add_stills(range(count, count := count + addition), root)
        after = get_stems_by_split(
            commands.split_dataset(root, directory / "split", method=method, overwrite=True)
        )
        assert all(set(before[split]) <= set(after[split]) for split in before)
        sizes = [len(stems) for stems in after.values()]
        assert sizes == pytest.approx([0.8 * count, 0.1 * count, 0.1 * count], abs=1.5)
        before = after


def test_data_split_replaces_a_split_that_leaks():
    root = add_stills(range(20))
    first = commands.split_dataset(root, Path("split"))
    manifest = json.loads(Path("split/weedet_split.json").read_text())
    Path("split/weedet_split.json").write_text(json.dumps(manifest | dict(digests={})))
    pair = [first.splits[split][0].path for split in ("train", "test")]
    cv2.imwrite(str(pair[1]), cv2.imread(str(pair[0]))[::-1])
    second = commands.split_dataset(root, Path("split"), overwrite=True)
    assert any({*pair} <= {image.path for image in images} for images in second.splits.values())


def test_data_split_of_a_split_keeps_its_other_options():
    root = add_images({f"plot{n % 10}_{n}": make_soil_image(n) for n in range(30)})
    options, method = ReadOptions(rename=dict(weed="dock")), SplitOptions(group_by=r"plot\d")
    commands.split_dataset(root, Path("first"), options, method)
    commands.split_dataset(Path("first"), Path("second"), ReadOptions(roles=dict(crop="weed")))
    second = load_dataset(Path("second"))
    assert (second.classes, second.roles["crop"]) == (("crop", "dock"), "weed")
    plots = [{stem[:5] for stem in stems} for stems in get_stems_by_split(second).values()]
    assert sum(map(len, plots)) == 10


def test_find_trained_images_ignores_a_new_image_at_a_trained_path():
    first = split_automatically(add_stills(range(20)))
    record, path = SplitRecord.from_dataset(first), first.splits["train"][0].path
    cv2.imwrite(str(path), make_soil_image(99))
    dataset = load_dataset(Path("set"))
    trained = find_trained_images(dataset, "unsplit", record, {})
    assert trained == {image.path for image in first.splits["train"]} - {path}


@needs_real_images
def test_the_shipped_checkpoint_recognizes_its_training_images():
    dataset = load_dataset(SHARED / "sesame")
    provenance = Provenance.load(locate_checkpoint("sprig"))
    counts = [len(provenance.find_trained_images(dataset, split)) for split in ("train", "test")]
    assert counts[0] == 376
    assert counts[1] <= 6  # a few plants were photographed twice, and are in both splits
