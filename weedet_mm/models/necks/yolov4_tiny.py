"""YOLOv4-tiny's neck."""

import torch
from torch import Tensor
from torch.nn import functional as F

from weedet_mm.models.backbones.csp_darknet_tiny import build_leaky_conv
from weedet_mm.models.layers.common import DefaultInitModule
from weedet_mm.registry import MODELS


@MODELS.register_module()
class YOLOv4TinyNeck(DefaultInitModule):
    """One top-down connection. Returns the coarser level first, as YOLOv3's head expects."""

    def __init__(self) -> None:
        super().__init__()
        self.narrow = build_leaky_conv(512, 256)
        self.lift = build_leaky_conv(256, 128)

    def forward(self, features: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Map 256 and 512 channels at strides 16 and 32 to 256 and 384 at strides 32 and 16."""
        coarse = self.narrow(features[1])
        upsampled = F.interpolate(self.lift(coarse), scale_factor=2)
        return coarse, torch.cat([upsampled, features[0]], dim=1)
