"""A YOLOv8-family detector as one graph, from a letterboxed image to boxes and scores."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmyolo.models import BaseBackbone
from torch import Tensor, nn

from weedet_mm.deploy.export.box_decoders import CandidateLevel, DenseLevel
from weedet_mm.deploy.export.rewrites import NCNN_REWRITES, REWRITES, Rewrite
from weedet_mm.deploy.export.rewrites.shuffles import expand_shuffles
from weedet_mm.evaluation.complexity import fuse_model
from weedet_mm.models import RevCol
from weedet_mm.runtime.backends import BOXES, IMAGE, SCORES, THRESHOLD
from weedet_mm.runtime.images import Size


class Network(nn.Module):
    """Maps (1, height, width, 3) uint8 BGR to (points, 4) boxes and (points, classes) scores."""

    input_names: tuple[str, ...] = (IMAGE,)
    output_names: tuple[str, ...] = (BOXES, SCORES)
    level_type: type = DenseLevel
    rewrites: Sequence[Rewrite] = REWRITES
    input_to_bgr = torch.eye(3)  # maps this network's input channels to BGR in 0 to 255

    def __init__(
        self, detector: Any, size: Size, rewrites: Sequence[Rewrite] | None = None
    ) -> None:
        super().__init__()
        model: Any = fuse_model(detector)
        model.to("cpu", memory_format=torch.contiguous_format)
        with torch.no_grad():
            for rewrite in (*(self.rewrites if rewrites is None else rewrites), expand_shuffles):
                rewrite(model)
            normalization = self._build_normalization(model)
        neck = getattr(model, "neck", nn.Identity())
        self.features = nn.Sequential(normalization, model.backbone, neck)
        head = model.bbox_head.head_module
        levels = zip(head.cls_preds, head.reg_preds, head.featmap_strides, strict=True)
        self.levels = nn.ModuleList(self.level_type(*arguments, size) for arguments in levels)
        self.size = size
        self.eval().requires_grad_(False)

    def build_example_inputs(self) -> tuple[Tensor, ...]:
        """Return inputs for tracing."""
        return (torch.zeros(1, *self.size[::-1], 3, dtype=torch.uint8),)

    def forward(self, image: Tensor) -> Any:
        outputs = self._run_levels(_convert_to_nchw(image))
        return tuple(torch.cat(parts, dim=2)[0].T for parts in outputs)

    def _run_levels(self, inputs: Tensor, *arguments: Tensor) -> Any:
        pairs = zip(self.levels, self.features(inputs), strict=True)
        return zip(*(level(feature, *arguments) for level, feature in pairs), strict=True)

    def _build_normalization(self, model: Any) -> nn.Module:
        """Return the preprocessor as a 1x1 conv, or fuse it into the stem where that is exact."""
        preprocessor = model.data_preprocessor
        mean = getattr(preprocessor, "mean", torch.zeros(3)).flatten()
        std = getattr(preprocessor, "std", torch.ones(3)).flatten()
        swaps_channels = preprocessor._channel_conversion
        transform = self.input_to_bgr.flip(0) if swaps_channels else self.input_to_bgr
        transform = transform / std[:, None]
        stem = model.backbone.stem if isinstance(model.backbone, BaseBackbone | RevCol) else None
        if isinstance(stem, ConvModule) and not mean.any():  # a shift would move its zero padding
            stem.conv.weight.copy_(torch.einsum("ochw,ci->oihw", stem.conv.weight, transform))
            return nn.Identity()
        conv = nn.Conv2d(3, 3, 1)
        conv.load_state_dict(dict(weight=transform[..., None, None], bias=-mean / std))
        return conv


class CandidateNetwork(Network):
    """Also takes a score threshold. Returns the points above it, and padding that scores -1."""

    input_names = (IMAGE, THRESHOLD)
    level_type = CandidateLevel

    def build_example_inputs(self) -> tuple[Tensor, ...]:
        return (*super().build_example_inputs(), torch.tensor([0.5]))

    def forward(self, image: Tensor, threshold: Tensor) -> Any:  # type: ignore[override]
        return tuple(map(torch.cat, self._run_levels(_convert_to_nchw(image), threshold)))


class UltralyticsNetwork(Network):
    """The interface that Ultralytics' loader expects.

    Maps (1, 3, height, width) RGB in 0 to 1 to (1, 4 + classes, points), with cxcywh boxes.
    """

    output_names = ()  # PNNX names the output
    rewrites = NCNN_REWRITES
    input_to_bgr = 255 * torch.eye(3).flip(0)

    def build_example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.zeros(1, 3, *self.size[::-1]),)

    def forward(self, image: Tensor) -> Any:
        boxes, scores = (torch.cat(parts, dim=2) for parts in self._run_levels(image))
        top_left, bottom_right = boxes.chunk(2, dim=1)
        return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left, scores], dim=1)


def build_network(detector: Any, size: Size, format: str, dense: bool) -> Network:
    """Return the `Network` variant for `format`, with an input of `size` (width, height)."""
    if format == "ncnn":
        return UltralyticsNetwork(detector, size)
    box_branches = detector.bbox_head.head_module.reg_preds
    is_sparse = not dense and all(map(CandidateLevel.supports_branch, box_branches))
    return (CandidateNetwork if is_sparse else Network)(detector, size)


def _convert_to_nchw(image: Tensor) -> Tensor:
    # OpenVINO's convs are channels-last. With a plain permute it would transpose twice.
    height, width = map(int, image.shape[1:3])
    return image.float().reshape(1, -1, 3).transpose(1, 2).reshape(1, 3, height, width)
