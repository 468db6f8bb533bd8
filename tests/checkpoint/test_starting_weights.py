"""What a run starts from: a checkpoint with other classes, an `init_cfg`, or nothing."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmdet.apis import DetInferencer, init_detector
from mmengine import Config

from tests.spy import Spy, load_state_dict, make_spy_overrides
from tests.support import (
    CONFIGS,
    YOLOV8N,
    build_model,
    make_image_record,
    make_training_overrides,
    write_text_file,
)
from weedet_mm.checkpoint.fine_tuning import load_starting_weights, validate_class_coverage
from weedet_mm.checkpoint.format import save_checkpoint
from weedet_mm.checkpoint.pretrained import get_starting_weights
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.engine import load_config, train
from weedet_mm.errors import UserError
from weedet_mm.study.analysis.protocol import format_starting_weights

RVDR = CONFIGS / "rvdr/rvdr.py"
CAT = '_base_ = "mmyolo::yolov8/yolov8_s_fast_1xb12-40e_cat.py"\n'
SMALL_FASTER_RCNN = {
    "model.backbone.depth": 11,
    "model.roi_head.bbox_head.fc_out_channels": 8,
}


def make_dataset(classes, labels=None, roles=None):
    labels = range(len(classes)) if labels is None else labels
    image = make_image_record([[0, 0, 9, 9]] * len(labels), labels)
    return AnnotatedDataset(Path("data"), tuple(classes), dict(train=[image]), roles or {})


def fine_tune(config, checkpoint_classes, classes, overrides=None):
    """Return a random model, and one for `classes` that starts from it."""
    source, target = (
        build_model(config, len(names), overrides, 64) for names in (checkpoint_classes, classes)
    )
    for name, parameter in source.named_parameters():
        if "_head." in name:
            torch.nn.init.normal_(parameter, std=0.1)
    dataset_meta = dict(classes=checkpoint_classes, roles=[None] * len(checkpoint_classes))
    meta = dict(weedet_version="", settings={}, data_digest="", images={}, epoch=1, photos_seen=1)
    meta["dataset_meta"] = dataset_meta
    save_checkpoint(Path("source.pth"), dict(meta=meta, state_dict=source.state_dict()))
    cfg = load_config(CONFIGS / config, dict(overrides or {}, size=64))
    load_starting_weights(target, cfg, Path("source.pth"), make_dataset(classes))
    return source.eval(), target.eval()


@pytest.mark.parametrize(
    ("config", "leading", "trailing"),
    [
        ("comparison/retinanet.py", 0, 0),
        ("comparison/efficientdet_d1.py", 0, 0),
        ("comparison/ssd.py", 0, 1),
        ("comparison/yolov4_tiny.py", 5, 0),
        ("comparison/yolov5s.py", 0, 0),  # MMYOLO's heads return the class scores on their own
        ("comparison/yolov7_tiny.py", 0, 0),
    ],
)
@torch.no_grad()
def test_init_matches_classes_by_name_for_every_anchor(config, leading, trailing):
    images = torch.rand(1, 3, 64, 64)
    source, target = (
        model(images)[0][0].unflatten(1, (-1, leading + class_count + trailing))
        for model, class_count in zip(fine_tune(config, [*"abc"], [*"cdab"]), (3, 4), strict=True)
    )
    classes = [leading + 2, leading + 3, leading]  # a, b and c, in the new order
    indices = [*range(leading), *classes, *range(leading + 4, leading + 4 + trailing)]
    torch.testing.assert_close(target[:, :, indices], source)
    assert not any(torch.allclose(target[:, :, leading + 1], output) for output in source.unbind(2))


@torch.no_grad()
def test_init_reorders_faster_rcnn_scores_and_per_class_boxes():
    models = fine_tune("comparison/faster_rcnn.py", [*"abc"], [*"cab"], SMALL_FASTER_RCNN)
    regions = torch.rand(2, 512, 7, 7)
    (scores, boxes), (new_scores, new_boxes) = (m.roi_head.bbox_head(regions) for m in models)
    torch.testing.assert_close(new_scores, scores[:, [2, 0, 1, 3]])
    torch.testing.assert_close(new_boxes.view(2, 3, 4), boxes.view(2, 3, 4)[:, [2, 0, 1]])


@torch.no_grad()
def test_init_keeps_a_hidden_layer_that_is_as_wide_as_the_class_list():
    classes = [f"species {index}" for index in range(32)]
    source, target = fine_tune("sprig/sprig.py", classes, classes[::-1])
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(target(images)[0][0], source(images)[0][0].flip(1))


@pytest.mark.parametrize(
    ("classes", "roles", "message"),
    [
        (["crop", "weed", "thistle"], {}, r"detects crop, weed, .* classes=\['thistle'\]"),
        (["beet", "dock", "thistle"], dict(beet="crop", dock="weed"), "detects beet, and the"),
    ],
)
def test_init_rejects_an_inherited_class_with_no_train_box(classes, roles, message):
    with pytest.raises(UserError, match=message):
        validate_class_coverage(make_dataset(classes, [2], roles), ["crop", "weed"], Path("a.pth"))


def test_init_warns_of_checkpoint_classes_that_the_data_leaves_out(caplog):
    dataset = make_dataset(["thistle"], roles=dict(thistle="weed"))
    validate_class_coverage(dataset, ["crop", "weed"], Path("a.pth"))
    assert caplog.messages[0].startswith("No class of the data starts from crop in a.pth.")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(model=dict(backbone=dict(init_cfg=dict(type="Kaiming")))), None),
        (dict(model=dict(init_cfg=[dict(type="mmdet.Pretrained", checkpoint="a.pth")])), "a.pth"),
        (dict(model=dict(backbone=dict(pretrained="torchvision://vgg"))), "torchvision://vgg"),
        (dict(model=dict(backbone=dict(model_name="vit", pretrained=True))), "pretrained vit"),
        (
            dict(model=dict(neck=dict(pretrained="b")), pretrained=True, imagenet_weights="a"),
            "a, b",
        ),
        (dict(model=dict(backbone=dict(pretrained="b")), load_from="sprig"), "sprig"),
    ],
)
def test_get_starting_weights_finds_every_source(settings, expected):
    assert get_starting_weights(Config(settings)) == expected


def test_a_backbone_loads_its_init_cfg_and_is_marked_as_pretrained(field, run):
    init_cfg = dict(type="Pretrained", checkpoint=str(run / "best.pth"), prefix="backbone.")
    trained = train(RVDR, make_spy_overrides(field, **{"model.backbone.init_cfg": init_cfg}))
    name = next(name for name in Spy.start if name.startswith("backbone."))
    assert torch.equal(Spy.start[name], load_state_dict(run / "best.pth")[name])
    assert (
        format_starting_weights(SimpleNamespace(cfg=load_config(trained / "config.py")))
        == "best.pth"
    )


def test_an_init_cfg_that_loads_nothing_is_rejected(field, run):
    init_cfg = dict(type="Pretrained", checkpoint=str(run / "best.pth"))
    with pytest.raises(UserError, match=r"init_cfg of RevCol lacks (\d+) of its \1 parameters"):
        train(RVDR, make_training_overrides(field, **{"model.backbone.init_cfg": init_cfg}))


def test_an_upstream_load_from_is_not_dropped():
    with pytest.raises(UserError, match=r"load_from=https://download\.openmmlab\.com"):
        load_config(write_text_file("cat.py", CAT))


@pytest.mark.parametrize(
    "text",
    [
        CAT + "load_from = None",
        '_base_ = "weedet_mm::comparison/retinanet.py"\n'
        "model = dict(backbone=dict(frozen_stages=0))",
    ],
    ids=["cat", "retinanet"],
)
def test_freezing_random_weights_is_rejected(field, text):
    with pytest.raises(UserError, match=r"model\.backbone\.frozen_stages=\d would freeze random"):
        train(write_text_file("frozen.py", text), make_training_overrides(field))
    assert not Path("run/last.pth").exists()


def test_freezing_loaded_weights_is_accepted(field):
    torch.save(state := build_model(YOLOV8N, 3).state_dict(), "weights.pth")
    init_cfg = dict(type="Pretrained", checkpoint="weights.pth")
    settings = {"model.init_cfg": init_cfg, "model.backbone.frozen_stages": 4}
    run = train(YOLOV8N, make_training_overrides(field, **settings))
    name = "backbone.stem.conv.weight"
    torch.testing.assert_close(load_state_dict(run / "best.pth")[name], state[name])


def test_mmdetection_apis_reject_the_weights_of_another_model(run):
    config, checkpoint = str(run / "config.py"), str(run / "best.pth")
    with pytest.raises(UserError, match="does not fit this config's model"):
        init_detector(
            config, str(CONFIGS.parent / "weedet_mm/weights/sprig/best.pth"), device="cpu"
        )
    torch.save(dict(list(load_state_dict(checkpoint).items())[1:]), "partial.pth")
    with pytest.raises(UserError, match="missing keys"):
        init_detector(config, "partial.pth", device="cpu")
    cfg = Config.fromfile(config)
    cfg.model.bbox_head.head_module.num_classes = 2
    with pytest.raises(UserError, match="size mismatch"):
        DetInferencer(cfg, checkpoint, device="cpu", scope="weedet_mm")
