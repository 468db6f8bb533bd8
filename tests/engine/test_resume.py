import os
import signal
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.spy import Spy, assert_same_state, load_state_dict, make_spy_overrides
from tests.support import (
    CONFIGS,
    YOLOV8N,
    load_history,
    make_edited_copy,
    make_training_overrides,
    run_python,
    write_text_file,
)
from weedet_mm.cli import main
from weedet_mm.engine import evaluate, train
from weedet_mm.errors import UserError
from weedet_mm.registry import HOOKS

RVDR = CONFIGS / "rvdr/rvdr.py"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and limits")


def build_arguments(field, directory, epochs):
    settings = make_training_overrides(field, work_dir=directory, epochs=epochs)
    return ["train", str(YOLOV8N), *(f"--{k.replace('_', '-')}={v}" for k, v in settings.items())]


def test_train_is_deterministic_for_a_seed(field):
    first, again, other = (
        train(YOLOV8N, make_training_overrides(field, epochs=2, seed=seed, work_dir=name))
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert_same_state(first, again)
    assert load_history(first)[0]["loss"] != load_history(other)[0]["loss"]


def test_resuming_before_any_checkpoint_and_after_mosaic_has_closed(field, run):
    settings = make_spy_overrides(field, stop_at=14, epochs=8, load_from=str(run / "best.pth"))
    with pytest.raises(KeyboardInterrupt):
        train(RVDR, settings, resume=True)
    stem = "backbone.stem.conv.weight"
    assert torch.equal(Spy.start[stem], load_state_dict(run / "best.pth")[stem])
    resumed, last_steps = train("run/config.py", resume=True), Spy.steps
    assert [step["tiles"] for step in last_steps] == [1, 1]
    unbroken = train(RVDR, settings | dict(work_dir="unbroken"))
    assert last_steps == Spy.steps[-2:]
    assert_same_state(resumed, unbroken)


# Each child dies at its Nth rename of a run's file, just before or just after it.
KILLER = """
import os, pathlib, signal, sys
from weedet_mm.cli import main
import weedet_mm.engine

def die_at(count, before):
    rename, left = pathlib.Path.replace, [count]
    def replace(source, target):
        left[0] -= 1
        if left[0] or not before:
            rename(source, target)
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.replace = replace

starting = [(1, True), (2, True), (3, False), (4, True), (4, False)]
for count, before in [*starting, (2, True), (4, False)]:
    if not (child := os.fork()):
        die_at(count, before)
        os._exit(main(sys.argv[1:]))
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""


@needs_posix
def test_resume_after_a_kill_at_any_write_gives_the_same_weights(field):
    run_python(
        write_text_file("killer.py", KILLER), *build_arguments(field, "killed", 4), "--resume"
    )
    assert 0 < len(load_history(Path("killed"))) < 4
    assert main([*build_arguments(field, "killed", 4), "--resume"]) == 0
    assert main(build_arguments(field, "unbroken", 4)) == 0
    assert_same_state(Path("killed"), Path("unbroken"))
    assert not list(Path("killed").glob(".*"))


@needs_posix
def test_ctrl_c_then_a_full_disk_leave_a_run_that_resumes(field):
    import resource

    command = [
        sys.executable,
        "-u",
        CONFIGS.parent / "tools/train.py",
        *build_arguments(field, "run", 6)[1:],
    ]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with subprocess.Popen(command, **pipes, preexec_fn=heed) as process:
        next(line for line in process.stdout if line.startswith(b"epoch 1"))
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stdout.read()
    assert process.returncode == 130
    saved = {file: file.read_bytes() for file in Path("run").glob("*.pth")}

    # First there is room for the log alone, and then not even for that.
    for logged, named in ((0, ".pth"), (10**6, "run")):
        Path("run/train.log").write_bytes(bytes(logged))
        full = subprocess.run(
            [*command, "--resume"],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
        )
        (message,) = full.stderr.splitlines()
        assert full.returncode == 1
        assert message.endswith(f"{named}: File too large.")
        assert saved == {file: file.read_bytes() for file in Path("run").glob("*.pth*")}
    assert len(load_history(train("run/config.py", resume=True))) == 6


def test_resuming_names_what_differs(field):
    def move_a_box_and_drop_a_photo(coco):
        coco["annotations"][0]["bbox"][0] += 1
        gone = coco["images"].pop()["id"]
        coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] != gone]

    train(YOLOV8N, make_training_overrides(field))
    with pytest.raises(UserError, match="max_epochs was 1 and is now 5"):
        train(YOLOV8N, make_training_overrides(field, epochs=5), resume=True)
    edited = make_edited_copy(field, move_a_box_and_drop_a_photo, ["train"])
    with pytest.raises(UserError, match=r"0001.jpg or its labels changed; .*0016.jpg is gone$"):
        train(YOLOV8N, make_training_overrides(edited), resume=True)
    crowded = make_edited_copy(
        field, lambda c: c["annotations"][0].update(iscrowd=1), ["val"], "crowd"
    )
    with pytest.raises(UserError, match=r"\. val image images/val_0001.jpg or its labels changed$"):
        train(YOLOV8N, make_training_overrides(crowded), resume=True)
    retouched = make_edited_copy(field, lambda coco: None, name="retouched")
    image = bytearray((retouched / "images/train_0002.jpg").read_bytes())
    image[image.index(b"\xff\xdb") + 5] += 1  # a quantiser: other pixels, and the same length
    (retouched / "images/train_0002.jpg").write_bytes(image)
    with pytest.raises(
        UserError, match=r"\. train image images/train_0002.jpg or its labels changed$"
    ):
        train(YOLOV8N, make_training_overrides(retouched), resume=True)


def test_a_run_is_replaced_only_on_request_and_only_by_one_that_starts(field):
    run = train(YOLOV8N, make_training_overrides(field))
    evaluate(YOLOV8N, run)
    before = (run / "best.pth").read_bytes()
    with pytest.raises(UserError, match="already holds a run"):
        train(YOLOV8N, make_training_overrides(field, seed=1))
    with pytest.raises(UserError, match="Nonesuch"):
        train(
            YOLOV8N,
            make_training_overrides(field, **{"model.neck.type": "Nonesuch"}),
            overwrite=True,
        )
    assert (run / "best.pth").read_bytes() == before
    train(YOLOV8N, make_training_overrides(field, seed=1), overwrite=True)
    assert Config.fromfile(run / "config.py").randomness.seed == 1
    assert not (run / "metrics.json").exists()


@HOOKS.register_module()
class CorruptWeights(Hook):
    priority = "HIGHEST"

    def __init__(self, step):
        self.step = step

    def after_train_iter(self, runner, **iteration):
        if runner.iter == self.step:
            next(runner.model.parameters()).data.fill_(float("nan"))


@pytest.mark.parametrize(("step", "cause"), [(2, "loss is"), (3, "weights are")])
def test_a_diverging_run_stops_and_keeps_the_last_good_checkpoint(field, step, cause):
    with pytest.raises(UserError, match=f"{cause} not finite in epoch 2"):
        train(
            YOLOV8N,
            make_training_overrides(
                field, epochs=3, custom_hooks=[dict(type="CorruptWeights", step=step)]
            ),
        )
    assert all(tensor.isfinite().all() for tensor in load_state_dict("run/last.pth").values())
    assert len(load_history(Path("run"))) == 1


def test_early_stopping_counts_from_the_last_gain_and_holds_on_resume(field, monkeypatch):
    scores = iter([0, 0, 0, 0.2, 0.1, 0.3, 0.3, 0.2, 0.9])
    monkeypatch.setattr(
        "weedet_mm.evaluation.weed_metric.compute_metrics",
        lambda *_: defaultdict(float, mAP50_95=next(scores)),
    )
    for _ in range(2):
        assert main([*build_arguments(field, "run", 20), "--patience=2", "--resume"]) == 0
        assert len(load_history(Path("run"))) == 8


def test_tensorboard_shows_each_epoch_of_a_resumed_run_once(field):
    with pytest.raises(KeyboardInterrupt):
        train(YOLOV8N, make_spy_overrides(field, stop_at=3, epochs=3, tensorboard=True))
    assert main(["train", "run/config.py", "--resume", "--tensorboard"]) == 0
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [e.value for e in events] == pytest.approx(
        [r["loss"] for r in load_history(Path("run"))]
    )


def test_init_needs_a_checkpoint_that_fits(field, run):
    with pytest.raises(UserError, match="does not fit"):
        train(YOLOV8N, make_training_overrides(field, load_from=str(run / "best.pth")))


@pytest.mark.parametrize("kept", [[2, 0], [2, 1, 0]])
def test_init_carries_each_class_over_by_name(field, run, kept):
    checkpoint_classes = torch.load(run / "best.pth")["meta"]["dataset_meta"]["classes"]
    classes = ["thistle", *(checkpoint_classes[index] for index in kept)]
    renamed = {} if 1 in kept else {checkpoint_classes[1]: "thistle"}
    data = make_edited_copy(
        field, lambda coco: coco["categories"].append(dict(id=9, name="thistle"))
    )
    start = dict(load_from=str(run / "best.pth"), classes=classes, rename=renamed)
    train(RVDR, make_spy_overrides(data, **start))
    name = "bbox_head.head_module.cls_preds.0.2.weight"
    saved = load_state_dict(run / "best.pth")[name]
    assert torch.equal(Spy.start[name][1:], saved[kept])
    assert not any(torch.equal(Spy.start[name][0], row) for row in saved)
