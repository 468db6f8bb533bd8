"""One split of an `AnnotatedDataset`, as a PyTorch dataset."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import Compose
from torch.utils.data import Dataset

from weedet_mm.data.class_mapping import reorder_classes
from weedet_mm.data.image_cache import ImageCache
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.data.options import SplitOptions
from weedet_mm.data.splitting.held_out import add_missing_splits
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord
from weedet_mm.datasets.transforms.batch_augment import MIN_VISIBILITY
from weedet_mm.errors import UserError
from weedet_mm.registry import DATASETS
from weedet_mm.runtime.detections import compute_box_areas
from weedet_mm.runtime.tiling import compute_tile_grid, crop_tile
from weedet_mm.utils.threads import map_in_threads

MAX_REFETCH = 100


def fill_cache(cache: ImageCache, images: Sequence[ImageRecord]) -> None:
    """Decode `images` into `cache`, up to its capacity."""
    for _ in map_in_threads(lambda i: cache.preload(i.path, i.size), images, "Caching images"):
        pass


@DATASETS.register_module(name="PhotoDataset")  # the name that stored configs have
class WeedDataset(Dataset):
    """Passes `pipeline` a uint8 BGR image or tile, scaled to `size`, under MMDetection's keys.

    Args:
        data_root: The dataset's directory.
        split: "train", "val" or "test".
        size: Longest side of a sample, in pixels.
        metainfo: Contains `classes`, in the model's order, and their `roles`.
        pipeline: Per-image transforms.
        tile: The size, in original pixels, of the tiles to slice each image into.
        annotations: The contents of `data_root`, if already read, split and in the model's order.
        cache: Decoded images, which splits may share. Without it, each use decodes.
        lazy_init: Read no file until `full_init`.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        size: int,
        metainfo: dict[str, Any],
        pipeline: Sequence[dict] = (),
        tile: int | None = None,
        annotations: AnnotatedDataset | None = None,
        cache: ImageCache | None = None,
        lazy_init: bool = False,
    ) -> None:
        self.data_root, self.split, self.size, self.tile = data_root, split, size, tile
        classes = list(metainfo["classes"])
        roles = list(metainfo.get("roles", [None] * len(classes)))
        self.metainfo = dict(classes=classes, roles=roles, palette="random")
        self.pipeline = Compose(pipeline)
        self.annotations, self.cache = annotations, cache or ImageCache(size, 0, tile)
        self.device_cache: dict[int, dict[str, Any]] = {}
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        """Load the annotations, list the samples and fill the cache, unless already done."""
        if hasattr(self, "samples"):
            return
        annotations = self.annotations
        if annotations is None:
            annotations = add_missing_splits(load_dataset(Path(self.data_root)), SplitOptions())
            annotations = reorder_classes(annotations, self.metainfo["classes"], "The config")
        self.images = annotations.split(self.split)
        grids = ((image, compute_tile_grid(image.size, self.tile)) for image in self.images)
        self.samples = [(image, tile) for image, tiles in grids for tile in tiles]
        fill_cache(self.cache, self.images)  # now, since a loader worker's cache is discarded

    def __len__(self) -> int:
        return len(self.samples)

    def get_cat_ids(self, index: int) -> list[int]:
        """Return the class index of each ground-truth box in sample `index`."""
        return self._get_ground_truth(index)[1].tolist()

    def cache_on_device(self, device: torch.device, budget_bytes: float) -> None:
        """Cache up to `budget_bytes` of samples on `device`, unless there are transforms."""
        if self.pipeline.transforms:
            return
        samples = map_in_threads(self._load_sample, range(len(self)), "Copying images")
        with closing(samples):
            for index, results in enumerate(samples):
                budget_bytes -= results["img"].nbytes
                if budget_bytes < 0:
                    break
                results["img"] = torch.from_numpy(results["img"]).to(device)
                self.device_cache[index] = results

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.device_cache.get(index) or self._apply_pipeline(self._load_sample(index))

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """Load a batch at once, so that uncached images are decoded in parallel."""
        uncached = [
            index
            for index in indices
            if index not in self.device_cache
            and self.samples[index][0].path not in self.cache.cached_images
        ]
        samples = map_in_threads(self._load_sample, uncached) if uncached else ()
        loaded = dict(zip(uncached, samples, strict=True))
        return [self._apply_pipeline(loaded.pop(i)) if i in loaded else self[i] for i in indices]

    def _apply_pipeline(self, loaded: dict[str, Any]) -> dict[str, Any]:
        for _ in range(MAX_REFETCH):
            if (results := self.pipeline(loaded)) is not None:
                return results
            # MMDetection's transforms reject an image with None.
            loaded = self._load_sample(np.random.randint(len(self)))
        raise UserError(f"The {self.split} pipeline returned None {MAX_REFETCH} times in a row.")

    def _get_ground_truth(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 4) boxes in a sample, in original pixels from its corner, and labels."""
        image, tile = self.samples[index]
        low, high = tile.window[:2] * 2, tile.window[2:] * 2
        boxes = image.boxes.clip(low, high)
        min_areas = MIN_VISIBILITY * compute_box_areas(image.boxes)
        keep = ~image.crowd & (compute_box_areas(boxes) > min_areas)
        return boxes[keep] - low, image.labels[keep]

    def _load_sample(self, index: int) -> dict[str, Any]:
        record, tile = self.samples[index]
        image, scale = crop_tile(self.cache.get(record.path, record.size), record.size, tile)
        boxes, labels = self._get_ground_truth(index)
        return dict(
            img=image.copy(),  # transforms may change it in place
            img_id=index,
            img_path=str(record.path),
            img_shape=image.shape[:2],
            ori_shape=(tile.window[3] - tile.window[1], tile.window[2] - tile.window[0]),
            gt_bboxes=HorizontalBoxes((boxes * scale).astype(np.float32)),
            gt_bboxes_labels=labels,
            gt_ignore_flags=np.zeros(len(labels), bool),
        )
