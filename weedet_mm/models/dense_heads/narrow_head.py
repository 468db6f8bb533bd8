"""YOLOv8's head layers, with one narrow 3x3 conv per branch instead of two."""

from typing import Any

import torch
from mmyolo.models import YOLOv8HeadModule
from torch import nn

from weedet_mm.models.layers.common import CBS, RELU, Cfg
from weedet_mm.registry import MODELS


@MODELS.register_module()
class NarrowHeadModule(YOLOv8HeadModule):
    """A `YOLOv8HeadModule` with shallower branches. Other arguments go to the base class.

    Args:
        feat_channels: Output channels of each branch's 3x3 conv.
    """

    def __init__(self, feat_channels: int, act_cfg: Cfg = RELU, **kwargs: Any) -> None:
        self.feat_channels = feat_channels
        super().__init__(act_cfg=act_cfg, **kwargs)

    def _init_layers(self) -> None:
        self.cls_preds = self._build_branches(self.num_classes)
        self.reg_preds = self._build_branches(4 * self.reg_max)
        self.register_buffer("proj", torch.arange(self.reg_max).float(), persistent=False)

    def _build_branches(self, out_channels: int) -> nn.ModuleList:
        return nn.ModuleList(
            nn.Sequential(
                CBS(channels, self.feat_channels, 3, norm_cfg=self.norm_cfg, act_cfg=self.act_cfg),
                nn.Conv2d(self.feat_channels, out_channels, 1),
            )
            for channels in self.in_channels
        )
