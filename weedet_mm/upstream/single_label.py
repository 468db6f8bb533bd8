"""Make MMDetection's heads honour `multi_label=False`, as MMYOLO's do.

Otherwise a box is output once for each class above `score_thr`, unlike in deployment.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def _is_single_label(cfg: Any) -> bool:
    return cfg is not None and cfg.get("multi_label") is False


def keep_best_class(logits: Tensor, dim: int, softmax: bool) -> Tensor:
    """Mask `logits` so that only the highest-scoring class along `dim` has a nonzero score.

    With `softmax`, the last index is the background, which absorbs the masked probability.
    """
    import torch

    class_logits = logits.narrow(dim, 0, logits.size(dim) - softmax)
    is_best = torch.zeros_like(logits, dtype=torch.bool)
    is_best.scatter_(dim, class_logits.argmax(dim, keepdim=True), True)
    best_logits = logits.masked_fill(~is_best, -math.inf)
    if not softmax:
        return best_logits
    background_logits = logits.masked_fill(is_best, -math.inf).logsumexp(dim, keepdim=True)
    return torch.cat([best_logits.narrow(dim, 0, class_logits.size(dim)), background_logits], dim)


def patch_anchor_head(module: Any) -> None:
    """Patch `AnchorHead`, the base class of the SSD and RetinaNet heads."""
    original = module.AnchorHead.predict_by_feat

    def predict_by_feat(self: Any, cls_scores: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if _is_single_label(kwargs.get("cfg") or self.test_cfg):
            by_anchor = (level.unflatten(1, (-1, self.cls_out_channels)) for level in cls_scores)
            cls_scores = [
                keep_best_class(level, 2, not self.use_sigmoid_cls).flatten(1, 2)
                for level in by_anchor
            ]
        return original(self, cls_scores, *args, **kwargs)

    module.AnchorHead.predict_by_feat = predict_by_feat


def patch_yolov3_head(module: Any) -> None:
    """Patch `YOLOV3Head`, whose channels per anchor are box (4), objectness and classes."""
    original = module.YOLOV3Head.predict_by_feat

    def predict_by_feat(self: Any, pred_maps: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        cfg = kwargs.get("cfg") or self.test_cfg
        if not _is_single_label(cfg):
            return original(self, pred_maps, *args, **kwargs)
        masked_maps = []
        for level in pred_maps:
            by_anchor = level.unflatten(1, (-1, self.num_attrib))
            parts = [by_anchor[:, :, :5], keep_best_class(by_anchor[:, :, 5:], 2, softmax=False)]
            masked_maps.append(module.torch.cat(parts, dim=2).flatten(1, 2))
        # Upstream applies its thresholds to objectness and class score, but not to their product.
        results = original(self, masked_maps, *args, **kwargs)
        return [instances[instances.scores > cfg.score_thr] for instances in results]

    module.YOLOV3Head.predict_by_feat = predict_by_feat


def patch_roi_head(module: Any) -> None:
    """Patch `BBoxHead`, the second stage of Faster R-CNN."""
    original = module.BBoxHead._predict_by_feat_single

    def predict_single(self: Any, roi: Tensor, cls_score: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(roi) and _is_single_label(kwargs.get("rcnn_test_cfg")):
            cls_score = keep_best_class(cls_score, 1, softmax=True)
        return original(self, roi, cls_score, *args, **kwargs)

    module.BBoxHead._predict_by_feat_single = predict_single
