"""The MobileViTv3 block of YOLOv8-MBM, and the C2f that contains it."""

import torch
from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import Tensor, nn
from torch.nn import functional as F

from weedet_mm.models.layers.common import BATCH_NORM, CBS, SILU, Cfg
from weedet_mm.registry import MODELS


class SeparableAttention(nn.Module):
    """Attention with linear complexity in the number of patches, which share one context vector."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.split_sizes = [1, dim, dim]
        self.query_key_value = nn.Conv2d(dim, sum(self.split_sizes), 1)
        self.project = nn.Conv2d(dim, dim, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, dim, pixels per patch, patches) tokens to the same shape."""
        query, key, value = self.query_key_value(tokens).split(self.split_sizes, dim=1)
        context = (query.softmax(dim=-1) * key).sum(dim=-1, keepdim=True)
        return self.project(value.relu() * context)


class LinearTransformerLayer(nn.Module):
    """A pre-norm transformer layer with separable attention."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.GroupNorm(1, dim), SeparableAttention(dim))
        self.feed_forward = nn.Sequential(
            nn.GroupNorm(1, dim), nn.Conv2d(dim, 2 * dim, 1), nn.SiLU(), nn.Conv2d(2 * dim, dim, 1)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, dim, pixels per patch, patches) tokens to the same shape."""
        tokens = tokens + self.attend(tokens)
        return tokens + self.feed_forward(tokens)


@MODELS.register_module()
class MobileViTv3(nn.Module):
    """Fuses local features with a transformer's global features, as a residual.

    Args:
        channels: Number of input and output channels.
        dim: Embedding dimension of the transformer.
        depth: Number of transformer layers.
        patch_size: Height and width of a patch, in feature map pixels.
    """

    def __init__(
        self,
        channels: int,
        dim: int,
        depth: int = 2,
        patch_size: int = 2,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.local = nn.Sequential(
            CBS(channels, channels, 3, groups=channels, norm_cfg=norm_cfg, act_cfg=act_cfg),
            nn.Conv2d(channels, dim, 1, bias=False),
        )
        self.transformer = nn.Sequential(
            *(LinearTransformerLayer(dim) for _ in range(depth)), nn.GroupNorm(1, dim)
        )
        self.fuse = CBS(2 * dim, channels, norm_cfg=norm_cfg, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) features to the same shape."""
        local = self.local(x)
        return x + self.fuse(torch.cat([self._apply_transformer(local), local], dim=1))

    def _apply_transformer(self, x: Tensor) -> Tensor:
        """Unfold (batch, dim, height, width) into patches, transform them and fold them back."""
        batch, dim, height, width = x.shape
        size = self.patch_size
        if height % size or width % size:
            # Padding, unlike resizing, keeps each position aligned with its local feature.
            x = F.pad(x, (0, -width % size, 0, -height % size), mode="replicate")
        patches = F.pixel_unshuffle(x, size)  # (batch, dim * size², rows, columns)
        tokens = self.transformer(patches.reshape(batch, dim, size * size, -1))
        return F.pixel_shuffle(tokens.reshape(patches.shape), size)[..., :height, :width]


@MODELS.register_module()
class C2fMobileViTv3(CSPLayerWithTwoConv):
    """C2f with a `MobileViTv3` after each bottleneck.

    Args:
        dim_ratio: The embedding dimension, as a fraction of the bottleneck's channels.
        depth: Transformer layers in each MobileViTv3.
        patch_size: Height and width of a patch, in feature map pixels.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_blocks: int = 1,
        add_identity: bool = True,
        dim_ratio: float = 0.5,
        depth: int = 2,
        patch_size: int = 2,
        norm_cfg: Cfg = BATCH_NORM,
        act_cfg: Cfg = SILU,
    ) -> None:
        conv_kwargs = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        block_kwargs = dict(num_blocks=num_blocks, add_identity=add_identity)
        super().__init__(in_channels, out_channels, **block_kwargs, **conv_kwargs)
        channels, dim = self.mid_channels, round(self.mid_channels * dim_ratio)
        for index, bottleneck in enumerate(self.blocks):
            attention = MobileViTv3(channels, dim, depth, patch_size, **conv_kwargs)
            self.blocks[index] = nn.Sequential(bottleneck, attention)
