"""Building a detector from a checkpoint alone, with no config and no data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmengine import Config, ConfigDict
from mmengine.dataset import pseudo_collate
from mmengine.dist import is_distributed
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import nn

from weedet_mm.checkpoint.format import (
    CheckpointMeta,
    load_checkpoint,
    load_weights,
    locate_checkpoint,
)
from weedet_mm.config.loader import load_config, wrap_config_errors
from weedet_mm.config.resolver import drop_keys, iter_sections
from weedet_mm.datasets.transforms.per_image import Letterbox
from weedet_mm.device import select_device
from weedet_mm.errors import UserError
from weedet_mm.registry import MODELS, TASK_UTILS

# MMEngine imports any dotted name, mmcv evaluates an NMS's type, and some of MMDetection's models
# run a config that they are given. So a checkpoint may name only our own types, and these.
UPSTREAM_TYPES = frozenset(
    """
    mmdet mmyolo weedet_mm nms BN SyncBN GN SiLU ReLU LeakyReLU Hardswish
    YOLODetector FasterRCNN RetinaNet SingleStageDetector YOLOV3
    DetDataPreprocessor YOLOv5DetDataPreprocessor
    Darknet EfficientNet ResNet SSDVGG mmpretrain.VGG YOLOv5CSPDarknet YOLOv7Backbone
    FPN YOLOV3Neck YOLOv5PAFPN YOLOv7PAFPN ELANBlock TinyDownSampleBlock
    RetinaHead RPNHead SSDHead StandardRoIHead Shared2FCBBoxHead SingleRoIExtractor RoIAlign
    YOLOV3Head YOLOv5Head YOLOv5HeadModule YOLOv7Head YOLOv7HeadModule YOLOv8HeadModule
    AnchorGenerator YOLOAnchorGenerator DeltaXYWHBBoxCoder YOLOBBoxCoder
    GridAssigner MaxIoUAssigner PseudoSampler RandomSampler
    CrossEntropyLoss DistributionFocalLoss FocalLoss IoULoss L1Loss MSELoss SmoothL1Loss
    """.split()  # noqa: SIM905
)
INIT_KEYS = {"init_cfg", "pretrained"}  # they name weights to fetch, which would be replaced
DEFAULT_CONFIDENCE = 0.25  # for a checkpoint from an epoch that was not validated


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint's model, and what inference needs to know about it."""

    path: Path
    model: Any  # in eval mode
    classes: list[str]
    roles: dict[str, str]
    size: int
    tile: int | None
    confidence: float  # chosen on val
    meta: CheckpointMeta

    @property
    def image_size(self) -> float | None:
        """The training images' median longest side in pixels, if the checkpoint records it."""
        return self.meta.get("image_size")

    def build_batch(self, images: Sequence[np.ndarray]) -> dict[str, Any]:
        """Pack (H, W, 3) BGR arrays for `test_step`, which returns boxes in their pixels."""
        letterbox, pack = Letterbox(self.size), PackDetInputs()
        samples = (dict(img=image, ori_shape=image.shape[:2]) for image in images)
        return pseudo_collate([pack(letterbox(sample)) for sample in samples])


def load_model(
    path: str | Path, configs: Sequence[str | Path | Config] = (), device: str | None = None
) -> LoadedModel:
    """Build the model that a checkpoint describes. Nothing in the checkpoint is run.

    Args:
        path: A checkpoint, a run's directory for its best one, or a shipped model's name.
        configs: Trusted configs. Their plugins are imported, and their types are allowed too.
    """
    path = locate_checkpoint(path)
    saved = load_checkpoint(path)
    loaded = (cfg if isinstance(cfg, Config) else load_config(cfg) for cfg in configs)
    allowed = _get_allowed_types() | {name for cfg in loaded for name in iter_type_names(cfg.model)}
    with wrap_config_errors(path), DefaultScope.overwrite_default_scope("weedet_mm"):
        meta = saved["meta"]
        settings, metainfo = meta["settings"], meta["dataset_meta"]
        if foreign := sorted({*iter_type_names(settings["model"])} - allowed):
            raise UserError(
                f"{path} is built from {', '.join(foreign)}, which weedet_mm does not ship. "
                "If you trust its run, name that run's config.py with --config."
            )
        model = MODELS.build(ConfigDict(drop_keys(settings["model"], INIT_KEYS)))
        load_weights(model, saved["state_dict"], path)
        classes = [str(name) for name in metainfo["classes"]]
        roles = {name: role for name, role in zip(classes, metainfo["roles"], strict=True) if role}
        size, tile = settings["size"], settings["tile"]
    model = move_model_to_device(model, select_device(device)).eval()
    confidence = meta.get("confidence", DEFAULT_CONFIDENCE)
    return LoadedModel(path, model, classes, roles, size, tile, confidence, meta)


def iter_type_names(model: dict[str, Any]) -> Iterator[str]:
    """Yield every registry name that building `model` would look up."""
    for section in iter_sections(drop_keys(model, INIT_KEYS)):
        for key in section.keys() & {"type", "_scope_"}:
            yield str(section[key]).removeprefix("mmdet.").removeprefix("mmyolo.")


def _get_allowed_types() -> set[str]:
    for registry in (MODELS, TASK_UTILS):
        registry.import_from_location()
    return {*UPSTREAM_TYPES, *MODELS.module_dict, *TASK_UTILS.module_dict}


def move_model_to_device(model: nn.Module, device: torch.device) -> nn.Module:
    """Move `model` in channels-last format."""
    if device.type != "cuda" or not is_distributed():  # SyncBatchNorm needs several GPUs
        model = revert_sync_batchnorm(model)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
