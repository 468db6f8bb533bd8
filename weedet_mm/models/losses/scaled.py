"""YOLOv5's and YOLOv7's scaling of the classification and objectness loss weights."""

from typing import Any

from mmdet.models.losses import CrossEntropyLoss

from weedet_mm.models.layers.common import REFERENCE_INPUT_SIZE
from weedet_mm.registry import MODELS

REFERENCE_NUM_CLASSES = 80


@MODELS.register_module()
class ScaledCrossEntropyLoss(CrossEntropyLoss):
    """A mean over classes or grid points, whose `loss_weight` is proportional to their number."""

    def __init__(
        self,
        num_classes: int = REFERENCE_NUM_CLASSES,
        input_side: int = REFERENCE_INPUT_SIZE,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        area_ratio = (input_side / REFERENCE_INPUT_SIZE) ** 2
        self.loss_weight *= num_classes / REFERENCE_NUM_CLASSES * area_ratio
