"""Commands replace only weedet_mm's files, one command at a time, and keep old weights safe."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.spy import make_spy_overrides
from tests.support import CONFIGS, load_history, make_training_overrides, write_text_file
from weedet_mm.data import commands
from weedet_mm.engine import evaluate, train
from weedet_mm.engine.demo import run_demo
from weedet_mm.errors import UserError
from weedet_mm.utils.locking import lock_directory

SPRIG = CONFIGS / "sprig/sprig.py"
USER_TEXT = "# the user's own\n"


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.name: path.read_bytes() for path in paths if path.name != "train.log"}


def write_user_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_text_file(path, USER_TEXT)


@pytest.fixture(scope="module")
def evaluated_run(tmp_path_factory, field):
    run = train(
        SPRIG,
        make_training_overrides(
            field, work_dir=str(tmp_path_factory.mktemp("run")), tensorboard=True
        ),
    )
    evaluate(SPRIG, run)
    return run


@pytest.fixture
def copied_run(evaluated_run):
    return Path(shutil.copytree(evaluated_run, "run")).resolve()


def test_overwrite_keeps_the_old_run_until_new_weights_are_saved(copied_run, field):
    before = read_files(copied_run)
    overrides = make_spy_overrides(field, stop_at=1, load_from="run", tensorboard=True, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        train(SPRIG, overrides, overwrite=True)
    assert read_files(copied_run) == before
    train(SPRIG, overrides, overwrite=True)
    assert len(load_history(copied_run)) == 2
    assert not (copied_run / "metrics.json").exists()
    assert len([*copied_run.glob("tensorboard/*")]) == 1


def test_overwrite_removes_the_old_best_checkpoint_before_any_validation(copied_run, field):
    overrides = make_spy_overrides(field, stop_at=2, epochs=3) | {"train_cfg.val_interval": 3}
    with pytest.raises(KeyboardInterrupt):
        train(SPRIG, overrides, overwrite=True)
    assert [path.name for path in copied_run.glob("*.pth")] == ["last.pth"]


@pytest.mark.parametrize("name", ["config.py", "history.csv", "best.pth", "last.pth", "train.log"])
def test_train_rejects_a_directory_with_a_user_file_that_it_would_write(field, name):
    path = write_user_file(f"run/{name}")
    with pytest.raises(UserError, match=f"{name} is damaged or was not written by weedet_mm"):
        train(SPRIG, make_training_overrides(field), overwrite=True)
    assert path.read_text() == USER_TEXT


def test_train_and_evaluate_keep_user_files_with_result_names(field):
    names = ("metrics.json", "predictions.json", "tensorboard/events.out.tfevents.1")
    paths = [write_user_file(f"run/{name}") for name in names]
    run = train(SPRIG, make_training_overrides(field, tensorboard=True))
    evaluate(SPRIG, run)
    assert (run / "test2/metrics.json").exists()
    with pytest.raises(UserError, match="not among weedet_mm's test results"):
        evaluate(SPRIG, run, work_dir=run)
    assert [path.read_text() for path in paths] == [USER_TEXT] * 3


def test_evaluate_keeps_user_predictions_beside_its_metrics(copied_run):
    path = write_user_file("run/predictions.json")
    with pytest.raises(UserError, match=r"predictions\.json is not among"):
        evaluate(SPRIG, copied_run, work_dir=copied_run)
    assert path.read_text() == USER_TEXT


@pytest.mark.parametrize(
    "overrides",
    [
        dict(roles=dict(grassy_weed="weed")),
        dict(classes=["crop"]),
        dict(max_crop_hits=0.5),
        {"model.test_cfg.nms.iou_threshold": 0.3},
    ],
)
def test_evaluate_with_other_settings_writes_a_new_directory(evaluated_run, overrides):
    checkpoint = shutil.copy(evaluated_run / "best.pth", ".")
    first = evaluate(SPRIG, checkpoint)
    second = evaluate(SPRIG, checkpoint, overrides)
    assert json.loads(Path("metrics.json").read_text()) == first
    assert json.loads(Path("test2/metrics.json").read_text()) == second


def test_a_copied_run_trains_in_the_copy(evaluated_run, copied_run):
    before = read_files(evaluated_run)
    assert train(copied_run / "config.py", dict(seed=1), overwrite=True) == copied_run
    assert torch.load(copied_run / "last.pth")["meta"]["settings"]["randomness"]["seed"] == 1
    assert read_files(evaluated_run) == before


def test_a_config_derived_from_a_run_does_not_overwrite_that_run(evaluated_run):
    config = write_text_file(
        "derived.py", f"_base_ = {str(evaluated_run / 'config.py')!r}\nepochs = 2"
    )
    with pytest.raises(UserError, match="--overwrite would replace that run"):
        train(config, overwrite=True)


def test_commands_reject_a_locked_directory(copied_run, field):
    operations = [
        lambda: train(SPRIG, make_training_overrides(field), overwrite=True),
        lambda: evaluate(SPRIG, copied_run, work_dir=copied_run),
        lambda: commands.check_dataset(field, out=copied_run),
        lambda: commands.split_dataset(field, copied_run),
    ]
    with lock_directory(copied_run):
        before = read_files(copied_run)
        for command in operations:
            with pytest.raises(UserError, match="Another weedet_mm command is writing"):
                command()
        assert read_files(copied_run) == before
        evaluate(SPRIG, copied_run)  # as while that run is training
    assert (copied_run / "test2/metrics.json").exists()


def test_lock_directory_removes_only_the_empty_directories_that_it_created():
    Path("existing").mkdir()
    with lock_directory(Path("existing/new/deeper")):
        assert Path("existing/new/deeper").is_dir()
    assert list(Path().rglob("*")) == [Path("existing")]


def test_data_check_replaces_only_its_own_figures(field):
    for _ in range(2):
        commands.check_dataset(field, out=Path("report"))
    for path in map(write_user_file, ("report/samples.jpg", "other/classes.png")):
        with pytest.raises(UserError, match=f"{path.name} is not from an earlier check"):
            commands.check_dataset(field, out=path.parent)
        assert path.read_text() == USER_TEXT


def test_data_split_keeps_user_lists_despite_overwrite(field):
    path = write_user_file("out/splits/val.txt")
    with pytest.raises(UserError, match=r"val\.txt was not written by weedet_mm"):
        commands.split_dataset(field, Path("out"), overwrite=True)
    assert path.read_text() == USER_TEXT


def test_demo_keeps_a_user_field_directory():
    path = write_user_file("demo/field/annotations/train.json")
    with pytest.raises(UserError, match="The demo would write to"):
        run_demo(Path("demo"), overwrite=True)
    assert path.read_text() == USER_TEXT
