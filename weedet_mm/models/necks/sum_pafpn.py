"""Sprig's neck: a top-down and a bottom-up path that sum inputs, avoiding concatenation."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import BATCH_NORM, CBS, RELU, Cfg, DefaultInitModule
from weedet_mm.registry import MODELS


@MODELS.register_module()
class SumPAFPN(DefaultInitModule):
    """Each node is one 3x3 conv of a sum. Every level keeps its channel count.

    Args:
        in_channels: Channels per level, from the finest to the coarsest.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = RELU,
        init_cfg: Cfg | None = None,
    ) -> None:
        super().__init__(init_cfg)
        build_conv = partial(CBS, norm_cfg=norm_cfg, act_cfg=None)

        def build_nodes(level_channels: Sequence[int]) -> nn.ModuleList:
            return nn.ModuleList(build_conv(c, c, 3, act_cfg=act_cfg) for c in level_channels)

        pairs = list(pairwise(in_channels))
        self.narrow = nn.ModuleList(build_conv(coarse, fine, 1) for fine, coarse in pairs)
        self.downsample = nn.ModuleList(build_conv(fine, coarse, 3, 2) for fine, coarse in pairs)
        self.top_down, self.bottom_up = build_nodes(in_channels[:-1]), build_nodes(in_channels[1:])

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map each (batch, in_channels[i], h, w) level to the same shape."""
        outputs = list(features)
        for level in reversed(range(len(outputs) - 1)):
            coarse = F.interpolate(self.narrow[level](outputs[level + 1]), scale_factor=2)
            outputs[level] = self.top_down[level](outputs[level] + coarse)
        for level, node in enumerate(self.bottom_up):
            outputs[level + 1] = node(self.downsample[level](outputs[level]) + outputs[level + 1])
        return tuple(outputs)
