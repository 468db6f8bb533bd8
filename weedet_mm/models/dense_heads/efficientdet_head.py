"""EfficientDet's class and box towers, on MMDetection's anchor head."""

from collections.abc import Sequence
from typing import Any

from mmcv.cnn import build_norm_layer
from mmdet.models.dense_heads import AnchorHead
from mmengine.model import bias_init_with_prob
from mmengine.registry import DefaultScope
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import build_depthwise_conv
from weedet_mm.models.necks.separable_bifpn import FAST_BN
from weedet_mm.registry import MODELS

PRIOR_PROBABILITY = 0.01  # the initial score of every class


class Tower(nn.Module):
    """Separable convs that all levels share, with per-level BatchNorm."""

    def __init__(self, channels: int, out_channels: int, depth: int, num_levels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Sequential(build_depthwise_conv(channels), nn.Conv2d(channels, channels, 1))
            for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(build_norm_layer(FAST_BN, channels)[1] for _ in range(depth))
            for _ in range(num_levels)
        )
        self.last_depthwise = build_depthwise_conv(channels)
        self.last = nn.Conv2d(channels, out_channels, 1)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Map each (batch, channels, h, w) level to (batch, out_channels, h, w)."""
        outputs = []
        norms: Any
        for x, norms in zip(features, self.norms, strict=True):
            for conv, norm in zip(self.convs, norms, strict=True):
                x = F.silu(norm(conv(x)))
            outputs.append(self.last(self.last_depthwise(x)))
        return outputs


@MODELS.register_module()
class EfficientDetHead(AnchorHead):
    """A head with `RetinaHead`'s arguments. `in_channels` must equal `feat_channels`."""

    def __init__(self, stacked_convs: int, **kwargs: Any) -> None:
        self.stacked_convs = stacked_convs
        with DefaultScope.overwrite_default_scope("mmdet"):  # for its anchors and losses
            super().__init__(init_cfg=None, **kwargs)

    def _init_layers(self) -> None:
        channels, num_anchors = self.feat_channels, self.num_base_priors
        tower_kwargs = dict(depth=self.stacked_convs, num_levels=self.prior_generator.num_levels)
        self.cls_tower = Tower(channels, num_anchors * self.cls_out_channels, **tower_kwargs)
        self.reg_tower = Tower(channels, num_anchors * 4, **tower_kwargs)

    def init_weights(self) -> None:
        self.state_dict()["cls_tower.last.bias"].fill_(bias_init_with_prob(PRIOR_PROBABILITY))

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return class logits and box deltas per level.

        Their shapes are (batch, anchors * classes, h, w) and (batch, anchors * 4, h, w).
        """
        return self.cls_tower(features), self.reg_tower(features)
