"""Per-image transforms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes

from weedet_mm.data.offline_augmentation import OFFLINE_AUGMENTATIONS
from weedet_mm.registry import TRANSFORMS
from weedet_mm.runtime.images import letterbox_image, load_image


@TRANSFORMS.register_module(name="LoadPhoto")  # the type name in saved configs
class LoadImage(BaseTransform):
    """Decodes `img_path`, unless the dataset has supplied `img` from its cache."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "img" not in results:
            results["img"], (width, height) = load_image(Path(results["img_path"]))
            results["img_shape"] = results["ori_shape"] = (height, width)
        return results


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Resizes the image into the top left of a padded square of `size` pixels."""

    def __init__(self, size: int) -> None:
        self.size = size

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        input_height, input_width = results["img"].shape[:2]
        results["img"], (width, height) = letterbox_image(results["img"], self.size)
        if "gt_bboxes" in results:
            results["gt_bboxes"].rescale_((width / input_width, height / input_height))
        original_height, original_width = results["ori_shape"]
        results["img_shape"] = (height, width)
        results["scale_factor"] = (width / original_width, height / original_height)
        return results


@TRANSFORMS.register_module()
class RandomExpansion(BaseTransform):
    """Applies one of `weedet data expand`'s transforms, chosen at random.

    Args:
        kinds: The names of the transforms; by default all six.
        prob: The probability of applying one. The default matches an offline-augmented dataset.
    """

    def __init__(
        self, kinds: Sequence[str] = tuple(OFFLINE_AUGMENTATIONS), prob: float = 6 / 7
    ) -> None:
        if not kinds or set(kinds) - set(OFFLINE_AUGMENTATIONS):
            raise ValueError(f"kinds must be among {list(OFFLINE_AUGMENTATIONS)}, got {kinds}")
        self.kinds, self.prob = kinds, prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        rng = np.random.default_rng(np.random.randint(2**31))  # follows the run's seed
        if rng.random() < self.prob:
            augment = OFFLINE_AUGMENTATIONS[rng.choice(self.kinds)]
            results["img"], boxes = augment(results["img"], results["gt_bboxes"].numpy(), rng)
            results["gt_bboxes"] = HorizontalBoxes(boxes.astype(np.float32))
            results["img_shape"] = results["img"].shape[:2]
        return results
