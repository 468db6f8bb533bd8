"""Necks with less work between their blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.deploy.export.rewrites.blocks import get_input_convs
from weedet_mm.deploy.export.rewrites.utils import (
    Concatenation,
    PartConvs,
    has_forward_of,
    replace_modules,
)
from weedet_mm.models import PluggablePAFPN, SlimNeck
from weedet_mm.models.necks.bifpn import FUSION_EPS, FusionNode


def fold_fusion_weights(model: Any) -> None:
    """Fold BiFPN's input weights into the following conv."""
    input_channels: dict[nn.Module, list[int]] = {}

    def record_channels(node: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_channels[node] = [tensor.size(1) for tensor in inputs]

    nodes = [module for module in model.modules() if has_forward_of(module, FusionNode)]
    hooks = [node.register_forward_pre_hook(record_channels) for node in nodes]
    model.extract_feat(torch.zeros(1, 3, 64, 64))
    for hook in hooks:
        hook.remove()

    def fold_node(node: FusionNode) -> nn.Module | None:
        if node.fusion != "concat" or not get_input_convs(node.block):
            return None
        weights = node.input_weights.relu()
        weights = weights / (weights.sum() + FUSION_EPS)
        channel_weights = weights.repeat_interleave(torch.tensor(input_channels[node]))
        for input_conv in get_input_convs(node.block):
            input_conv.conv.weight.data *= channel_weights[:, None, None]
        return Concatenation(node.block)

    replace_modules(model, FusionNode, fold_node)


class TwoScaleConv(PartConvs):
    """A 1x1 conv of a (coarse, fine) pair of feature maps, upsampling after the coarse conv."""

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        coarse, fine = (conv(part) for conv, part in zip(self.convs, parts, strict=True))
        return self.activate(fine + F.interpolate(coarse, scale_factor=2))


def _split_input_convs(block: Any, coarse_channels: int) -> None:
    """Make `block` take a (coarse, fine) pair instead of their upsampled concatenation."""
    for name, child in list(block.named_children()):
        if child in get_input_convs(block):
            part_channels = [coarse_channels, child.conv.in_channels - coarse_channels]
            setattr(block, name, TwoScaleConv(child, part_channels))


class LateUpsamplingPAFPN(nn.Module):
    """A PAFPN whose top-down blocks upsample after their 1x1 convs."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.top_down, self.bottom_up = source.top_down_layers, source.bottom_up_layers
        self.downsample = source.downsample_layers
        for block, channels in zip(self.top_down, source.get_upsampled_channels(), strict=True):
            _split_input_convs(block, channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        outputs = [features[-1]]
        for block, fine in zip(self.top_down, features[-2::-1], strict=True):
            outputs.insert(0, block((outputs[0], fine)))
        for level, (down, block) in enumerate(zip(self.downsample, self.bottom_up, strict=True)):
            outputs[level + 1] = block(torch.cat([down(outputs[level]), outputs[level + 1]], dim=1))
        return outputs


def upsample_after_convs(model: Any) -> None:
    """Run 1x1 convs before upsampling, with which they commute, on a quarter of the points."""
    neck: Any = getattr(model, "neck", None)
    if type(neck) in (PluggablePAFPN, SlimNeck) and all(map(get_input_convs, neck.top_down_layers)):
        model.neck = LateUpsamplingPAFPN(neck)
