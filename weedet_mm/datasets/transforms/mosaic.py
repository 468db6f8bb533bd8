"""Pasting one image, or crops of four, into a grey padded image."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torchvision.ops import box_area

from weedet_mm.device import copy_to_device
from weedet_mm.runtime.detections import compute_box_areas
from weedet_mm.runtime.images import PAD_VALUE, compute_fitted_size, resize_image

# For each image of a mosaic: whether it lies after the centre in x, and in y.
QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)


def compute_median_box_sizes(results: Sequence[dict[str, Any]], images_per_sample: int) -> Tensor:
    """Return each sample's square root of the median box area, in pixels; NaN with no boxes."""
    boxes = [get_box_tensor(result["gt_bboxes"]) for result in results]
    by_sample = map(torch.cat, batched(boxes, images_per_sample, strict=True))
    return torch.stack([box_area(rows).median() for rows in by_sample]).sqrt()


def compose_mosaic(
    results: Sequence[dict[str, Any]],
    window: np.ndarray,
    size: int,
    is_centred: np.ndarray,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return square uint8 mosaics of shape (sample, 3, height, width), and (n, 7) box rows.

    A row holds the sample index, the label, the visible x1, y1, x2, y2, and the unclipped area.
    Positions are in pixels from the mosaic's centre.

    Args:
        window: (sample, 2, 2): the minimum and maximum x and y that each sample will show.
        size: The maximum width and height of one image.
        is_centred: (sample,): whether its images are cropped around a box.
    """
    sample_count, images_per_sample = len(window), len(results) // len(window)
    arrays, box_arrays = zip(*(_limit_size(result, size) for result in results), strict=True)
    sizes = np.array([array.shape[1::-1] for array in arrays])
    image_ids = np.repeat(np.arange(len(results)), [*map(len, box_arrays)])
    boxes = np.concatenate(box_arrays).reshape(-1, 2, 2)
    labels = np.concatenate([result["gt_bboxes_labels"] for result in results])

    # Each image's crop of size `extent` at `origin` is pasted at `offset`.
    if images_per_sample == 1:
        extent, origin, offset = sizes, np.zeros_like(sizes), -(sizes // 2)
    else:
        is_after = np.tile(QUADRANTS, (sample_count, 1))
        low, high = window.repeat(images_per_sample, axis=0).transpose(1, 0, 2)
        distance = np.where(is_after, high, -low) + 1  # interpolation reads one pixel further
        extent = np.ceil(distance).astype(int).clip(0, sizes)
        offset, origin = np.where(is_after, 0, -extent), np.where(is_after, 0, sizes - extent)
        centred_origin = _sample_centred_origins(sizes, extent, boxes, image_ids, labels)
        origin = np.where(is_centred.repeat(images_per_sample)[:, None], centred_origin, origin)

    centre = (size if images_per_sample > 1 else math.ceil(size / 2)) + 1  # with a grey border
    shape = (sample_count, 2 * centre, 2 * centre, 3)
    mosaics = torch.full(shape, PAD_VALUE, dtype=torch.uint8, device=device)
    crops = np.hstack([origin, extent, offset + centre]).tolist()
    for index, (x, y, width, height, left, top) in enumerate(crops):
        crop = copy_to_device(torch.as_tensor(arrays[index])[y : y + height, x : x + width], device)
        mosaics[index // images_per_sample, top : top + height, left : left + width] = crop

    clipped = (boxes - origin[image_ids, None]).clip(0, extent[image_ids, None])
    corners = (clipped + offset[image_ids, None]).reshape(-1, 4)
    areas = compute_box_areas(boxes.reshape(-1, 4))
    rows = np.column_stack([image_ids // images_per_sample, labels, corners, areas])
    return mosaics.permute(0, 3, 1, 2), torch.from_numpy(rows).float()


def _sample_centred_origins(
    sizes: np.ndarray,
    extent: np.ndarray,
    boxes: np.ndarray,
    image_ids: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    """Return (image, 2) origins of crops that each contain a randomly chosen box."""
    low, high = np.zeros(sizes.shape), (sizes - extent).astype(float)
    # Taking the least exponential variate weights a box by 1 / (boxes of its class in its image).
    group_ids = labels.astype(int) * len(sizes) + image_ids
    variates = np.random.exponential(np.bincount(group_ids)[group_ids])
    order = np.lexsort((variates, image_ids))
    chosen = order[np.unique(image_ids[order], return_index=True)[1]]
    # Between these two origins the crop contains the box, or lies within it.
    indices = image_ids[chosen]
    limits = np.stack([boxes[chosen, 0], boxes[chosen, 1] - extent[indices]]).clip(0, high[indices])
    low[indices], high[indices] = limits.min(axis=0), limits.max(axis=0)
    return np.random.uniform(low, high).round().astype(int)


def _limit_size(result: dict[str, Any], size: int) -> tuple[np.ndarray | Tensor, np.ndarray]:
    """Return the image and its boxes, downscaled if transforms left it larger than `size`."""
    image, boxes = result["img"], get_box_tensor(result["gt_bboxes"]).numpy()
    if isinstance(image, Tensor):  # cached on the device, so no transform has touched it
        return image, boxes
    input_size = (image.shape[1], image.shape[0])
    output_size = compute_fitted_size(input_size, min(size, max(input_size)))
    image = np.ascontiguousarray(resize_image(image, output_size))  # torch takes no flipped view
    return image, boxes * np.tile(np.divide(output_size, input_size), 2)
