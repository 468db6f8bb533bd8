import json
import os
import socket
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.spy import assert_same_state
from tests.support import (
    CONFIGS,
    ROOT,
    YOLOV8N,
    load_history,
    make_edited_copy,
    make_training_overrides,
    write_text_file,
)
from weedet_mm.data.synthetic import generate_field
from weedet_mm.engine import evaluate, train
from weedet_mm.errors import UserError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the launch scripts need bash")

WITNESS = """
import os, pathlib, torch
from mmengine.hooks import Hook
from weedet_mm.registry import HOOKS

@HOOKS.register_module()
class Witness(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        self.first = getattr(self, "first", data_batch["inputs"])
        if runner.epoch == 2 and pathlib.Path("stop").exists():
            torch.distributed.barrier()
            os._exit(1)

    def before_val(self, runner):
        self.scored = []

    def after_val_iter(self, runner, batch_idx, data_batch, outputs):
        self.scored += [sample.img_id for sample in outputs]

    def after_train(self, runner):
        parameters = [p.detach() for p in runner.model.parameters()]
        seen = dict(scored=self.scored, first=self.first, parameters=parameters)
        torch.save(seen, f"rank{runner.rank}.pt")
"""


def cover_with_boxes(coco):
    """So that even a barely trained model has a score to compare."""
    corners = product(coco["images"], range(0, 64, 12), range(0, 64, 12))
    coco["annotations"] = [
        dict(id=n + 1, image_id=image["id"], category_id=1 + n % 3, bbox=[x, y, 36, 36])
        for n, (image, x, y) in enumerate(corners)
    ]


def launch(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = dict(PORT=str(port), PYTHON=sys.executable, OMP_NUM_THREADS="1")
    command = [ROOT / "tools" / script, *map(str, arguments), "--device=cpu"]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def test_two_processes_train_resume_and_score_as_one(run):
    field = generate_field(Path("odd").resolve(), dict(train=16, val=5, test=5), size=96)
    field = make_edited_copy(field, cover_with_boxes)
    write_text_file("witness.py", WITNESS)
    config = write_text_file(
        "config.py",
        f"_base_ = {str(CONFIGS / 'rvdr/rvdr.py')!r}\ndata = {str(field)!r}\n"
        f"size, epochs, batch, load_from = 64, 3, 4, {str(run / 'best.pth')!r}\n"
        "custom_imports = dict(imports=['witness'])\ncustom_hooks = [dict(type='Witness')]",
    )
    done = launch("dist_train.sh", config, 2, "--work-dir=run")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 3/3") == 1
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert sorted(first["scored"] + second["scored"]) == [0, 1, 2, 3, 4]
    assert not torch.equal(first["first"], second["first"])
    torch.testing.assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)
    rows = load_history(Path("run"))
    assert [row["photos_seen"] for row in rows] == [16, 32, 48]

    alone = evaluate("run/config.py", "run/last.pth", split="val", work_dir="alone")
    assert alone["mAP50"] > 0
    assert rows[-1]["mAP50"] == pytest.approx(alone["mAP50"], rel=1e-3)
    done = launch("dist_test.sh", "run/config.py", "run/last.pth", 2, "--split=val")
    assert done.returncode == 0, done.stderr
    together = json.loads(Path("run/metrics.json").read_text())
    for key in ("mAP50", "mAP50_95", "precision", "recall"):
        assert together[key] == pytest.approx(alone[key], rel=1e-6)
    results = [json.loads(Path(name, "predictions.json").read_text()) for name in ("run", "alone")]
    assert [row["image_id"] for row in results[0]] == [row["image_id"] for row in results[1]]

    Path("stop").touch()
    assert launch("dist_train.sh", config, 2, "--work-dir=broken").returncode
    Path("stop").unlink()
    with pytest.raises(UserError, match="had 2 process"):
        train("broken/config.py", resume=True)
    assert launch("dist_train.sh", config, 2, "--work-dir=broken", "--resume").returncode == 0
    assert_same_state(Path("broken"), Path("run"))


def test_launcher_without_torchrun_raises(field):
    with pytest.raises(UserError, match="needs torchrun"):
        train(YOLOV8N, make_training_overrides(field), launcher="pytorch")
