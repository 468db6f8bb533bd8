"""YOLOv9-E's backbone: two trunks, of which the first feeds every level of the second."""

from itertools import accumulate

from mmyolo.models.layers import SPPFBottleneck
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import BATCH_NORM, CBS, SILU, DefaultInitModule
from weedet_mm.models.layers.gelan import GELAN, PoolingDownsample
from weedet_mm.registry import MODELS

# The input and output channels of each level's block, from stride 2 to 32.
IN_CHANNELS = (64, 128, 256, 512, 1024)
OUT_CHANNELS = (64, 256, 512, 1024, 1024)


class Trunk(nn.Module):
    """Five levels, each a downsampling layer and, after the first, a `GELAN` block."""

    def __init__(self) -> None:
        super().__init__()
        stem = [CBS(3, IN_CHANNELS[0], 3, 2), CBS(IN_CHANNELS[0], IN_CHANNELS[1], 3, 2)]
        self.downs = nn.ModuleList(stem + [PoolingDownsample(c, c) for c in IN_CHANNELS[2:]])
        self.blocks = nn.ModuleList([nn.Identity()])
        for in_channels, out_channels in zip(IN_CHANNELS[1:], OUT_CHANNELS[1:], strict=True):
            self.blocks.append(GELAN(in_channels, out_channels, mid_channels=out_channels // 2))

    def forward(self, x: Tensor, taps: list[tuple[Tensor, ...]]) -> list[Tensor]:
        """Map (batch, 3, h, w) to one feature map per level, at strides 2 to 32.

        `taps[i][j]` is the feature map that the other trunk's level i adds to level j <= i.
        """
        outputs = []
        for level, (downsample, block) in enumerate(zip(self.downs, self.blocks, strict=True)):
            x = downsample(x)
            for tap in taps[level:]:
                x = x + F.interpolate(tap[level], size=x.shape[2:])
            outputs.append(x := block(x))
        return outputs


@MODELS.register_module()
class DualGELAN(DefaultInitModule):
    """Two trunks joined by 1x1 convs (YOLOv9's CBLinear and CBFuse), then SPPF."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = Trunk(), Trunk()
        tap_channels = zip(OUT_CHANNELS, accumulate(IN_CHANNELS), strict=True)
        self.taps = nn.ModuleList(nn.Conv2d(*channels, kernel_size=1) for channels in tap_channels)
        self.sppf = SPPFBottleneck(
            OUT_CHANNELS[-1], 512, mid_channels_scale=0.25, norm_cfg=BATCH_NORM, act_cfg=SILU
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map (batch, 3, h, w) to 512, 1024 and 512 channels at strides 8, 16 and 32."""
        taps = [
            self.taps[level](feature).split(IN_CHANNELS[: level + 1], dim=1)
            for level, feature in enumerate(self.first(images, []))
        ]
        *_, p3, p4, p5 = self.second(images, taps)
        return p3, p4, self.sppf(p5)
