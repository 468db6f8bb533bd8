"""Samplers that choose the images of each training batch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from torch.utils.data import Sampler

from weedet_mm.registry import DATA_SAMPLERS

MOSAIC_IMAGE_COUNT = 4


@DATA_SAMPLERS.register_module()
class RareClassSampler(DefaultSampler):
    """Oversamples images that have a rare class, without changing the epoch's length.

    An image's weight is the square root of how many times the commonest class outnumbers its
    rarest one, in boxes. Counting images would miss a weed that is in many but only once in each.

    Args:
        max_weight: Prevents a class with very few boxes from dominating the epoch.
    """

    def __init__(self, dataset: Any, max_weight: float = 4, **sampler_args: Any) -> None:
        super().__init__(dataset, **sampler_args)
        labels = [np.array(dataset.get_cat_ids(index), int) for index in range(len(dataset))]
        box_counts = np.bincount(np.concatenate(labels), minlength=1)
        class_weights = np.sqrt(box_counts.max() / box_counts.clip(min=1)).clip(max=max_weight)
        self.weights = np.array([class_weights[class_ids].max(initial=1) for class_ids in labels])

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])  # the same on every rank
        permute: Any = rng.permutation if self.shuffle else np.asarray
        # Evenly spaced draws (systematic sampling) keep each count within 1 of its expectation.
        order = permute(np.arange(len(self.weights)))
        cumulative_weights = self.weights[order].cumsum()
        draws = (
            (np.arange(self.total_size) + rng.random()) * cumulative_weights[-1] / self.total_size
        )
        indices = permute(order[np.searchsorted(cumulative_weights, draws)])
        return iter(indices[self.rank :: self.world_size].tolist())


@DATA_SAMPLERS.register_module()
class MosaicBatchSampler(Sampler[list[int]]):
    """Yields each index of `sampler` with the random indices that complete its mosaic.

    Choosing them here, in the main process, leaves loader workers with no state to update.
    """

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler, self.batch_size = sampler, batch_size
        self.images_per_sample = MOSAIC_IMAGE_COUNT

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        indices = np.array(list(self.sampler))
        # Drawing from the epoch's indices keeps whatever class balance the sampler gives.
        extra_indices = np.random.choice(indices, (len(indices), self.images_per_sample - 1))
        samples = np.random.default_rng(np.random.randint(2**31)).permuted(
            np.column_stack([indices, extra_indices]), axis=1
        )
        for start in range(0, len(samples), self.batch_size):
            yield samples[start : start + self.batch_size].ravel().tolist()
