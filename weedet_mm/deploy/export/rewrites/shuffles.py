"""GSConv without its channel shuffle."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.deploy.export.rewrites.blocks import get_input_convs
from weedet_mm.deploy.export.rewrites.utils import (
    has_forward_of,
    reorder_inputs,
    replace_modules,
    select_output_channels,
)
from weedet_mm.models import GSConv, PluggablePAFPN, VoVGSCSPC


class UnshuffledGSConv(nn.Module):
    """Channel i of its output is channel `order[i]` of the GSConv's."""

    def __init__(self, source: GSConv) -> None:
        super().__init__()
        self.dense, self.depthwise = source.dense, source.depthwise
        channels = torch.arange(2 * source.mid_channels)[None, :, None]
        self.order = F.channel_shuffle(channels, source.mid_channels).flatten().argsort()

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense(x)
        return torch.cat([dense, self.depthwise(dense)], dim=1)


class ExportableGSConv(UnshuffledGSConv):
    """GSConv with its channel shuffle written as a reshape and a transpose."""

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return output.reshape(1, -1, 2, *output.shape[2:]).transpose(1, 2).reshape(output.shape)


def expand_shuffles(model: Any) -> None:
    """Expand the shuffles that `remove_shuffles` leaves, since ONNX has no such operator."""
    replace_modules(model, GSConv, ExportableGSConv)


def remove_shuffles(model: Any) -> None:
    """Remove GSConv's channel shuffle by permuting the weights of the convs that consume it."""
    for node in list(model.modules()):
        if has_forward_of(node, VoVGSCSPC) and len(node.blocks) == 1:
            (unit,) = node.blocks
            unit.narrow, unit.widen = UnshuffledGSConv(unit.narrow), UnshuffledGSConv(unit.widen)
            reorder_inputs(unit.widen.dense, unit.narrow.order)
            order = unit.widen.order  # the shortcut is added to this, so its whole path follows
            node.main_conv, unit.shortcut = (
                select_output_channels(conv, order) for conv in (node.main_conv, unit.shortcut)
            )
            reorder_inputs(unit.narrow.dense, order)
            reorder_inputs(node.final_conv, order, start=len(order))
        elif has_forward_of(node, PluggablePAFPN):
            for index, block in enumerate(node.bottom_up_layers):
                if has_forward_of(
                    down := node.downsample_layers[index], GSConv
                ) and get_input_convs(block):
                    node.downsample_layers[index] = down = UnshuffledGSConv(down)
                    for input_conv in get_input_convs(block):
                        reorder_inputs(input_conv, down.order)
