"""YOLOv8-MBM's neck: a feature pyramid whose nodes learn a weight for each input."""

from collections.abc import Callable, Sequence

import torch
from mmyolo.models.utils import make_divisible, make_round
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import (
    BATCH_NORM,
    CBS,
    DEFAULT_BLOCK,
    DEFAULT_DOWNSAMPLE,
    SILU,
    Cfg,
    DefaultInitModule,
    build_layer,
)
from weedet_mm.registry import MODELS

FUSION_EPS = 1e-4
FUSION_MODES = ("concat", "sum")


class FusionNode(nn.Module):
    """Concatenates or sums its inputs with learned normalized weights, then applies a block."""

    def __init__(self, num_inputs: int, fusion: str, block: nn.Module) -> None:
        super().__init__()
        self.fusion = fusion
        self.input_weights = nn.Parameter(torch.ones(num_inputs))
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        """Fuse (batch, channels, h, w) inputs of equal h and w into one feature map."""
        weights = self.input_weights.relu()
        normalized = weights / (weights.sum() + FUSION_EPS)
        scaled = [weight * feature for weight, feature in zip(normalized, inputs, strict=True)]
        fused = torch.cat(scaled, dim=1) if self.fusion == "concat" else sum(scaled[1:], scaled[0])
        return self.block(fused)


class BiFPNPass(nn.Module):
    """Top-down, then bottom-up. The middle output also reads the middle input directly."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: Sequence[int],
        build_node: Callable[[list[int], int], FusionNode],
        build_downsample: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        (in3, in4, in5), (out3, out4, out5) = in_channels, out_channels
        self.middle = build_node([in5, in4], out4)
        self.node3 = build_node([out4, in3], out3)
        self.down3 = build_downsample(out3)
        self.node4 = build_node([out3, out4, in4], out4)
        self.down4 = build_downsample(out4)
        self.node5 = build_node([out4, in5], out5)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map level i from (batch, in_channels[i], h, w) to (batch, out_channels[i], h, w)."""
        p3, p4, p5 = features
        middle = self.middle(F.interpolate(p5, scale_factor=2), p4)
        out3 = self.node3(F.interpolate(middle, scale_factor=2), p3)
        out4 = self.node4(self.down3(out3), middle, p4)
        return out3, out4, self.node5(self.down4(out4), p5)


class ChannelProjections(nn.ModuleList):
    """A 1x1 conv for each level whose input and output channels differ."""

    def __init__(self, sources: Sequence[int], targets: Sequence[int], conv_kwargs: Cfg) -> None:
        super().__init__(
            nn.Identity() if source == target else CBS(source, target, **conv_kwargs)
            for source, target in zip(sources, targets, strict=True)
        )

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map level i from (batch, sources[i], h, w) to (batch, targets[i], h, w)."""
        return tuple(layer(feature) for layer, feature in zip(self, features, strict=True))


@MODELS.register_module()
class WeightedBiFPN(DefaultInitModule):
    """A three-level BiFPN that also takes `PluggablePAFPN`'s arguments.

    Args:
        fusion: "concat" matches the paper's weight file sizes; "sum" is its formula.
        sum_channels: Channels of all levels for "sum", before `widen_factor`. Defaults to
            `out_channels[0]`.
        num_layers: Number of sequential `BiFPNPass` layers.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: Sequence[int],
        fusion: str = "concat",
        sum_channels: int | None = None,
        num_layers: int = 1,
        widen_factor: float = 1.0,
        deepen_factor: float = 1.0,
        num_csp_blocks: int = 3,
        block_cfg: Cfg = DEFAULT_BLOCK,
        downsample_cfg: Cfg = DEFAULT_DOWNSAMPLE,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
        init_cfg: Cfg | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if fusion not in FUSION_MODES:
            raise ValueError(f"fusion must be one of {FUSION_MODES}, got {fusion!r}.")
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, got {num_layers}.")
        if sum_channels and fusion != "sum":
            raise ValueError(f"sum_channels={sum_channels} requires fusion='sum', got {fusion!r}.")
        conv_kwargs = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        num_blocks = make_round(num_csp_blocks, deepen_factor)
        block_kwargs = dict(conv_kwargs, num_blocks=num_blocks, add_identity=False)
        downsample_kwargs = dict(conv_kwargs, kernel_size=3, stride=2)

        def build_node(input_channels: list[int], node_channels: int) -> FusionNode:
            fused_channels = sum(input_channels) if fusion == "concat" else input_channels[0]
            block = build_layer(block_cfg, fused_channels, node_channels, **block_kwargs)
            return FusionNode(len(input_channels), fusion, block)

        def build_downsample(channels: int) -> nn.Module:
            return build_layer(downsample_cfg, channels, channels, **downsample_kwargs)

        # Channels per level: `projected` into the first pass, and `hidden` out of every pass.
        projected = inputs = [make_divisible(channels, widen_factor) for channels in in_channels]
        hidden = outputs = [make_divisible(channels, widen_factor) for channels in out_channels]
        if fusion == "sum":
            projected = hidden = [make_divisible(sum_channels or out_channels[0], widen_factor)] * 3
        self.enter = ChannelProjections(inputs, projected, conv_kwargs)
        pass_inputs = [projected] + [hidden] * (num_layers - 1)
        self.passes = nn.Sequential(
            *(BiFPNPass(channels, hidden, build_node, build_downsample) for channels in pass_inputs)
        )
        self.leave = ChannelProjections(hidden, outputs, conv_kwargs)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map level i from (batch, in_channels[i], h, w) to (batch, out_channels[i], h, w)."""
        return self.leave(self.passes(self.enter(features)))
