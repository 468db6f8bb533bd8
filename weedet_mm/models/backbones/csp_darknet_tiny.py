"""YOLOv4-tiny's backbone (Wang, Bochkovskiy and Liao, arXiv 2011.08036)."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import CBS, DefaultInitModule
from weedet_mm.registry import MODELS

build_leaky_conv = partial(CBS, act_cfg=dict(type="LeakyReLU", negative_slope=0.1, inplace=True))


class TinyStage(nn.Module):
    """A cross-stage partial block followed by 2x2 max pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = build_leaky_conv(channels, channels, 3)
        self.first = build_leaky_conv(channels // 2, channels // 2, 3)
        self.second = build_leaky_conv(channels // 2, channels // 2, 3)
        self.merge = build_leaky_conv(channels, channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, c, h, w) to (batch, 2c, h / 2, w / 2) and an unpooled (batch, c, h, w)."""
        features = self.enter(x)
        first = self.first(features.chunk(2, dim=1)[1])
        merged = self.merge(torch.cat([self.second(first), first], dim=1))
        return F.max_pool2d(torch.cat([features, merged], dim=1), 2), merged


@MODELS.register_module()
class CSPDarknetTiny(DefaultInitModule):
    """Two strided convs, three `TinyStage` blocks and a 3x3 conv."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(build_leaky_conv(3, 32, 3, 2), build_leaky_conv(32, 64, 3, 2))
        self.stages = nn.ModuleList(TinyStage(channels) for channels in (64, 128, 256))
        self.top = build_leaky_conv(512, 512, 3)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, 3, h, w) to 256 channels at stride 16 and 512 channels at stride 32."""
        x = self.stem(images)
        for stage in self.stages:
            x, merged = stage(x)
        return merged, self.top(x)
