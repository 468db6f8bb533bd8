"""A one-sided upper confidence bound on the fraction of plants that are hit."""

import math

import numpy as np

CONFIDENCE_LEVEL = 0.95


def compute_upper_bound(hit_counts: np.ndarray, plant_counts: np.ndarray) -> np.ndarray:
    """Compute the Clopper-Pearson bound at the effective sample size, for each threshold.

    Plants in one image tend to be hit together. So both counts are divided by the design effect:
    the variance between images over the binomial variance, and at least 1.

    Args:
        hit_counts: (images, thresholds).
        plant_counts: (images,), with a positive sum.
    """
    from scipy.special import betaincinv  # slow to import, and training does not need it

    hits, plants, image_count = hit_counts.sum(axis=0), plant_counts.sum(), (plant_counts > 0).sum()
    fraction = hits / plants
    squared_residuals = np.square(hit_counts - plant_counts[:, None] * fraction).sum(axis=0)
    variance = squared_residuals * image_count / max(image_count - 1, 1)
    design_effect = np.maximum(variance / np.maximum(hits * (1 - fraction), 1e-12), 1)
    bound = betaincinv(hits / design_effect + 1, (plants - hits) / design_effect, CONFIDENCE_LEVEL)
    return np.where(hits < plants, bound, 1.0)


def compute_min_sample_size(max_fraction: float) -> int | None:
    """Compute how many plants, none of them hit, bring the bound within `max_fraction`.

    Returns None for a `max_fraction` of 0, which no sample can show.
    """
    if max_fraction in (0, 1):
        return 1 if max_fraction else None
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log1p(-max_fraction))
