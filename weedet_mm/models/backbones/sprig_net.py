"""Sprig's backbone: dense 3x3 convs, which inference backends run near peak CPU throughput."""

from collections.abc import Sequence
from typing import Any

from mmyolo.models import BaseBackbone
from mmyolo.models.layers import SPPFBottleneck
from torch import Tensor, nn

from weedet_mm.models.layers.common import BATCH_NORM, CBS, RELU, Cfg, DefaultInitModule
from weedet_mm.registry import MODELS

PATCH_SIZE = 4


class ResidualPair(nn.Module):
    """ResNet's basic block. Backends fuse its sum and last activation into the second conv."""

    def __init__(self, channels: int, norm_cfg: Cfg, act_cfg: Cfg) -> None:
        super().__init__()
        self.first = CBS(channels, channels, 3, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.second = CBS(channels, channels, 3, norm_cfg=norm_cfg, act_cfg=None)
        self.activate = MODELS.build(act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) features to the same shape."""
        return self.activate(self.second(self.first(x)) + x)


@MODELS.register_module()
class SprigNet(DefaultInitModule, BaseBackbone):
    """A patch stem, then a stage at each stride from 8 up. Other arguments go to `BaseBackbone`.

    Args:
        channels: Output channels of the stem, then of each stage. Multiples of 16 suit SIMD.
        depths: Number of `ResidualPair` blocks per stage.
    """

    def __init__(
        self,
        channels: Sequence[int],
        depths: Sequence[int],
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = RELU,
        **kwargs: Any,
    ) -> None:
        if len(channels) != len(depths) + 1:  # one for the stem, and one per stage
            raise ValueError(f"channels must have {len(depths) + 1} values, got {channels}.")
        self.conv_kwargs: dict[str, Any] = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        stages = list(zip(channels[:-1], channels[1:], depths, strict=True))
        kwargs.setdefault("out_indices", range(1, len(channels)))
        super().__init__(stages, **self.conv_kwargs, **kwargs)

    def build_stem_layer(self) -> nn.Module:
        channels = self.arch_setting[0][0]
        return CBS(self.input_channels, channels, PATCH_SIZE, PATCH_SIZE, **self.conv_kwargs)

    def build_stage_layer(self, stage_idx: int, setting: list) -> list[nn.Module]:
        in_channels, channels, depth = setting
        stage: list[nn.Module] = [CBS(in_channels, channels, 3, 2, **self.conv_kwargs)]
        stage += [ResidualPair(channels, **self.conv_kwargs) for _ in range(depth)]
        if stage_idx == self.num_stages - 1:
            stage.append(SPPFBottleneck(channels, channels, **self.conv_kwargs))
        return stage
