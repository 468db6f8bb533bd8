"""Finding a fused model's layers, and the convs that replace them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def replace_modules(
    model: nn.Module, module_type: type, build: Callable[[Any], nn.Module | None]
) -> None:
    """Replace each `module_type` in `model` with `build(module)`, unless that is None."""
    for name, module in reversed(list(model.named_modules())):
        if has_forward_of(module, module_type) and (replacement := build(module)):
            model.set_submodule(name, replacement)


def has_forward_of(module: nn.Module, module_type: Any) -> bool:
    """Return whether `module` is a `module_type` whose `forward` no subclass has overridden."""
    return isinstance(module, module_type) and type(module).forward is module_type.forward


def select_output_channels(block: Any, channels: Tensor | slice) -> Any:
    """Return a copy of the `ConvModule` `block` that outputs only `channels`."""
    block = copy.deepcopy(block)
    conv = block.conv
    conv.weight, conv.bias = nn.Parameter(conv.weight[channels]), nn.Parameter(conv.bias[channels])
    conv.out_channels = len(conv.bias)
    return block


def reorder_inputs(block: Any, order: Tensor, start: int = 0) -> None:
    """Permute the input channels of `block`'s conv by `order`, from channel `start`, in place."""
    weight = block.conv.weight.data
    weight[:, start : start + len(order)] = weight[:, start + order]


class Concatenation(nn.Module):
    """Applies `block` to its inputs, concatenated along the channels."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *parts: Tensor) -> Tensor:
        return self.block(torch.cat(parts, dim=1))


class PartConvs(nn.Module):
    """A 1x1 `ConvModule` of a concatenation, as one conv for each part."""

    def __init__(self, block: Any, part_channels: int | list[int]) -> None:
        super().__init__()
        self.convs, self.activate = nn.ModuleList(), block.activate
        for weight in block.conv.weight.split(part_channels, dim=1):
            conv = nn.Conv2d(weight.size(1), weight.size(0), 1, bias=not self.convs)
            conv.load_state_dict(dict(weight=weight, bias=block.conv.bias), strict=False)
            self.convs.append(conv)


class SummedConvs(PartConvs):
    """Sums the parts' convs. Backends fuse the additions into the convs."""

    def forward(self, *parts: Tensor) -> Tensor:
        total = self.convs[0](parts[0])
        for conv, part in zip(self.convs[1:], parts[1:], strict=True):
            total = conv(part) + total
        return self.activate(total)
