"""Mosaic, scaling, translation, flips and colour jitter, per batch on the model's device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area

from weedet_mm.datasets.transforms.mosaic import compose_mosaic, compute_median_box_sizes
from weedet_mm.device import copy_to_device
from weedet_mm.registry import TRANSFORMS

MIN_BOX_SIZE = 2  # pixels; a box clipped smaller than this is dropped
MIN_VISIBILITY = 0.1  # likewise, as a fraction of the box's area
CENTRED_SHIFT = 0.25  # object-centred crops meet in the output's middle half, so all four show


@dataclass
class Batch:
    """Augmented images and their ground truth, in output pixels."""

    images: Tensor  # (samples, 3, size, size), on the device: BGR, floats from 0 to 255
    boxes: Tensor  # (n, 6), on the CPU: sample, label, x1, y1, x2, y2


@TRANSFORMS.register_module()
class BatchAugment:
    """Composes each sample's mosaic, then applies a random affine transform and colour jitter.

    The defaults are YOLOv8's. Random numbers and boxes stay on the CPU, whatever the device.

    Args:
        size: Width and height of the output, in pixels.
        aim_below: If a mosaic's median box is smaller than this fraction of `size`, each
            image is cropped around one of its boxes, with each of the image's classes equally
            likely. Larger objects would be truncated. They get YOLOv8's mosaic, which shows the
            corner of each image that touches the other three.
        zoom: The scale is drawn from 1 - zoom to 1 + zoom.
        shift: Maximum translation of the centre, as a fraction of `size`.
        flip_horizontal: Probability of a left-right flip.
        flip_vertical: Probability of a top-bottom flip.
        hue: Maximum hue rotation, as a fraction of the colour circle.
        saturation: Its gain is drawn from 1 - saturation to 1 + saturation.
        brightness: Its gain is drawn from 1 - brightness to 1 + brightness.
    """

    def __init__(
        self,
        size: int,
        aim_below: float = 0.0,
        zoom: float = 0.5,
        shift: float = 0.1,
        flip_horizontal: float = 0.5,
        flip_vertical: float = 0.0,
        hue: float = 0.015,
        saturation: float = 0.7,
        brightness: float = 0.4,
    ) -> None:
        if not 0 <= zoom < 1:
            raise ValueError(f"zoom must be at least 0 and below 1, got {zoom}")
        self.size, self.aim_below, self.zoom, self.shift = size, aim_below, zoom, shift
        self.flip_probs = torch.tensor([flip_horizontal, flip_vertical])
        self.hue, self.saturation, self.brightness = hue, saturation, brightness

    def __call__(
        self, results: Sequence[dict[str, Any]], images_per_sample: int, device: torch.device
    ) -> Batch:
        """Augment pipeline `results`, of which each `images_per_sample` (1 or 4) form a sample."""
        sample_count = len(results) // images_per_sample
        # A point at p from the mosaic's centre maps to p * scale + centre in the output.
        flips = torch.where(torch.rand(sample_count, 2) < self.flip_probs, -1, 1)
        scale = (1 + _sample_uniform(self.zoom, sample_count, 1)) * flips
        centre = self.size * (0.5 + _sample_uniform(self.shift, sample_count, 2))
        box_sizes = compute_median_box_sizes(results, images_per_sample)
        is_centred = (box_sizes < self.aim_below * self.size) & (images_per_sample > 1)
        if images_per_sample > 1:
            centre += _sample_uniform(self.size / 2, sample_count, 2) * scale
            centre[is_centred] = self.size * (
                0.5 + _sample_uniform(CENTRED_SHIFT, int(is_centred.sum()), 2)
            )

        edges = (torch.tensor([0, self.size])[:, None] - centre[:, None]) / scale[:, None]
        window = edges.sort(dim=1).values.numpy()
        mosaics, rows = compose_mosaic(results, window, self.size, is_centred.numpy(), device)
        images = self._warp_images(mosaics, scale, centre)
        return Batch(self._jitter_colour(images), self._warp_boxes(rows, scale, centre))

    def _warp_images(self, mosaics: Tensor, scale: Tensor, centre: Tensor) -> Tensor:
        pixel_centres = torch.arange(self.size)[:, None] + 0.5
        # (samples, size, 2): the source of each column and each row, from -1 to 1.
        source = (pixel_centres - centre[:, None]) / scale[:, None] / (mosaics.size(-1) / 2)
        x, y = copy_to_device(source, mosaics.device).unbind(dim=-1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
        chunk_size = 1 if mosaics.is_cpu else len(mosaics)  # one float mosaic fits a CPU's cache
        chunks = zip(mosaics.split(chunk_size), grid.split(chunk_size), strict=True)
        options: dict[str, Any] = dict(padding_mode="border", align_corners=False)
        return torch.cat([F.grid_sample(chunk.float(), xy, **options) for chunk, xy in chunks])

    def _warp_boxes(self, rows: Tensor, scale: Tensor, centre: Tensor) -> Tensor:
        """Map `compose_mosaic`'s `rows` to the output, and drop boxes that are barely visible."""
        sample = rows[:, 0].long()
        corners = rows[:, 2:6].reshape(-1, 2, 2) * scale[sample, None] + centre[sample, None]
        corners = corners.sort(dim=1).values.clamp(0, self.size)  # a flip swaps them
        boxes, full_areas = corners.flatten(1), rows[:, 6] * scale[sample, 0] ** 2
        keep = (corners.diff(dim=1)[:, 0] > MIN_BOX_SIZE).all(dim=1)
        keep &= box_area(boxes) > MIN_VISIBILITY * full_areas
        return torch.cat([rows[:, :2], boxes], dim=1)[keep]

    def _jitter_colour(self, images: Tensor) -> Tensor:
        """Rotate hue about the grey axis and scale saturation away from it, in one matrix."""
        sample_count = len(images)
        angle = _sample_uniform(2 * math.pi * self.hue, sample_count, 1, 1)
        saturation = 1 + _sample_uniform(self.saturation, sample_count, 1, 1)
        brightness = 1 + _sample_uniform(self.brightness, sample_count, 1, 1)
        grey, identity = torch.full((3, 3), 1 / 3), torch.eye(3)
        rotation_90 = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
        chroma = angle.cos() * (identity - grey) + angle.sin() * rotation_90
        matrix = copy_to_device(brightness * (grey + saturation * chroma), images.device)
        return (matrix @ images.flatten(2)).clamp_(0, 255).view_as(images)


def _sample_uniform(limit: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-limit, limit)
