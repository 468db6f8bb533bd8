"""Confidence intervals for a difference between two experiments, over seeds and images."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from weedet_mm.data.similarity.image_names import argsort_by_name
from weedet_mm.data.splitting.scenes import group_scenes
from weedet_mm.data.structures import ImageRecord
from weedet_mm.study.report.records import Difference

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 400  # only their variance is used, so a few hundred are enough
MIN_BLOCK_FRAMES = 10


def assign_blocks(images: Sequence[ImageRecord], root: Path) -> tuple[np.ndarray, int]:
    """Return the index of each image's bootstrap block, and the number of scenes.

    A scene is one block, but a video of n frames is cut into blocks of about sqrt(n) frames.
    """
    scenes, order = group_scenes(images, root), np.array(argsort_by_name(images, root))
    blocks, first_block = np.zeros(len(images), int), 0
    for scene in range(scenes.max() + 1):
        frames = order[scenes[order] == scene]
        block_count = max(1, int(len(frames) / max(MIN_BLOCK_FRAMES, math.sqrt(len(frames)))))
        blocks[frames] = first_block + np.arange(len(frames)) * block_count // len(frames)
        first_block += block_count
    return blocks, int(scenes.max() + 1)


def resample_blocks(block_count: int) -> np.ndarray:
    """Return (blocks, 1 + RESAMPLE_COUNT) counts: all ones, and then the bootstrap resamples."""
    probabilities = np.full(block_count, 1 / block_count)
    counts = np.random.default_rng(0).multinomial(block_count, probabilities, RESAMPLE_COUNT)
    return np.vstack([np.ones(block_count), counts]).T


def compute_difference(candidate: np.ndarray, baseline: np.ndarray, block_count: int) -> Difference:
    """Return the difference of the means, and its interval if there are two seeds and two blocks.

    Both arrays are (seeds, 1 + RESAMPLE_COUNT): a metric for each column of `resample_blocks`. The
    variances over seeds and over blocks are added, with Welch-Satterthwaite degrees of freedom.
    """
    differences = candidate.mean(axis=0) - baseline.mean(axis=0)
    value, resampled = float(differences[0]), differences[1:][np.isfinite(differences[1:])]
    if min(len(candidate), len(baseline), block_count, len(resampled)) < 2:
        return Difference(value=value, low=None, high=None)
    terms = [(runs[:, 0].var(ddof=1) / len(runs), len(runs) - 1) for runs in (candidate, baseline)]
    terms.append((resampled.var(ddof=1) * block_count / (block_count - 1), block_count - 1))
    total_variance, half_width = sum(variance for variance, _ in terms), 0.0
    if total_variance > 0:
        total_df = 1 / sum((variance / total_variance) ** 2 / df for variance, df in terms)
        quantile = stdtrit(total_df, (1 + CONFIDENCE_LEVEL) / 2)
        half_width = float(quantile * math.sqrt(total_variance))
    return Difference(value=value, low=value - half_width, high=value + half_width)
