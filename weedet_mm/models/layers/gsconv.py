"""GSConv and the blocks made of it, as RVDR-YOLOv8's slim neck uses them."""

from functools import partial

import torch
from torch import Tensor, nn

from weedet_mm.models.layers.common import BATCH_NORM, CBS, SILU, Cfg
from weedet_mm.registry import MODELS


@MODELS.register_module()
class GSConv(nn.Module):
    """A dense conv computes half of the channels, and a depthwise 5x5 conv the rest from those.

    The output has the even-indexed channels of the two halves, then the odd-indexed ones.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg | None = SILU,
    ) -> None:
        super().__init__()
        if out_channels % 2:
            raise ValueError(f"GSConv out_channels must be even, got {out_channels}.")
        self.mid_channels = mid_channels = out_channels // 2
        build_conv = partial(CBS, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.dense = build_conv(in_channels, mid_channels, kernel_size, stride)
        self.depthwise = build_conv(mid_channels, mid_channels, 5, groups=mid_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, in_channels, h, w) to (batch, out_channels, h / stride, w / stride)."""
        dense = self.dense(x)
        concatenated = torch.cat([dense, self.depthwise(dense)], dim=1)
        return nn.functional.channel_shuffle(concatenated, self.mid_channels)


@MODELS.register_module()
class GSBottleneck(nn.Module):
    """Two GSConvs, the second without activations, plus a depthwise 1x1 shortcut."""

    def __init__(self, channels: int, norm_cfg: Cfg = BATCH_NORM, act_cfg: Cfg = SILU) -> None:
        super().__init__()
        self.narrow = GSConv(channels, channels // 2, 1, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.widen = GSConv(channels // 2, channels, 3, norm_cfg=norm_cfg, act_cfg=None)
        self.shortcut = CBS(channels, channels, groups=channels, norm_cfg=norm_cfg, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) features to the same shape."""
        return self.widen(self.narrow(x)) + self.shortcut(x)


@MODELS.register_module()
class VoVGSCSPC(nn.Module):
    """A cross-stage block with GS bottlenecks on one of its two paths.

    `add_identity` is part of the common block interface and is ignored: the shortcut always exists.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_blocks: int = 1,
        add_identity: bool = False,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        super().__init__()
        mid_channels = out_channels // 2
        build_conv = partial(CBS, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.short_conv = build_conv(in_channels, mid_channels)
        self.main_conv = build_conv(in_channels, mid_channels)
        self.blocks = nn.Sequential(
            *(GSBottleneck(mid_channels, norm_cfg, act_cfg) for _ in range(num_blocks))
        )
        self.final_conv = build_conv(2 * mid_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, in_channels, height, width) to (batch, out_channels, height, width)."""
        paths = [self.short_conv(x), self.blocks(self.main_conv(x))]
        return self.final_conv(torch.cat(paths, dim=1))
