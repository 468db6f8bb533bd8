"""Batched score thresholding and NMS, with one device synchronization per image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import nms

from weedet_mm.device import copy_to_device

SUPPORTED_KEYS = {"multi_label", "score_thr", "nms_pre", "nms", "max_per_img"}


def supports_test_cfg(cfg: Mapping[str, Any]) -> bool:
    """Return whether `select_detections` implements every option in the `test_cfg` `cfg`."""
    return (
        cfg.keys() == SUPPORTED_KEYS
        and cfg["multi_label"] is False
        and dict(cfg["nms"], iou_threshold=None) == dict(type="nms", iou_threshold=None)
    )


def select_detections(
    decode_boxes: Callable[[Tensor], Tensor],
    scores: Tensor,
    img_metas: Sequence[dict],
    cfg: Mapping[str, Any],
) -> list[InstanceData]:
    """Return each image's detections, in original image pixels.

    The result equals that of MMYOLO's loop, which synchronizes about 12 times per image.

    Args:
        decode_boxes: Maps (batch, n) anchor indices to (batch, n, 4) boxes in input pixels.
        scores: (batch, anchors, classes) probabilities.
    """
    geometry = torch.tensor([_get_image_geometry(img_meta) for img_meta in img_metas]).float()
    geometry = copy_to_device(geometry, scores.device)
    padding, scale, image_size = geometry.repeat(1, 1, 2)[:, :, None].unbind(dim=1)
    scores, labels = scores.max(dim=-1)
    scores, order = scores.sort(descending=True)
    counts = (scores > cfg["score_thr"]).sum(dim=1).clamp(max=cfg["nms_pre"]).tolist()
    order = order[:, : max(1, *counts)]  # only the candidates are decoded
    labels, boxes = labels.gather(1, order), (decode_boxes(order) - padding) / scale
    # Offset each class to a disjoint coordinate range, so that one NMS call handles all classes.
    nms_boxes = boxes + labels[..., None] * (boxes.amax((1, 2), True) - boxes.amin((1, 2), True))
    boxes = boxes.clamp(min=0).minimum(image_size)
    results, iou_threshold = [], cfg["nms"]["iou_threshold"]
    for image_index, count in enumerate(counts):
        indices = nms(nms_boxes[image_index, :count], scores[image_index, :count], iou_threshold)
        keep = (image_index, indices[: cfg["max_per_img"]])
        results.append(InstanceData(scores=scores[keep], labels=labels[keep], bboxes=boxes[keep]))
    return results


def _get_image_geometry(img_meta: dict) -> list[list[float]]:
    """Return (x, y) pairs: the left and top padding, the scale factor and the original size."""
    top, _, left, _ = img_meta.get("pad_param", (0, 0, 0, 0))
    return [[left, top], [*img_meta["scale_factor"]], [*img_meta["ori_shape"][1::-1]]]
