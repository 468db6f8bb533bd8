"""The detector that runs a checkpoint, with the same interface as a bundle's."""

from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample

from weedet_mm.checkpoint.model_loader import LoadedModel
from weedet_mm.config.resolver import iter_sections
from weedet_mm.device import disable_tf32
from weedet_mm.evaluation.complexity import fuse_model
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.images import Size

UNLIMITED_DETECTIONS = 1_000_000
DEFAULT_IOU = 0.7  # for a head that has no NMS


class CheckpointDetector(BaseDetector):
    """Takes `Detector`'s arguments. `size` overrides the training input's width and height."""

    def __init__(
        self,
        loaded: LoadedModel,
        threshold: float | None = None,
        tile: int | None = None,
        max_detections: int | None = None,
        size: Size | None = None,
        class_agnostic: bool = True,
    ) -> None:
        threshold = loaded.confidence if threshold is None else threshold
        size, tile = size or (loaded.size, loaded.size), loaded.tile if tile is None else tile
        super().__init__(loaded.classes, loaded.roles, size, tile, threshold)
        self.image_size = loaded.image_size
        self.max_detections = max_detections or None
        self.model: Any = fuse_model(loaded.model)
        for module in self.model.modules():
            for section in iter_sections(getattr(module, "test_cfg", None)):
                if "score_thr" in section:
                    section.update(score_thr=threshold, max_per_img=UNLIMITED_DETECTIONS)
                    if class_agnostic:
                        self.agnostic_iou = section.get("nms", {}).get("iou_threshold", DEFAULT_IOU)

    @torch.no_grad()
    @disable_tf32()
    def infer(self, input_image: np.ndarray) -> Detections:
        shape = input_image.shape[:2]
        sample = DetDataSample(metainfo=dict(img_shape=shape, ori_shape=shape, scale_factor=(1, 1)))
        batch = dict(inputs=[torch.from_numpy(input_image).permute(2, 0, 1)], data_samples=[sample])
        return Detections.from_instances(self.model.test_step(batch)[0].pred_instances)

    def select_detections(self, outputs: Detections) -> Detections:
        return self.suppress_other_classes(outputs)[: self.max_detections]
