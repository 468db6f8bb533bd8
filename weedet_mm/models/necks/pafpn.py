"""YOLOv8's neck with registered blocks, and RVDR-YOLOv8's slim neck."""

from typing import Any

from mmyolo.models import YOLOv8PAFPN
from mmyolo.models.utils import make_divisible, make_round
from torch import nn

from weedet_mm.models.layers.common import DEFAULT_BLOCK, DEFAULT_DOWNSAMPLE, Cfg, build_layer
from weedet_mm.registry import MODELS


@MODELS.register_module()
class PluggablePAFPN(YOLOv8PAFPN):
    """`YOLOv8PAFPN` for any `in_channels`. Other arguments go to the base class.

    The upstream neck sizes its layers as if `in_channels` equalled `out_channels`.

    Args:
        block_cfg: The block that follows each concatenation.
        downsample_cfg: The stride-2 layer of the bottom-up path.
        last_block_cfg: The block of the coarsest output, if it differs.
    """

    def __init__(
        self,
        block_cfg: Cfg = DEFAULT_BLOCK,
        downsample_cfg: Cfg = DEFAULT_DOWNSAMPLE,
        last_block_cfg: Cfg | None = None,
        **kwargs: Any,
    ) -> None:
        self.block_cfg, self.downsample_cfg = block_cfg, downsample_cfg
        self.last_block_cfg = last_block_cfg or block_cfg
        super().__init__(**kwargs)

    def build_top_down_layer(self, idx: int) -> nn.Module:
        inputs = [self._get_top_down_channels(idx), self.in_channels[idx - 1]]
        return self._build_node(self.block_cfg, inputs, self.out_channels[idx - 1])

    def build_bottom_up_layer(self, idx: int) -> nn.Module:
        inputs = [self.out_channels[idx], self._get_top_down_channels(idx + 1)]
        block_cfg = self.last_block_cfg if idx + 2 == len(self.in_channels) else self.block_cfg
        return self._build_node(block_cfg, inputs, self.out_channels[idx + 1])

    def build_downsample_layer(self, idx: int) -> nn.Module:
        channels = self._scale_channels(self.out_channels[idx])
        conv_kwargs = dict(kernel_size=3, stride=2, norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
        return build_layer(self.downsample_cfg, channels, channels, **conv_kwargs)

    def get_upsampled_channels(self) -> list[int]:
        """Return the channel count of each top-down layer's upsampled input, coarsest first."""
        levels = range(len(self.in_channels) - 1, 0, -1)
        return [self._scale_channels(self._get_top_down_channels(idx)) for idx in levels]

    def _scale_channels(self, channels: int) -> int:
        return make_divisible(channels, self.widen_factor)

    def _get_top_down_channels(self, idx: int) -> int:
        """Return level `idx`'s unscaled channels after the top-down path, which skips the top."""
        return self.in_channels[idx] if idx == len(self.in_channels) - 1 else self.out_channels[idx]

    def _build_node(self, cfg: Cfg, input_channels: list[int], out_channels: int) -> nn.Module:
        in_channels = sum(map(self._scale_channels, input_channels))
        num_blocks = make_round(self.num_csp_blocks, self.deepen_factor)
        kwargs = dict(num_blocks=num_blocks, add_identity=False)
        kwargs.update(norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
        return build_layer(cfg, in_channels, self._scale_channels(out_channels), **kwargs)


@MODELS.register_module()
class SlimNeck(PluggablePAFPN):
    """`PluggablePAFPN` with VoVGSCSPC blocks and GSConv downsampling."""

    def __init__(self, **kwargs: Any) -> None:
        defaults = dict(block_cfg=dict(type="VoVGSCSPC"), downsample_cfg=dict(type="GSConv"))
        super().__init__(**(defaults | kwargs))
