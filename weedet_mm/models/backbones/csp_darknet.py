"""YOLOv8's backbone, with any registered block instead of a stage's C2f."""

from typing import Any

from mmyolo.models import YOLOv8CSPDarknet
from mmyolo.models.utils import make_divisible, make_round
from torch import nn

from weedet_mm.models.layers.common import Cfg, build_layer
from weedet_mm.registry import MODELS

STAGES = ("stage1", "stage2", "stage3", "stage4")


@MODELS.register_module()
class PluggableCSPDarknet(YOLOv8CSPDarknet):
    """`YOLOv8CSPDarknet` with configurable blocks. Other arguments go to the base class.

    Args:
        blocks: Block configs by stage, from "stage1" (stride 4) to "stage4" (stride 32).
    """

    def __init__(self, blocks: dict[str, Cfg] | None = None, **kwargs: Any) -> None:
        self.block_cfgs = blocks or {}
        if unknown_stages := sorted(self.block_cfgs.keys() - STAGES):
            raise ValueError(f"blocks keys must be in {STAGES}, got {unknown_stages}.")
        super().__init__(**kwargs)

    def build_stage_layer(self, stage_idx: int, setting: list) -> list[nn.Module]:
        stage = super().build_stage_layer(stage_idx, setting)  # downsample, C2f, optional SPPF
        if block_cfg := self.block_cfgs.get(STAGES[stage_idx]):
            _, base_channels, num_blocks, add_identity, _ = setting
            channels = make_divisible(base_channels, self.widen_factor)
            depth = make_round(num_blocks, self.deepen_factor)
            block_kwargs = dict(num_blocks=depth, add_identity=add_identity)
            conv_kwargs = dict(norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
            stage[1] = build_layer(block_cfg, channels, channels, **block_kwargs, **conv_kwargs)
        return stage
