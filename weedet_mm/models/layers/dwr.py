"""The dilation-wise residual block of RVDR-YOLOv8, and the C2f built from it."""

from functools import partial

import torch
from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import Tensor, nn

from weedet_mm.models.layers.common import BATCH_NORM, CBS, SILU, Cfg
from weedet_mm.registry import MODELS


@MODELS.register_module()
class DWR(nn.Module):
    """Three 3x3 branches, dilated by 1, 3 and 5, merged into a residual.

    Args:
        channels: Number of input and output channels.
        depthwise: Follow the paper's text: a ReLU after the first conv, and depthwise branches
            with no activation. The default, dense branches, matches the paper's parameter counts.
    """

    def __init__(
        self,
        channels: int,
        depthwise: bool = False,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        super().__init__()
        half = channels // 2
        build_conv = partial(CBS, norm_cfg=norm_cfg, act_cfg=act_cfg)
        branch_kwargs: Cfg = dict(groups=half, act_cfg=None) if depthwise else {}
        region_act_cfg = dict(type="ReLU") if depthwise else act_cfg
        self.region = build_conv(channels, half, 3, act_cfg=region_act_cfg)
        self.branches = nn.ModuleList(
            build_conv(half, out_channels, 3, dilation=dilation, **branch_kwargs)
            for dilation, out_channels in ((1, 2 * half), (3, half), (5, half))
        )
        self.merge = build_conv(4 * half, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) features to the same shape."""
        region = self.region(x)
        return x + self.merge(torch.cat([branch(region) for branch in self.branches], dim=1))


@MODELS.register_module()
class C2fDWR(CSPLayerWithTwoConv):
    """C2f with each bottleneck replaced by a `DWR`.

    `add_identity` is part of the common block interface and is ignored: a DWR is always residual.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_blocks: int = 1,
        add_identity: bool = True,
        depthwise: bool = False,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        super().__init__(
            in_channels, out_channels, num_blocks=num_blocks, norm_cfg=norm_cfg, act_cfg=act_cfg
        )
        self.blocks = nn.ModuleList(
            DWR(self.mid_channels, depthwise, norm_cfg, act_cfg) for _ in range(num_blocks)
        )
