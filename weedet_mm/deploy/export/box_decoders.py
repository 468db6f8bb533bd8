"""Decoding one level of YOLOv8's head, at every anchor point or only at the candidates."""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional as F

ROW_COUNT_MULTIPLE = 32  # row counts are padded to this: backends compile kernels per shape
PADDING_SCORE = -1.0  # the score of the padding rows


class DenseLevel(nn.Module):
    """Returns (1, 4, points) xyxy boxes in input pixels, and (1, classes, points) scores."""

    def __init__(
        self, class_branch: nn.Module, box_branch: Any, stride: int, size: tuple[int, int]
    ) -> None:
        super().__init__()
        self.class_branch, self.box_branch, self.stride = class_branch, box_branch, stride
        self.columns, self.rows = (length // stride for length in size)
        self.bins = box_branch[-1].out_channels // 4
        self.centres = _compute_centres(self.columns, self.rows, stride).T.contiguous()
        signs = torch.tensor([-1.0, -1, 1, 1])
        # Maps each edge's DFL probabilities to its signed distance in pixels.
        self.expectation = torch.block_diag(*signs[:, None] * torch.arange(self.bins) * stride)

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        point_count = self.rows * self.columns
        probs = self.box_branch(feature).reshape(1, 4, self.bins, point_count).softmax(dim=2)
        offsets = F.conv2d(probs.reshape(1, -1, 1, point_count), self.expectation[..., None, None])
        scores = self.class_branch(feature).reshape(1, -1, point_count).sigmoid()
        return offsets.reshape(1, 4, point_count) + self.centres[None], scores


class CandidateLevel(DenseLevel):
    """Runs the box branch's 3x3 convs only at and around the anchor points above the threshold.

    Their number is unlimited, so a crowded image takes longer and loses no box. Returns (n, 4) xyxy
    boxes and (n, classes) scores. Points are indexed on a zero-padded grid, so that each neighbour
    is at a fixed index offset.
    """

    def __init__(
        self, class_branch: nn.Module, box_branch: Any, stride: int, size: tuple[int, int]
    ) -> None:
        super().__init__(class_branch, box_branch, stride, size)
        pitch, steps = self.columns + 2, torch.arange(-1, 2)
        self.neighbours = (steps[:, None] * pitch + steps).flatten()
        self.last_index = self.rows * pitch + self.columns
        self.centres = _compute_centres(pitch, self.rows + 2, stride) - stride
        self.is_inside = _pad_and_flatten(torch.ones(1, 1, self.rows, self.columns))[:, 0].int()
        *hidden, last = box_branch
        self.hidden = nn.ModuleList(
            nn.Sequential(_convert_to_linear(layer.conv), layer.activate) for layer in hidden
        )
        self.last = _convert_to_linear(last)

    @staticmethod
    def supports_branch(box_branch: Any) -> bool:
        """Return whether `box_branch` is standard 3x3 convs and then a 1x1, as in YOLOv8."""
        *hidden, last = box_branch
        is_supported = all(
            isinstance(layer, ConvModule)
            and layer.with_activation
            and (layer.kernel_size, layer.dilation, layer.groups) == ((3, 3), (1, 1), 1)
            and not isinstance(layer.norm, nn.GroupNorm)
            for layer in hidden
        )
        return bool(hidden) and is_supported and last.kernel_size == (1, 1)

    def forward(self, feature: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scores = self.class_branch(feature).sigmoid()
        candidates = (scores.amax(dim=1, keepdim=True) > threshold).float()
        # In this form OpenVINO, whose feature maps are channels-last, copies nothing.
        rows = feature.reshape(1, -1, self.rows * self.columns).transpose(1, 2)[0]
        mask = self.is_inside  # the anchor points that `rows` contains
        for radius, layer in zip(reversed(range(len(self.hidden))), self.hidden, strict=True):
            row_indices = mask.cumsum(0, dtype=torch.int32) * mask  # from 1, and 0 for the border
            dilated = F.max_pool2d(candidates, 2 * radius + 1, 1, radius) if radius else candidates
            mask = _pad_and_flatten(dilated)[:, 0].int()
            indices, is_valid = self._get_padded_indices(mask)
            sources = row_indices[indices[:, None] + self.neighbours]
            patches = rows[(sources - 1).clamp(min=0).long()] * (sources > 0).float()[..., None]
            rows = layer(patches.reshape(-1, layer[0].in_features))  # type: ignore[index]
        probs = self.last(rows).reshape(-1, self.bins).softmax(dim=1).reshape(-1, 4 * self.bins)
        boxes = probs @ self.expectation.T + self.centres[indices]
        is_valid = is_valid[:, None]
        return boxes, torch.where(is_valid, _pad_and_flatten(scores)[indices], PADDING_SCORE)

    def _get_padded_indices(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices in `mask`, padded with `last_index`, and a mask of the valid ones."""
        offsets = torch.arange(ROW_COUNT_MULTIPLE, dtype=torch.int32)
        padding_mask = offsets >= mask.sum(dtype=torch.int32) % ROW_COUNT_MULTIPLE
        indices = torch.cat([mask, padding_mask.int()]).nonzero()[:, 0]
        return indices.clamp(max=self.last_index), indices <= self.last_index


def _compute_centres(columns: int, rows: int, stride: int) -> Tensor:
    """Return the (points, 4) anchor centres as x, y, x, y."""
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    return (grid.flip(1).repeat(1, 2) + 0.5) * stride


def _pad_and_flatten(feature: Tensor) -> Tensor:
    """Zero-pad (1, channels, rows, columns) by 1, and flatten it to (points, channels)."""
    return F.pad(feature.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).reshape(-1, int(feature.size(1)))


def _convert_to_linear(conv: Any) -> nn.Linear:
    weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
    linear = nn.Linear(weight.size(1), weight.size(0))
    linear.load_state_dict(dict(weight=weight, bias=conv.bias))
    return linear
