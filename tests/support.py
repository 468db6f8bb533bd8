import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import init_default_scope
from mmengine.dataset import pseudo_collate
from torch.utils.flop_counter import FlopCounterMode

from weedet_mm.config.resolver import resolve_model
from weedet_mm.data.structures import ImageRecord
from weedet_mm.engine import load_config
from weedet_mm.evaluation import complexity
from weedet_mm.registry import MODELS, TRANSFORMS
from weedet_mm.runtime.detections import Detections

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = ROOT / "configs"
YOLOV8N = CONFIGS / "yolov8/yolov8n.py"
SHARED = ROOT.parent / "shared" / "data"
needs_real_images = pytest.mark.skipif(not SHARED.is_dir(), reason="the real images are absent")


def make_training_overrides(data, **settings):
    return dict(data=str(data), size=64, epochs=1, batch=8, work_dir="run", device="cpu") | settings


def build_model(config, num_classes, overrides=None, size=640):
    init_default_scope("weedet_mm")  # fixtures of a module run before `isolated`
    cfg = load_config(CONFIGS / config, overrides)
    resolve_model(cfg.model, num_classes, size)
    model = MODELS.build(cfg.model)
    for layer in model.modules():
        if type(layer).__name__ == "L2Norm":  # its weights are stale memory until `init_weights`
            torch.nn.init.constant_(layer.weight, layer.scale)
    return model


def make_blank_batch(size):
    image = dict(img=torch.zeros(size, size, 3).byte().numpy(), ori_shape=(size, size))
    packed = TRANSFORMS.build(dict(type="mmdet.PackDetInputs"))
    return pseudo_collate([packed(dict(image, img_shape=(size, size), scale_factor=(1, 1)))])


def count_gflops_at_640(model):
    with FlopCounterMode(display=False) as counter:
        model.to("meta")(torch.zeros(1, 3, 640, 640, device="meta"))
    return counter.get_total_flops() / 1e9


def count_fused_complexity(model):
    folded = complexity.fuse_model(model)
    return complexity.count_parameters(folded), round(count_gflops_at_640(folded), 3)


def write_text_file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def load_history(run):
    with (run / "history.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def make_edited_copy(field, edit, splits=("train", "val", "test"), name="edited"):
    """Copy a COCO dataset into the working directory, applying `edit` to each split."""
    directory = Path(shutil.copytree(field, name)).resolve()
    for split in splits:
        file = directory / "annotations" / f"{split}.json"
        coco = json.loads(file.read_text())
        edit(coco)
        file.write_text(json.dumps(coco))
    return directory


def run_python(*arguments, check=True):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def make_image_record(boxes, labels=None, crowd=None, id=1):
    return ImageRecord(
        path=Path(f"{id}.jpg"),
        name=f"{id}.jpg",
        id=id,
        size=(1000, 1000),
        boxes=np.array(boxes, float).reshape(-1, 4),
        labels=np.array([0] * len(boxes) if labels is None else labels, int),
        crowd=np.array([0] * len(boxes) if crowd is None else crowd, bool),
    )


def make_detections(boxes, scores, labels=None):
    labels = np.array([0] * len(boxes) if labels is None else labels, int)
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), labels)


def run_pycocotools(truth, results):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    coco = COCO()
    coco.dataset = truth
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation
