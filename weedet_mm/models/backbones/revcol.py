"""RVDR-YOLOv8's backbone: reversible columns, each a pyramid of four levels."""

from collections.abc import Sequence

import torch
from mmyolo.models.layers import SPPFBottleneck
from mmyolo.models.utils import make_divisible, make_round
from torch import Tensor, nn

from weedet_mm.models.backbones.reversible import run_columns, run_columns_reversibly
from weedet_mm.models.layers.common import (
    BATCH_NORM,
    CBS,
    DEFAULT_BLOCK,
    SILU,
    Cfg,
    DefaultInitModule,
    build_layer,
)
from weedet_mm.registry import MODELS

INITIAL_ALPHA = 0.5
MIN_ABS_ALPHA = 1e-3  # recovering the previous column divides by alpha


class RevColLevel(nn.Module):
    """Fuses the finer level of the same column with the coarser level of the previous one.

    `alpha` scales the previous column's output at this level; the first column has none.
    """

    def __init__(
        self, down: nn.Module, lift: nn.Module | None, blocks: nn.Module, alpha: Tensor | None
    ) -> None:
        super().__init__()
        self.down, self.lift, self.blocks = down, lift, blocks
        self.alpha = None if alpha is None else nn.Parameter(alpha)

    def forward(self, finer: Tensor, coarser: Tensor | None) -> Tensor:
        """Return (batch, channels, h, w), without the `alpha` term, which the caller adds.

        `finer` is at 2h x 2w (h x w for the stem), and `coarser` at h / 2 x w / 2.
        """
        fused = self.down(finer)
        if self.lift is not None:
            fused = fused + self.lift(coarser)
        return self.blocks(fused)

    def clamp_alpha(self) -> None:
        """Keep `abs(alpha)` at or above `MIN_ABS_ALPHA`, in place, preserving its sign."""
        if self.alpha is not None:
            magnitude = self.alpha.data.abs().clamp(min=MIN_ABS_ALPHA)
            self.alpha.data.copy_(torch.where(self.alpha.data < 0, -magnitude, magnitude))


@MODELS.register_module()
class RevCol(DefaultInitModule):
    """A patch stem, a sequence of reversible columns, and SPPF on the last level.

    Args:
        channels: Channels of the levels, from stride 4 to 32, before `widen_factor`.
        depths: Number of blocks per level, before `deepen_factor`.
        last_stage_out_channels: Channels of the SPPF on the last level, before `widen_factor`.
        num_columns: Number of sequential columns. They share no weights.
        block_cfg: The block that levels are made of.
        downsample_act: Whether the convs between levels have an activation.
        reversible: Recompute activations in the backward pass: less memory, more time.
    """

    def __init__(
        self,
        channels: Sequence[int] = (64, 128, 256, 512),
        depths: Sequence[int] = (3, 6, 6, 3),
        last_stage_out_channels: int = 1024,
        widen_factor: float = 1.0,
        deepen_factor: float = 1.0,
        num_columns: int = 2,
        block_cfg: Cfg = DEFAULT_BLOCK,
        downsample_act: bool = True,
        reversible: bool = False,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
        init_cfg: Cfg | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if num_columns < 1:
            raise ValueError(f"num_columns must be at least 1, got {num_columns}.")
        if len(channels) != 4 or len(depths) != 4:
            raise ValueError(f"channels and depths must have 4 values, got {channels}, {depths}.")
        self.reversible = reversible
        level_channels = [make_divisible(count, widen_factor) for count in channels]
        conv_kwargs: Cfg = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        downsample_kwargs = conv_kwargs if downsample_act else dict(conv_kwargs, act_cfg=None)
        block_kwargs = dict(conv_kwargs, num_blocks=1, add_identity=False)

        def build_level(index: int, has_previous: bool) -> RevColLevel:
            num_channels = level_channels[index]
            downsample: nn.Module = nn.Identity()
            if index:
                downsample = CBS(level_channels[index - 1], num_channels, 2, 2, **downsample_kwargs)
            upsample = None
            if has_previous and index + 1 < len(level_channels):
                projection = CBS(level_channels[index + 1], num_channels, **conv_kwargs)
                upsample = nn.Sequential(projection, nn.Upsample(scale_factor=2))
            blocks = [
                build_layer(block_cfg, num_channels, num_channels, **block_kwargs)
                for _ in range(make_round(depths[index], deepen_factor))
            ]
            alpha = torch.full((num_channels,), INITIAL_ALPHA) if has_previous else None
            return RevColLevel(downsample, upsample, nn.Sequential(*blocks), alpha)

        self.stem = CBS(3, level_channels[0], 4, 4, **conv_kwargs)
        self.columns = nn.ModuleList(
            nn.ModuleList(build_level(index, column > 0) for index in range(len(level_channels)))
            for column in range(num_columns)
        )
        out_channels = make_divisible(last_stage_out_channels, widen_factor)
        self.sppf = SPPFBottleneck(level_channels[-1], out_channels, kernel_sizes=5, **conv_kwargs)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map (batch, 3, h, w) to (batch, channels, h / s, w / s) at strides s = 8, 16 and 32."""
        if self.training:
            for level in self.columns.modules():
                if isinstance(level, RevColLevel):
                    level.clamp_alpha()
        run_fn = run_columns_reversibly if self.reversible and self.training else run_columns
        _, p3, p4, p5 = run_fn(self.columns, self.stem(images))
        p5 = self.sppf(p5)
        # Under autocast the sums with alpha stay in float32, which would slow the neck.
        return p3.to(p5.dtype), p4.to(p5.dtype), p5
