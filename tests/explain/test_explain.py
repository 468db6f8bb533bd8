from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import CONFIGS, build_model, write_text_file
from weedet_mm.checkpoint.format import load_checkpoint, save_checkpoint
from weedet_mm.checkpoint.model_loader import (
    UPSTREAM_TYPES,
    LoadedModel,
    iter_type_names,
    load_model,
)
from weedet_mm.cli import main
from weedet_mm.engine import load_config
from weedet_mm.errors import UserError
from weedet_mm.explain.command import explain
from weedet_mm.explain.gradcam import GradCAMExplainer
from weedet_mm.registry import MODELS, TASK_UTILS


class ColourBackbone(nn.Module):
    """Its features are the image's red and blue, so the expected heat map is known."""

    def forward(self, image):
        return tuple(nn.functional.avg_pool2d(image[:, ::2], stride) for stride in (8, 16, 32))


def build_colour_detector():
    model = build_model("yolov8/yolov8n.py", 2).eval()
    model.backbone = ColourBackbone()
    del model.neck
    head = model.bbox_head.head_module
    for level in range(3):
        head.cls_preds[level], head.reg_preds[level] = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 64, 1)
        head.cls_preds[level].weight.data = 10 * torch.eye(2)[..., None, None]
        head.cls_preds[level].bias.data.fill_(-99 if level else -8)
        head.reg_preds[level].weight.data.zero_()
        head.reg_preds[level].bias.data = 20 * torch.eye(16)[1].repeat(4)
    return LoadedModel(Path(), model, ["red", "blue"], {}, 128, None, 0.5, {})


@pytest.mark.parametrize("tile", [None, 128])
def test_heat_map_highlights_the_class_or_the_single_detection(tile):
    image = np.zeros((160, 320, 3), np.uint8)
    image[20:60, 20:60, 2] = 255
    image[100:140, 260:300, 2] = 230
    image[100:140, 20:60, 0] = 255
    explainer = GradCAMExplainer(replace(build_colour_detector(), tile=tile), image)

    def find_highlighted_squares(explanation):
        assert explanation.heat_map.shape == (320, 640)
        squares = [(20, 20), (100, 260), (100, 20)]
        return [
            explanation.heat_map[2 * y : 2 * y + 80, 2 * x : 2 * x + 80].max() > 0.3
            for y, x in squares
        ]

    assert find_highlighted_squares(explainer.explain_class(0)) == [True, True, False]
    assert find_highlighted_squares(explainer.explain_class(1)) == [False, False, True]
    right_index = np.where(
        explainer.detections.boxes[:, 0] > 200, explainer.detections.scores, 0
    ).argmax()
    assert find_highlighted_squares(explainer.explain_detection(int(right_index))) == [
        False,
        True,
        False,
    ]
    assert find_highlighted_squares(explainer.explain_detection(None)) == [False] * 3


@pytest.mark.parametrize("name", ["retinanet", "ssd", "yolov4_tiny", "yolov5s", "faster_rcnn"])
def test_explainer_gives_nonzero_heat_map_for_every_model_family(name):
    torch.manual_seed(0)
    overrides = {"model.roi_head.bbox_head.fc_out_channels": 16} if name == "faster_rcnn" else {}
    model = build_model(f"comparison/{name}.py", 2, overrides, size=64).eval()
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    explainer = GradCAMExplainer(
        LoadedModel(Path(), model, ["a", "b"], {}, 64, None, 0.5, {}), image
    )
    assert explainer.explain_detection(0).heat_map.max() == 1
    assert len(explainer.explain_class(explainer.detections.labels[0]).detections.scores)


def test_explain_plots_two_models_and_rejects_invalid_flags(run, field, capsys):
    image_path = next(field.glob("images/test_*"))
    models = [str(run), str(run / "last.pth")]
    assert main(["explain", *models, str(image_path), "--out", "a.png", "--class", "Crop"]) == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    first, second = explain([run, run], image_path, "b.pdf", detection_rank=1)
    np.testing.assert_array_equal(first.heat_map, second.heat_map)
    for flags, message in [
        (["--out", "a.png"], "exists already"),
        (["--out", "c.png", "--class", "maize"], "has no class 'maize'"),
        (["--out", "c.png", "--detection", "999"], "such detections"),
    ]:
        assert main(["explain", str(run), str(image_path), *flags]) == 1
        assert message in capsys.readouterr().err


def test_every_packaged_model_loads_without_its_config():
    configs = (path for path in CONFIGS.glob("*/*.py") if path.parent.name != "_base_")
    used_types = {name for path in configs for name in iter_type_names(load_config(path).model)}
    assert used_types - UPSTREAM_TYPES <= {*MODELS.module_dict, *TASK_UTILS.module_dict}


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.update(neck=dict(type="planted.Neck")),
        lambda model: model["neck"].update(_scope_="planted"),
        lambda model: model["test_cfg"]["nms"].update(type="__import__('planted')"),
        lambda model: model.update(type="KnowledgeDistillationSingleStageDetector"),
    ],
)
def test_load_model_rejects_checkpoint_that_would_run_code(run, edit, monkeypatch):
    write_text_file("planted.py", "open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    checkpoint = load_checkpoint(run / "best.pth")
    edit(checkpoint["meta"]["settings"]["model"])
    save_checkpoint(Path("foreign.pth"), checkpoint)
    with pytest.raises(UserError, match="which weedet_mm does not ship"):
        load_model("foreign.pth")
    assert not Path("ran").exists()
