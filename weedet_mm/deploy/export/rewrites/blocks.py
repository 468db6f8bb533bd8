"""C2f, DWR and attention, with fewer copies between their convs."""

from typing import Any

from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import Tensor, nn

from weedet_mm.deploy.export.rewrites.utils import (
    Concatenation,
    SummedConvs,
    has_forward_of,
    replace_modules,
    select_output_channels,
)
from weedet_mm.models import DWR, VoVGSCSPC
from weedet_mm.models.layers.mobilevit import SeparableAttention

MAX_SUMMED_CHANNELS = 64  # per part; with more, summing is no faster


def get_input_convs(block: Any) -> list[Any]:
    """Return the convs that are the only consumers of `block`'s input, or [] if unknown."""
    if has_forward_of(block, VoVGSCSPC):
        return [block.main_conv, block.short_conv]
    if isinstance(block, UnsplitC2f):
        return [block.first, block.second]
    return [block.main_conv] if has_forward_of(block, CSPLayerWithTwoConv) else []


class UnsplitC2f(nn.Module):
    """C2f with one conv per half, instead of one conv and a split."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.mid_channels = mid_channels = source.mid_channels
        self.first = select_output_channels(source.main_conv, slice(mid_channels))
        self.second = select_output_channels(source.main_conv, slice(mid_channels, None))
        self.blocks = source.blocks
        self.final_conv: Any = Concatenation(source.final_conv)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x), self.second(x)]
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.final_conv(*parts)


def remove_splits(model: Any) -> None:
    """Compute C2f's halves with two convs: a split makes backends convert the memory format."""
    replace_modules(model, CSPLayerWithTwoConv, UnsplitC2f)


class PooledAttention(nn.Module):
    """Separable attention that pools the tokens before the key projection."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        qkv, channels = source.query_key_value, source.split_sizes
        convs = [nn.Conv2d(qkv.in_channels, count, 1) for count in channels]
        parameters = qkv.weight.split(channels), qkv.bias.split(channels)
        for conv, weight, bias in zip(convs, *parameters, strict=True):
            conv.load_state_dict(dict(weight=weight, bias=bias))
        self.query, self.key, self.value = convs
        self.project = source.project

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = (self.query(tokens).softmax(dim=-1) * tokens).sum(dim=-1, keepdim=True)
        return self.project(self.value(tokens).relu() * self.key(pooled))


def pool_before_keys(model: Any) -> None:
    """Move the key projection after the pooling, which is exact: attention weights sum to 1."""
    replace_modules(model, SeparableAttention, PooledAttention)


class SummedDWR(nn.Module):
    """DWR that sums one conv per branch, instead of concatenating the branches."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.region, self.branches = source.region, source.branches
        self.merge = SummedConvs(source.merge, [branch.out_channels for branch in source.branches])

    def forward(self, x: Tensor) -> Tensor:
        region = self.region(x)
        return x + self.merge(*(branch(region) for branch in self.branches))


def remove_concatenations(model: Any) -> None:
    """Sum per-part convs in blocks with few channels, where copying is slower than arithmetic."""
    replace_modules(model, DWR, SummedDWR)
    for block in list(model.modules()):
        if isinstance(block, UnsplitC2f) and block.mid_channels <= MAX_SUMMED_CHANNELS:
            block.final_conv = SummedConvs(block.final_conv.block, block.mid_channels)
