"""Anchor generators whose anchor sizes are proportional to the input size."""

import math
from collections.abc import Sequence
from typing import Any

from mmdet.models.task_modules import AnchorGenerator, SSDAnchorGenerator

from weedet_mm.models.layers.common import REFERENCE_INPUT_SIZE
from weedet_mm.models.necks.ssd import compute_ssd_levels
from weedet_mm.registry import TASK_UTILS

SSD_SIZE_RATIOS = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)  # SSD300's for COCO


@TASK_UTILS.register_module()
class FittedAnchorGenerator(AnchorGenerator):
    """`AnchorGenerator` with `scales`, specified for 640 pixels, rescaled to `input_side`."""

    def __init__(self, input_side: int, scales: Sequence[float], **kwargs: Any) -> None:
        scaled = [scale * input_side / REFERENCE_INPUT_SIZE for scale in scales]
        super().__init__(scales=scaled, **kwargs)


@TASK_UTILS.register_module()
class FittedSSDAnchorGenerator(SSDAnchorGenerator):
    """Anchors for `FittedSSDNeck`. Upstream computes sizes only for 300 and 512 pixel inputs."""

    def __init__(self, input_side: int, ratios: Sequence[Sequence[float]]) -> None:
        sizes = [round(ratio * input_side) for ratio in SSD_SIZE_RATIOS]
        strides = [math.ceil(input_side / size) for size in compute_ssd_levels(input_side)[0]]
        super().__init__(strides, ratios, sizes[:-1], sizes[1:], scale_major=False)
