"""EfficientDet's neck (Tan, Pang and Le, arXiv 1911.09070), over strides 8 to 128."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import DefaultInitModule, build_depthwise_conv
from weedet_mm.models.necks.bifpn import FusionNode
from weedet_mm.registry import MODELS

NUM_LEVELS = 5
# At YOLO's momentum, the running statistics of this deep stack lag its weights in a short run.
FAST_BN = dict(type="BN", momentum=0.1, eps=0.001)


def _build_projection(in_channels: int, out_channels: int) -> nn.Module:
    return ConvModule(in_channels, out_channels, 1, bias=True, norm_cfg=FAST_BN, act_cfg=None)


def _build_node(num_inputs: int, channels: int) -> FusionNode:
    layers = [nn.SiLU(), build_depthwise_conv(channels), _build_projection(channels, channels)]
    return FusionNode(num_inputs, "sum", nn.Sequential(*layers))


def _downsample(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, stride=2, padding=1)


class SeparablePass(nn.Module):
    """One top-down and one bottom-up path of depthwise separable fusion nodes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.top_down = nn.ModuleList(_build_node(2, channels) for _ in range(NUM_LEVELS - 1))
        self.bottom_up = nn.ModuleList(_build_node(3, channels) for _ in range(NUM_LEVELS - 2))
        self.top = _build_node(2, channels)

    def forward(self, inputs: Sequence[Tensor], skips: Sequence[Tensor]) -> list[Tensor]:
        """Map five (batch, channels, h, w) levels to the same shapes.

        `skips` are the skip connections to the three middle outputs.
        """
        hidden = list(inputs)
        for level in reversed(range(NUM_LEVELS - 1)):
            # Resize by size, since stride 128 need not divide the input.
            coarser = F.interpolate(hidden[level + 1], size=inputs[level].shape[2:])
            hidden[level] = self.top_down[level](inputs[level], coarser)
        outputs = hidden[:1]
        for node, skip, middle in zip(self.bottom_up, skips, hidden[1:-1], strict=True):
            outputs.append(node(skip, middle, _downsample(outputs[-1])))
        return [*outputs, self.top(inputs[-1], _downsample(outputs[-1]))]


@MODELS.register_module()
class SeparableBiFPN(DefaultInitModule):
    """Input projections, two extra levels, and `num_layers` `SeparablePass` layers."""

    def __init__(self, in_channels: Sequence[int], out_channels: int, num_layers: int) -> None:
        super().__init__()
        self.enter = nn.ModuleList(_build_projection(c, out_channels) for c in in_channels)
        self.skip = nn.ModuleList(_build_projection(c, out_channels) for c in in_channels[1:])
        self.extra = _build_projection(in_channels[-1], out_channels)
        self.passes = nn.ModuleList(SeparablePass(out_channels) for _ in range(num_layers))

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map strides 8, 16 and 32 to five (batch, out_channels, h, w) at strides 8 to 128."""
        p6 = _downsample(self.extra(features[-1]))
        levels = [conv(x) for conv, x in zip(self.enter, features, strict=True)]
        levels += [p6, _downsample(p6)]
        skips = [*(conv(x) for conv, x in zip(self.skip, features[1:], strict=True)), p6]
        for layer in self.passes:
            levels = layer(levels, skips)
            skips = levels[1:-1]
        return tuple(levels)
