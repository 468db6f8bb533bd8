"""SSD's extra layers, for any input size."""

import math
from collections.abc import Sequence
from typing import Any

from mmdet.models.necks import SSDNeck

from weedet_mm.registry import MODELS


def compute_ssd_levels(input_size: int) -> tuple[list[int], list[int]]:
    """Return the sizes of the six feature maps, and the padding of the four extra layers."""
    map_sizes, paddings = [math.ceil(input_size / stride) for stride in (8, 16, 32, 64)], [1, 1]
    for _ in range(2):  # unpadded 3x3 convs, unless the map is too small for one
        paddings.append(0 if map_sizes[-1] >= 3 else 1)
        map_sizes.append(map_sizes[-1] - 2 + 2 * paddings[-1])
    return map_sizes, paddings


@MODELS.register_module()
class FittedSSDNeck(SSDNeck):
    """SSD300's neck, padded where an input below 288 pixels would leave an empty feature map."""

    def __init__(self, input_side: int, level_paddings: Sequence[int], **kwargs: Any) -> None:
        paddings = list(map(max, level_paddings, compute_ssd_levels(input_side)[1], strict=True))
        # The upstream default is one list that every instance appends to.
        init_cfg = [dict(type="Xavier", distribution="uniform", layer="Conv2d")]
        super().__init__(level_paddings=paddings, **(dict(init_cfg=init_cfg) | kwargs))
