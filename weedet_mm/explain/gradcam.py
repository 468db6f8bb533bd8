"""Grad-CAM, from Captum, on the scores of a detector's detections."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from captum.attr import LayerGradCam, LayerGradientXActivation
from mmdet.models.dense_heads import base_dense_head

from weedet_mm.checkpoint.model_loader import LoadedModel
from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.images import compute_fitted_size
from weedet_mm.runtime.tiling import compute_tile_grid

DISPLAY_SIZE = 640


@dataclass(frozen=True)
class Explanation:
    """A heat map, and the detections that it explains."""

    heat_map: np.ndarray  # (height, width), from 0 to 1, for the image fitted to DISPLAY_SIZE
    detections: Detections


class GradCAMExplainer:
    """One model's detections in one BGR image, and the heat map of any of them."""

    def __init__(self, loaded: LoadedModel, image: np.ndarray) -> None:
        self.loaded, self.image = loaded, image
        self.image_size = (image.shape[1], image.shape[0])
        self.tiles = compute_tile_grid(self.image_size, loaded.tile)
        per_tile, ranks = zip(*map(self._detect_in_tile, range(len(self.tiles))), strict=True)
        self.detections = Detections.concatenate(per_tile)
        self._tile_indices = np.repeat(np.arange(len(ranks)), list(map(len, ranks)))
        self._ranks_in_tile = np.concatenate(ranks)

    def explain_class(self, label: int) -> Explanation:
        """Explain a class's detections above the score threshold, or else its highest-scoring."""
        indices = np.flatnonzero(self.detections.labels == label)
        scores = self.detections.scores[indices]
        score_thr = min(self.loaded.confidence, scores.max(initial=0))
        return self._explain(indices[scores >= score_thr], pool_gradients=True)

    def explain_detection(self, index: int | None) -> Explanation:
        """Explain one detection. Pooled gradients would highlight every similar plant too."""
        return self._explain(np.array([] if index is None else [index], int), pool_gradients=False)

    def _preprocess_tile(self, tile_index: int) -> dict[str, Any]:
        x1, y1, x2, y2 = self.tiles[tile_index].window
        batch = self.loaded.build_batch([self.image[y1:y2, x1:x2]])
        return self.loaded.model.data_preprocessor(batch)

    @torch.no_grad()
    def _detect_in_tile(self, tile_index: int) -> tuple[Detections, np.ndarray]:
        """Return the detections centred in a tile, and their indices in the model's output."""
        (sample,) = self.loaded.model(**self._preprocess_tile(tile_index), mode="predict")
        tile, predictions = self.tiles[tile_index], Detections.from_instances(sample.pred_instances)
        boxes = predictions.boxes + tile.window[:2] * 2
        ranks = np.flatnonzero(tile.contains_centres(boxes))
        return Detections(boxes, predictions.scores, predictions.labels)[ranks], ranks

    def _explain(self, indices: np.ndarray, pool_gradients: bool) -> Explanation:
        width, height = compute_fitted_size(self.image_size, DISPLAY_SIZE)
        heat_map, tile_indices = np.zeros((height, width), np.float32), self._tile_indices[indices]
        for tile_index in np.unique(tile_indices).tolist():
            ranks = self._ranks_in_tile[indices][tile_indices == tile_index]
            tile_map = self._compute_tile_heat_map(tile_index, ranks, pool_gradients)
            window = np.multiply(self.tiles[tile_index].window, width / self.image_size[0])
            x1, y1, x2, y2 = np.rint(window).astype(int).tolist()
            region = heat_map[y1:y2, x1:x2]
            resized = cv2.resize(tile_map, (max(region.shape),) * 2)
            np.maximum(region, resized[: region.shape[0], : region.shape[1]], out=region)
        return Explanation(heat_map / (heat_map.max() or 1), self.detections[indices])

    def _compute_tile_heat_map(
        self, tile_index: int, ranks: np.ndarray, pool_gradients: bool
    ) -> np.ndarray:
        """Sum attributions over the neck's levels if `pool_gradients`, else over the backbone's."""
        model, batch = self.loaded.model, self._preprocess_tile(tile_index)

        def sum_scores(inputs: torch.Tensor) -> torch.Tensor:
            with _keep_head_gradients():
                (sample,) = model(inputs, batch["data_samples"], mode="predict")
            return sample.pred_instances.scores[ranks].sum()[None]

        method: Any = LayerGradCam if pool_gradients else LayerGradientXActivation
        layer = getattr(model, "neck", model.backbone) if pool_gradients else model.backbone
        allow_unused_levels = dict(materialize_grads=True)
        inputs = batch["inputs"].requires_grad_()
        levels = method(sum_scores, layer).attribute(inputs, grad_kwargs=allow_unused_levels)
        levels = levels if isinstance(levels, tuple) else [levels]
        level_maps = (level[0].detach().cpu().relu().sum(dim=0).numpy() for level in levels)
        input_size = (self.loaded.size,) * 2
        return np.sum([cv2.resize(level_map, input_size) for level_map in level_maps], axis=0)


@contextmanager
def _keep_head_gradients() -> Iterator[None]:
    """Stop MMDetection's dense heads from detaching their scores, for which they have no option."""
    original = base_dense_head.select_single_mlvl
    base_dense_head.select_single_mlvl = lambda *args, **_: original(*args[:2], detach=False)
    try:
        yield
    finally:
        base_dense_head.select_single_mlvl = original
