"""A block from outside the package: C2f followed by squeeze-and-excitation."""

from typing import Any

from mmdet.models.layers import ChannelAttention
from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import Tensor

from weedet_mm.registry import MODELS


@MODELS.register_module()
class C2fSE(CSPLayerWithTwoConv):
    """C2f with channel attention on its output.

    Backbones and necks pass `num_blocks`, `add_identity`, `norm_cfg` and `act_cfg` as `kwargs`.
    """

    def __init__(self, in_channels: int, out_channels: int, **kwargs: Any) -> None:
        super().__init__(in_channels, out_channels, **kwargs)
        self.attention = ChannelAttention(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, in_channels, height, width) to (batch, out_channels, height, width)."""
        return self.attention(super().forward(x))
