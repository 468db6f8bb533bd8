"""The comparison models: published complexity, and a protocol equal to the baseline's."""

import json
import math

import pytest
import torch
import torchvision
from mmengine.dataset import DefaultSampler
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support import (
    CONFIGS,
    YOLOV8N,
    build_model,
    count_gflops_at_640,
    load_history,
    make_blank_batch,
    make_training_overrides,
    write_text_file,
)
from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.checkpoint.pretrained import load_backbone, locate_weights
from weedet_mm.data.synthetic import generate_field
from weedet_mm.engine import evaluate, load_config, train
from weedet_mm.errors import UserError
from weedet_mm.evaluation import complexity
from weedet_mm.registry import DATA_SAMPLERS
from weedet_mm.upstream.single_label import keep_best_class

MODEL_NAMES = sorted(path.stem for path in CONFIGS.glob("comparison/*.py"))
LARGE_MODELS = {"faster_rcnn", "retinanet_r50", "yolov3", "yolov7_l", "yolov9_e"}
SLOW_MODELS = {*LARGE_MODELS, "ssd"}


def build_comparison_model(name, num_classes=12, size=640):
    return build_model(f"comparison/{name}.py", num_classes, size=size)


@pytest.mark.parametrize(
    ("name", "num_classes", "params", "gflops"),
    [
        ("ssd", 12, 25_216_190, 278.4),
        ("yolov3", 12, 61_582_969, 154.7),
        ("yolov4_tiny", 12, 5_899_526, 16.1),
        ("yolov5nu", 12, 2_510_788, 7.07),
        ("yolov5s", 1, 7_022_326, 15.8),
        ("yolov7_tiny", 12, 6_044_754, 13.1),
        ("yolov7_l", 12, 37_255_890, 103.3),
        ("efficientdet_d1", 12, 6_563_420, 11),
        ("retinanet", 12, 19_999_440, 126.6),
        ("yolov9_e", 1, 58_145_667, 191.3),
    ],
)
def test_comparison_model_has_documented_parameters_and_gflops(name, num_classes, params, gflops):
    model = build_comparison_model(name, num_classes)
    assert complexity.count_parameters(model) == params
    model = model if name == "yolov9_e" else complexity.fuse_model(model)  # published unfused
    assert count_gflops_at_640(model) == pytest.approx(gflops, abs=0.06)


def test_faster_rcnn_has_documented_parameters_and_gflops():
    model = build_comparison_model("faster_rcnn").to("meta")
    assert complexity.count_parameters(model) == 136_893_354
    with FlopCounterMode(display=False) as counter:
        model.rpn_head(model.extract_feat(torch.zeros(1, 3, 640, 640, device="meta")))
        num_rois = model.test_cfg.rpn.max_per_img
        model.roi_head.bbox_head(torch.zeros(num_rois, 512, 7, 7, device="meta"))
    assert round(counter.get_total_flops() / 1e9) == 330


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_comparison_config_uses_baseline_protocol(name):
    cfg, baseline_cfg = load_config(CONFIGS / f"comparison/{name}.py"), load_config(YOLOV8N)
    for key in (
        "train_cfg",
        "train_dataloader",
        "val_dataloader",
        "val_evaluator",
        "default_hooks",
    ):
        assert cfg[key] == baseline_cfg[key]
    test_cfg = cfg.model.test_cfg.get("rcnn", cfg.model.test_cfg)
    assert (test_cfg.score_thr, test_cfg.nms.iou_threshold, test_cfg.multi_label) == (
        0.001,
        0.7,
        False,
    )
    assert min(cfg.model.data_preprocessor.std) > 50
    assert cfg.model.data_preprocessor.bgr_to_rgb
    assert "Pretrained" not in str(cfg.model)


@pytest.mark.parametrize("name", ["retinanet", "efficientdet_d1", "yolov3"])
def test_comparison_model_has_no_frozen_layers(name):
    model = build_comparison_model(name)
    model.train()
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert all(layer.training for layer in model.modules())


@pytest.mark.parametrize(
    ("name", "class_weight", "object_weight"),
    [("yolov5s", 0.5, 1), ("yolov7_tiny", 0.5, 1), ("yolov7_l", 0.3, 0.7)],
)
def test_loss_weights_scale_with_num_classes_and_input_size(name, class_weight, object_weight):
    head = build_comparison_model(name, num_classes=4, size=320).bbox_head
    assert head.loss_cls.loss_weight == pytest.approx(class_weight / 20)
    assert head.loss_obj.loss_weight == pytest.approx(object_weight / 4)


def test_ssd_anchor_generator_computes_strides_and_sizes_for_640():
    anchors = build_comparison_model("ssd").bbox_head.prior_generator
    assert [stride for stride, _ in anchors.strides] == [8, 16, 32, 64, 80, 107]
    assert anchors.base_sizes == [45, 96, 211, 326, 442, 557]


@pytest.mark.parametrize("size", [64, 192, 224, 320, 416, 1024])
@pytest.mark.parametrize("name", ["ssd", "efficientdet_d1"])
def test_anchor_strides_match_feature_maps_at_any_input_size(name, size):
    model = build_comparison_model(name, size=size).to("meta").eval()
    map_sizes = [
        x.shape[2:] for x in model.extract_feat(torch.zeros(1, 3, size, size, device="meta"))
    ]
    anchors = model.bbox_head.prior_generator
    for (map_size, _), (stride, _) in zip(map_sizes, anchors.strides, strict=True):
        assert map_size == math.ceil(size / stride)


def test_keep_best_class_preserves_highest_score():
    logits = torch.tensor([[0.1, 0.6, 0.2, 0.1], [0.3, 0.05, 0.05, 0.6]]).log()
    expected = torch.tensor([[0, 0.6, 0, 0.4], [0.3, 0, 0, 0.7]])
    torch.testing.assert_close(keep_best_class(logits, 1, softmax=True).softmax(1), expected)
    scores = keep_best_class(torch.tensor([[0.0, -1, -2]]), 1, softmax=False).sigmoid()
    assert scores.tolist() == [[0.5, 0, 0]]


@pytest.mark.parametrize("name", ["ssd", "retinanet", "yolov4_tiny", "faster_rcnn"])
def test_single_label_prediction_returns_one_class_per_box(name):
    overrides = {}
    if name == "faster_rcnn":
        head = dict(fc_out_channels=8, reg_class_agnostic=True)
        overrides = {"model.roi_head.bbox_head": head}
    torch.manual_seed(0)
    model = build_model(f"comparison/{name}.py", 3, overrides, size=64).eval()
    test_cfg = model.test_cfg.get("rcnn", model.test_cfg)
    test_cfg.update(nms=dict(type="nms", iou_threshold=1), max_per_img=10**6, nms_pre=10**6)

    def count_detections():
        with torch.no_grad():
            return len(model.test_step(make_blank_batch(64))[0].pred_instances)

    single_label_count = count_detections()
    test_cfg.multi_label = True
    assert count_detections() == 3 * single_label_count > 0


@pytest.mark.parametrize("name", ["retinanet", "yolov7_l", "yolov9_e"])
def test_fuse_model_removes_batch_norm_and_preserves_outputs(name):
    torch.manual_seed(0)
    model, image = build_comparison_model(name).eval(), torch.rand(1, 3, 64, 64)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.uniform_(-0.2, 0.2)
            norm.running_var.uniform_(1, 2)
    fused_model = complexity.fuse_model(model)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused_model.modules())
    torch.testing.assert_close(fused_model(image), model(image), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_MODELS)) for name in MODEL_NAMES],
)
def test_comparison_model_trains_evaluates_and_loads(name, field):
    overrides = make_training_overrides(field, **{"val_cfg.type": "LossValLoop"})
    run = train(CONFIGS / f"comparison/{name}.py", overrides)
    (row,) = load_history(run)
    assert 0.05 < row["val_loss"] / row["loss"] < 20
    metrics = evaluate(run / "config.py", run / "best.pth")
    assert metrics["params"] == complexity.count_parameters(load_model(run).model)
    assert all(row["score"] > 0.001 for row in json.loads((run / "predictions.json").read_text()))


@DATA_SAMPLERS.register_module()
class RepeatingSampler(DefaultSampler):
    def __init__(self, num_repeats, **kwargs):
        super().__init__(**kwargs)
        self.order = list(range(len(self.dataset))) * num_repeats

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        return iter(self.order)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(MODEL_NAMES) - {"retinanet_r50", "yolov7_l"}))
def test_comparison_model_overfits_four_images(name, tmp_path):
    field = generate_field(tmp_path / "few", dict(train=4, val=1, test=1), size=128)
    no_augmentation = dict(zoom=0, shift=0, flip_horizontal=0, hue=0, saturation=0, brightness=0)
    train_cfg = dict(mosaic=False, augment=no_augmentation)
    overrides = make_training_overrides(field, size=128, epochs=1, batch=4, train_cfg=train_cfg)
    steps = 240 if name == "faster_rcnn" else 80 if name in LARGE_MODELS else 150
    # One long epoch, since saving the largest models takes longer than a step.
    overrides["train_dataloader.sampler"] = dict(
        _delete_=True, type="RepeatingSampler", num_repeats=steps
    )
    if name == "faster_rcnn":
        overrides["model.train_cfg.rcnn.sampler.num"] = 64
    run = train(CONFIGS / f"comparison/{name}.py", overrides)
    assert evaluate(run / "config.py", run / "best.pth", split="train")["mAP50"] > 0.8


def test_load_config_inherits_only_model_from_package_config():
    base = '_base_ = "mmyolo::yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py"\n'
    cfg = load_config(write_text_file("a.py", base))
    assert (cfg.model.backbone.widen_factor, cfg.train_cfg.max_epochs) == (0.25, 100)
    with pytest.raises(UserError, match="sets max_epochs, which would have no effect"):
        load_config(write_text_file("b.py", base + "max_epochs = 3"))


def test_train_loads_and_records_pretrained_resnet_weights(field):
    reference = torchvision.models.resnet18()
    save_file(reference.state_dict(), "resnet.safetensors")
    overrides = make_training_overrides(
        field, pretrained=True, imagenet_weights="resnet.safetensors"
    )
    overrides["optim_wrapper.optimizer.lr"] = 0
    run = train(CONFIGS / "comparison/retinanet.py", overrides)
    backbone = load_model(run).model.backbone
    torch.testing.assert_close(backbone.layer4[1].conv2.weight, reference.layer4[1].conv2.weight)
    protocol = evaluate(run / "config.py", run / "best.pth")["protocol"]
    assert protocol["started_from"] == "resnet.safetensors"
    with pytest.raises(UserError, match="does not fit this backbone"):
        load_backbone(build_comparison_model("ssd").backbone, "resnet.safetensors")


def test_train_rejects_pretrained_without_imagenet_weights(field):
    with pytest.raises(UserError, match="names no imagenet_weights"):
        train(YOLOV8N, make_training_overrides(field, pretrained=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("faster_rcnn", "vgg16"),
        ("ssd", "vgg16"),
        ("retinanet", "resnet18"),
        ("retinanet_r50", "resnet50"),
    ],
)
def test_hub_backbone_weights_reproduce_torchvision_features(name, reference_name):
    weights = load_config(CONFIGS / f"comparison/{name}.py").imagenet_weights
    backbone, reference = (
        build_comparison_model(name).backbone,
        torchvision.models.get_model(reference_name).eval(),
    )
    load_backbone(backbone, weights)
    backbone.eval()
    reference.load_state_dict(load_file(locate_weights(weights)), strict=False)
    if reference_name == "vgg16":
        layers, level = reference.features[: 23 if name == "ssd" else 30], 0
    else:
        layers, level = nn.Sequential(*list(reference.children())[:-2]), -1
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone(image)[level], layers(image))
