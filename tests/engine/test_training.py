import json
import math

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from tests.spy import Spy, load_state_dict, make_spy_overrides
from tests.support import (
    CONFIGS,
    YOLOV8N,
    build_model,
    load_history,
    make_edited_copy,
    make_training_overrides,
    write_text_file,
)
from weedet_mm.engine import MixedPrecisionOptimWrapper, ScheduleHook, evaluate, load_config, train


@pytest.mark.parametrize("config", ["rvdr/rvdr.py", "mbm/mbm.py"])
def test_every_parameter_is_in_one_group_and_moves(config, field):
    # Without decay, only a gradient can move a weight. Image-sized boxes reach every stride.
    def fill_photos(coco):
        for annotation in coco["annotations"][::5]:
            annotation["bbox"] = [0, 0, 96, 96]

    settings = {"optim_wrapper.optimizer.weight_decay": 0, "size": 192, "epochs": 2}
    train(CONFIGS / config, make_spy_overrides(make_edited_copy(field, fill_photos), **settings))
    named = dict(Spy.runner.model.named_parameters())
    grouped = [
        p for group in Spy.runner.optim_wrapper.optimizer.param_groups for p in group["params"]
    ]
    assert sorted(map(id, grouped)) == sorted(map(id, named.values()))
    assert [name for name, p in named.items() if torch.equal(p, Spy.start[name])] == []


def test_optim_wrapper_keeps_the_gradient_norm_before_clipping():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    wrapper = MixedPrecisionOptimWrapper(optimizer=optimizer, clip_grad=dict(max_norm=1))
    wrapper.update_params((weight * torch.tensor([3.0, 4.0])).sum())
    assert wrapper.grad_norm == 5
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("config", ["rvdr/rvdr.py", "mbm/mbm.py"])
def test_only_conv_weights_decay(config):
    model = build_model(config, 1)
    groups = build_optim_wrapper(model, load_config(YOLOV8N).optim_wrapper).optimizer.param_groups
    decayed = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    assert decayed == {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Conv2d)}


@pytest.mark.parametrize("recipe", ["default", "rvdr_paper"])
def test_a_short_run_warms_up_decays_and_closes_mosaic(field, recipe):
    config = write_text_file(
        "short.py", f"_base_ = [{str(YOLOV8N)!r}, 'weedet_mm::_base_/recipes/{recipe}.py']"
    )
    run = train(config, make_spy_overrides(field, epochs=5, batch=4))
    full = Spy.runner.cfg.optim_wrapper.optimizer.lr
    expected = [min(1, (step + 1) / 4) * (1 - 0.99 * step / 20) for step in range(20)]
    assert [step["lr"] / full for step in Spy.steps] == pytest.approx(expected)
    assert [step["tiles"] for step in Spy.steps] == [4] * 16 + [1] * 4
    assert [row["photos_seen"] for row in load_history(run)] == [16, 32, 48, 64, 80]


def test_norm_warmup_replaces_the_initial_statistics(field):
    trained = load_state_dict(train(YOLOV8N, make_training_overrides(field, batch=16)) / "last.pth")
    assert trained["backbone.stem.bn.running_var"].max() < 0.5  # 0.97 at the usual momentum


def test_train_closes_its_log(field):
    log = train(YOLOV8N, make_training_overrides(field)) / "train.log"
    before = log.read_bytes()
    build_model("yolov8/yolov8n.py", 1).init_weights()
    assert log.read_bytes() == before


def test_step_schedule_decays_at_its_milestones():
    decay = ScheduleHook(shape="step").compute_decay_factor
    assert [decay(at) for at in (0, 0.79, 0.8, 0.89, 0.9)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_train_accepts_mmengine_keys(field):
    settings = {
        "param_scheduler": [dict(type="MultiStepLR", milestones=[1], gamma=0.5)],
        "train_dataloader.num_workers": 1,
        "train_dataloader.dataset.pipeline": [dict(type="mmdet.RandomFlip", prob=1.0)],
        "train_cfg.val_interval": 2,
        "optim_wrapper.optimizer.lr": 0.004,
    }
    rows = load_history(train(YOLOV8N, make_training_overrides(field, epochs=2, **settings)))
    assert [("mAP50" in row, row["lr"]) for row in rows] == [(False, 0.004), (True, 0.002)]


def test_train_accepts_one_class(field):
    def merge_classes(coco):
        coco["categories"] = [dict(id=7, name="weed")]
        for annotation in coco["annotations"]:
            annotation["category_id"] = 7

    run = train(YOLOV8N, make_spy_overrides(make_edited_copy(field, merge_classes)))
    head = Spy.runner.model.bbox_head
    assert (head.num_classes, head.assigner.num_classes) == (1, 1)
    assert list(evaluate(YOLOV8N, run / "best.pth")["per_class"]) == ["weed"]
    assert {row["category_id"] for row in json.loads((run / "predictions.json").read_text())} == {7}


def test_a_model_that_detects_nothing_trains_on(field):
    blind = {"model.test_cfg.score_thr": 1.0}
    run = train(YOLOV8N, make_training_overrides(field, epochs=2, **blind))
    figures = ("mAP50", "mAP50_95", "precision", "recall", "f1")
    for row in [*load_history(run), evaluate(run / "config.py", run / "best.pth")]:
        assert [row[key] for key in figures] == [0] * 5
    assert json.loads((run / "predictions.json").read_text()) == []


@pytest.mark.parametrize(("batch", "expected"), [(32, [16]), (15, [15, 1])])
def test_train_accepts_short_batches(field, batch, expected):
    (row,) = load_history(train(CONFIGS / "rvdr/rvdr.py", make_spy_overrides(field, batch=batch)))
    assert [step["shape"][0] for step in Spy.steps] == expected
    assert math.isfinite(row["loss"])


def test_train_rounds_size_up_with_a_warning(field, caplog):
    run = train(CONFIGS / "rvdr/rvdr.py", make_spy_overrides(field, size=300))
    assert Spy.steps[0]["shape"][2:] == (320, 320)
    assert "320 is used" in caplog.text
    assert evaluate(run / "config.py", run / "best.pth", dict(size=300))["protocol"]["size"] == 320


def test_train_accepts_a_thousand_boxes_in_an_image(field):
    def crowd(coco):
        coco["annotations"] = [
            dict(id=n + 1, image_id=1, category_id=1, bbox=[n % 40 * 2, n // 40 * 3, 9, 9])
            for n in range(1000)
        ]

    run = train(YOLOV8N, make_training_overrides(make_edited_copy(field, crowd), size=160))
    assert load_history(run)[0]["loss_bbox"] > 0
    metrics = evaluate(run / "config.py", run / "best.pth")
    assert metrics["per_class"]["crop"]["boxes"] == 1000
    assert metrics["protocol"]["max_detections"] == 2000
    assert metrics["protocol"]["test_cfg"]["max_per_img"] == 2000


FASTER_RCNN = """
_base_ = "mmdet::_base_/models/faster-rcnn_r50_fpn.py"
model = dict(
    backbone=dict(depth=18, frozen_stages=-1, norm_eval=False, init_cfg=None),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=32),
    rpn_head=dict(in_channels=32, feat_channels=32),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=32), bbox_head=dict(in_channels=32, fc_out_channels=64)
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=32))),
    test_cfg=dict(rpn=dict(max_per_img=50), rcnn=dict(score_thr=0.001)),
)
"""


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_train_accepts_faster_rcnn(field, precision):
    config = write_text_file("faster_rcnn.py", FASTER_RCNN)
    run = train(
        config, make_training_overrides(field, epochs=2, **{"optim_wrapper.precision": precision})
    )
    first, second = load_history(run)
    assert second["loss_cls"] < first["loss_cls"]
    assert second["loss_rpn_bbox"] > 0
    assert evaluate(config, run / "best.pth")["gflops"] > 0
    corners = [
        row["bbox"][0] + row["bbox"][2]
        for row in json.loads((run / "predictions.json").read_text())
    ]
    assert 64 < max(corners) <= 96.001  # the image's pixels, not the input's


def test_layers_run_in_bfloat16_and_losses_in_float32():
    model, seen = build_model("rvdr/rvdr.py", 1), {}
    cfg = load_config(YOLOV8N, {"optim_wrapper.precision": "bfloat16"})
    head = model.bbox_head
    head.head_module.cls_preds[0].register_forward_hook(
        lambda _, i, out: seen.update(layer=out.dtype)
    )
    head.loss_cls.register_forward_hook(
        lambda _, inputs, out: seen.update(
            loss=inputs[0].dtype, cast=torch.is_autocast_enabled("cpu")
        )
    )
    batch = dict(
        inputs=torch.rand(2, 3, 64, 64), data_samples=dict(bboxes_labels=torch.zeros(0, 6))
    )
    losses = model.train_step(batch, build_optim_wrapper(model, cfg.optim_wrapper))
    assert seen == dict(layer=torch.bfloat16, loss=torch.float32, cast=False)
    assert losses["loss"].isfinite()  # with no box in the batch


def test_parts_of_both_papers_combine(field):
    config = write_text_file(
        "combined.py",
        "_base_ = 'weedet_mm::rvdr/rvdr.py'\n"
        "neck = dict(type='WeightedBiFPN', fusion='sum')\n"
        "model = dict(backbone=dict(reversible=True), neck=neck)",
    )
    trained = load_state_dict(train(config, make_training_overrides(field)) / "last.pth")
    assert (trained["backbone.columns.1.0.alpha"] != 0.5).any()
    assert (trained["neck.passes.0.node4.input_weights"] != 1).any()
