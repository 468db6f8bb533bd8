"""The two blocks of YOLOv9 (Wang, Yeh and Liao, arXiv 2402.13616)."""

from functools import partial

import torch
from mmyolo.models.layers import CSPLayerWithTwoConv, RepVGGBlock
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import BATCH_NORM, CBS, SILU, Cfg
from weedet_mm.registry import MODELS


class RepCSP(nn.Module):
    """A cross-stage partial block of residual units, each with a reparameterizable conv."""

    def __init__(self, channels: int, depth: int, conv_kwargs: Cfg) -> None:
        super().__init__()
        half_channels = channels // 2
        self.main_conv = CBS(channels, half_channels, **conv_kwargs)
        self.short_conv = CBS(channels, half_channels, **conv_kwargs)
        self.units = nn.ModuleList(
            nn.Sequential(
                RepVGGBlock(half_channels, half_channels, use_bn_first=False, **conv_kwargs),
                CBS(half_channels, half_channels, 3, **conv_kwargs),
            )
            for _ in range(depth)
        )
        self.final_conv = CBS(channels, channels, **conv_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) features to the same shape."""
        main = self.main_conv(x)
        for unit in self.units:
            main = main + unit(main)
        return self.final_conv(torch.cat([main, self.short_conv(x)], dim=1))


@MODELS.register_module()
class GELAN(CSPLayerWithTwoConv):
    """C2f's topology, with two `RepCSP` blocks instead of its bottlenecks.

    `add_identity` is part of the common block interface and is ignored: units are always residual.

    Args:
        mid_channels: Channels before the split into halves. Defaults to `out_channels`.
        num_blocks: Residual units in each `RepCSP`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        mid_channels: int | None = None,
        num_blocks: int = 2,
        add_identity: bool = True,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        conv_kwargs: Cfg = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        half = (mid_channels or out_channels) // 2
        super().__init__(in_channels, out_channels, half / out_channels, 2, **conv_kwargs)
        self.blocks = nn.ModuleList(
            nn.Sequential(RepCSP(half, num_blocks, conv_kwargs), CBS(half, half, 3, **conv_kwargs))
            for _ in range(2)
        )


@MODELS.register_module()
class PoolingDownsample(nn.Module):
    """YOLOv9's ADown: average pooling, then a strided conv or max pooling per channel half."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 2,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        super().__init__()
        conv = partial(CBS, in_channels // 2, out_channels // 2, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.strided = conv(kernel_size, stride)
        self.pooled = nn.Sequential(nn.MaxPool2d(kernel_size, stride, kernel_size // 2), conv())

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, in_channels, h, w) to (batch, out_channels, h / stride, w / stride)."""
        conv_input, pool_input = F.avg_pool2d(x, 2, stride=1).chunk(2, dim=1)
        return torch.cat([self.strided(conv_input), self.pooled(pool_input)], dim=1)
