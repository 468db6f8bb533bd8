import re
from pathlib import Path

import pytest
import torch
from mmengine import Config

from tests.support import CONFIGS, YOLOV8N, make_edited_copy, write_text_file
from weedet_mm.config.loader import save_config
from weedet_mm.config.resolver import resolve_config, validate_config
from weedet_mm.datasets.transforms.batch_augment import Batch
from weedet_mm.datasets.transforms.formatting import pack_batch
from weedet_mm.engine import load_config
from weedet_mm.engine.data_setup import load_data
from weedet_mm.errors import UserError
from weedet_mm.registry import MODELS

TRAINABLE = sorted(path for path in CONFIGS.glob("*/*.py") if path.parent.name != "_base_")


def load_resolved_config(config, field, **overrides):
    cfg = load_config(config, dict(overrides, data=str(field)))
    cfg = validate_config(cfg)
    cfg = resolve_config(cfg, load_data(cfg)[0], overrides)
    return cfg


def write_child_config(text, base='"weedet_mm::rvdr/rvdr.py"', name="child.py"):
    return write_text_file(name, f"_base_ = {base}\n{text}\n")


def collect_sizes(cfg):
    loaders = [cfg[f"{split}_dataloader"].dataset for split in ("train", "val", "test")]
    letterboxes = [dataset.pipeline[1] for dataset in loaders[1:]]
    return {section.size for section in [cfg, cfg.train_cfg.augment, *loaders, *letterboxes]}


@pytest.mark.parametrize("config", TRAINABLE, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_config_gives_every_parameter_a_gradient(config, field):
    model = MODELS.build(load_resolved_config(config, field, size=64).model)
    batch = Batch(255 * torch.rand(2, 3, 64, 64), torch.tensor([[0.0, 2, 4, 4, 60, 60]]))
    data = model.data_preprocessor(pack_batch(batch, model.data_preprocessor), training=True)
    model.parse_losses(model(**data, mode="loss"))[0].backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_resolve_config_propagates_a_child_configs_settings(field):
    text = """
epochs, batch, size = 7, 3, 96
model = dict(bbox_head=dict(loss_bbox=dict(loss_weight=2)))
"""
    cfg = load_resolved_config(write_child_config(text), field)
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size) == (7, 3)
    assert collect_sizes(cfg) == {96}
    assert MODELS.build(cfg.model).bbox_head.loss_bbox.loss_weight == 2


@pytest.mark.parametrize("earlier", ["epochs = 9", "train_cfg = dict(max_epochs=9)"])
@pytest.mark.parametrize("later", ["epochs = 4", "n = 4\ntrain_cfg = dict(max_epochs=n)"])
def test_load_config_takes_the_last_value_under_either_name(earlier, later):
    write_child_config(earlier, name="parent.py")
    config = write_child_config(later, '"parent.py"')
    assert load_config(config).train_cfg.max_epochs == 4
    assert load_config(config, dict(epochs=2)).train_cfg.max_epochs == 2
    assert load_config(config, {"train_cfg.max_epochs": 3}).train_cfg.max_epochs == 3


def test_load_config_applies_a_section_and_a_key_inside_it():
    loop = load_config(YOLOV8N, dict(epochs=3, train_cfg=dict(mosaic=False))).train_cfg
    assert (loop.max_epochs, loop.mosaic) == (3, False)


@pytest.mark.parametrize("name", ["max_epochs", "img_scale", "loss_bbox_weight", "epoch"])
def test_load_config_rejects_an_unknown_setting(name):
    with pytest.raises(UserError, match=f"child.py sets {name}, which would have no effect"):
        load_config(write_child_config(f"{name} = 5"))
    with pytest.raises(UserError, match="no effect"):
        load_config(YOLOV8N, {name: 5})


@pytest.mark.parametrize("key", ["model.train_cfg.assigner.num_classes", "train_cfg.augment.size"])
def test_resolve_config_rejects_an_override_of_a_derived_value(field, key):
    with pytest.raises(UserError, match="cannot take effect"):
        load_resolved_config(YOLOV8N, field, **{key: 5})


def test_a_saved_config_follows_new_settings(field, tmp_path):
    save_config(load_resolved_config(YOLOV8N, field, size=128, epochs=9), tmp_path / "saved.py")
    cfg = load_resolved_config(write_child_config("epochs = 2\nsize = 64", '"saved.py"'), field)
    assert (cfg.train_cfg.max_epochs, collect_sizes(cfg)) == (2, {64})


def test_classes_come_from_the_data_or_must_match_it(field):
    names = load_resolved_config(YOLOV8N, field).train_dataloader.dataset.metainfo.classes
    assert names == ["crop", "broadleaf_weed", "grassy_weed"]
    chosen = load_resolved_config(YOLOV8N, field, classes=["Grassy weed", "Crop"])
    assert chosen.val_dataloader.dataset.metainfo.classes == ["grassy_weed", "crop"]
    with pytest.raises(UserError, match=r"\['maize', .*\['crop', "):
        load_resolved_config(YOLOV8N, field, classes=["maize", *names[1:]])


@pytest.mark.parametrize(
    ("recipe", "momentum", "shape"),
    [
        ("rvdr_paper", 0.937, "linear"),
        ("mbm_paper", 0.9, "linear"),
        ("mbm_paper_stepped", 0.9, "step"),
    ],
)
def test_load_config_inherits_a_paper_recipe(field, recipe, momentum, shape):
    bases = f'["weedet_mm::rvdr/revcol.py", "weedet_mm::_base_/recipes/{recipe}.py"]'
    cfg = load_resolved_config(write_child_config("", bases), field)
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size, cfg.size) == (300, 32, 640)
    assert cfg.optim_wrapper.optimizer == dict(
        type="SGD", lr=0.01, momentum=momentum, weight_decay=5e-4, nesterov=True, foreach=True
    )
    assert cfg.default_hooks.param_scheduler.shape == shape


def test_class_names_stay_text_in_a_saved_config(field, tmp_path):
    names = ["{{ fileDirname }}", 'it\'s "{{$HOME:x}}"\\', "小麦 {{_base_.size}}"]

    def rename(coco):
        for category, name in zip(coco["categories"], names, strict=True):
            category["name"] = name

    roles = dict.fromkeys(names, "weed")
    save_config(
        load_resolved_config(YOLOV8N, make_edited_copy(field, rename), roles=roles),
        tmp_path / "saved.py",
    )
    saved = Config.fromfile("saved.py")
    assert (saved.val_dataloader.dataset.metainfo.classes, saved.roles) == (names, roles)


@pytest.mark.parametrize(
    "setting", [dict(size=0), dict(size="big"), dict(epochs=0), dict(batch=-1), dict(seed=-1)]
)
def test_validate_config_names_an_invalid_value(field, setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} must be an integer"):
        load_resolved_config(YOLOV8N, field, **setting)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("train_dataloader = dict(dataset=dict(data_root='farm'))", "dataset.data_root"),
        (
            "val_dataloader = dict(dataset=dict(metainfo=dict(classes=('cat',))))",
            "dataset.metainfo",
        ),
        ("test_dataloader = dict(dataset=dict(tile=256))", "test_dataloader.dataset.tile"),
        ("test_dataloader = dict(dataset=dict(split='val'))", "test_dataloader.dataset.split"),
        ("train_cfg = dict(augment=dict(size=320))", "train_cfg.augment.size"),
        ("val_evaluator = dict(max_detections=500)", "val_evaluator.max_detections"),
        ("model = dict(bbox_head=dict(head_module=dict(num_classes=1)))", "module.num_classes"),
        ("model = dict(test_cfg=dict(max_per_img=20))", "max_per_img"),
    ],
)
def test_resolve_rejects_a_derived_setting_in_a_config_file(field, text, key):
    save_config(load_resolved_config(YOLOV8N, field), Path("saved.py"))
    for base in ('"weedet_mm::rvdr/rvdr.py"', '"saved.py"'):
        with pytest.raises(UserError, match=f"{key}=.* cannot take effect"):
            load_resolved_config(write_child_config(text, base), field)


def test_resolve_rejects_a_derived_setting_inside_an_overriding_section(field):
    with pytest.raises(UserError, match=r"data_root=farm cannot take effect.*`data`"):
        load_resolved_config(YOLOV8N, field, train_dataloader=dict(dataset=dict(data_root="farm")))


def test_resolve_accepts_a_derived_setting_that_agrees(field):
    text = f"""
train_dataloader = dict(dataset=dict(data_root={f"{field}/images/.."!r}))
model = dict(bbox_head=dict(head_module=dict(num_classes=3)))
"""
    assert load_resolved_config(
        write_child_config(text), field
    ).train_dataloader.dataset.data_root == str(field)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_saved_config_follows_new_data_unless_its_data_root_is_edited(field, has_checksums):
    save_config(
        load_resolved_config(CONFIGS / "comparison/ssd.py", field, size=128), Path("saved.py")
    )
    text = Path("saved.py").read_text()
    text = text if has_checksums else text.partition("derived_checksums")[0]
    other_data = make_edited_copy(field, lambda coco: None)
    cfg = load_resolved_config(write_text_file("a.py", text), other_data, size=64, classes=["crop"])
    assert (cfg.val_dataloader.dataset.data_root, collect_sizes(cfg)) == (str(other_data), {64})
    assert (cfg.model.bbox_head.num_classes, cfg.model.neck.input_side) == (1, 64)
    for count in (1, 3):
        edited = re.sub(r"data_root=\s*'[^']*'", "data_root='farm'", text, count=count)
        with pytest.raises(UserError, match="data_root=farm cannot take effect"):
            load_resolved_config(write_text_file("b.py", edited), field)


def test_a_saved_config_follows_edits_to_its_top_level_settings(field):
    save_config(load_resolved_config(YOLOV8N, field, size=128), Path("saved.py"))
    other_data = make_edited_copy(field, lambda coco: None)
    text = Path("saved.py").read_text() + f"data, size = {str(other_data)!r}, 64\n"
    cfg = load_config(write_text_file("edited.py", text))
    cfg = validate_config(cfg)
    cfg = resolve_config(cfg, load_data(cfg)[0])
    assert (cfg.train_dataloader.dataset.data_root, collect_sizes(cfg)) == (str(other_data), {64})
