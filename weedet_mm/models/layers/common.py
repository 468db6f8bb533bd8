"""YOLOv8's `CBS` and `C2f` layers, and the defaults and helpers that all blocks use."""

from typing import Any

from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import nn

from weedet_mm.registry import MODELS

Cfg = dict[str, Any]

REFERENCE_INPUT_SIZE = 640  # pixels; published anchors and loss weights assume this size
BATCH_NORM: Cfg = dict(type="BN", momentum=0.03, eps=0.001)
SILU: Cfg = dict(type="SiLU", inplace=True)
RELU: Cfg = dict(type="ReLU", inplace=True)
DEFAULT_BLOCK: Cfg = dict(type="C2f")
DEFAULT_DOWNSAMPLE: Cfg = dict(type="CBS")

MODELS.register_module("C2f", module=CSPLayerWithTwoConv)


@MODELS.register_module()
class CBS(ConvModule):
    """Conv, norm and activation, padded so that only the stride changes the feature map's size.

    The 2x2 and 4x4 kernels, which split the feature map into patches, get no padding.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg | None = SILU,
    ) -> None:
        padding = dilation * (kernel_size // 2) if kernel_size % 2 else 0
        conv_args = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(*conv_args, norm_cfg=norm_cfg, act_cfg=act_cfg)


def build_depthwise_conv(channels: int) -> nn.Conv2d:
    """Build a 3x3 depthwise conv without bias that preserves the input's shape."""
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)


def build_layer(cfg: Cfg, in_channels: int, out_channels: int, **defaults: Any) -> nn.Module:
    """Build the registered block `cfg`, whose keys take precedence over `defaults`."""
    return MODELS.build(defaults | dict(cfg, in_channels=in_channels, out_channels=out_channels))


def reset_conv_weights(module: nn.Module) -> None:
    """Replace `ConvModule`'s Kaiming weights by PyTorch's default, as YOLOv8 is trained."""
    for layer in module.modules():
        if isinstance(layer, ConvModule):
            layer.conv.reset_parameters()


class DefaultInitModule(BaseModule):
    """A backbone or neck with PyTorch's default conv initialization, unless `init_cfg` is set."""

    def init_weights(self) -> None:
        if self.init_cfg is None:
            reset_conv_weights(self)
        else:
            super().init_weights()
