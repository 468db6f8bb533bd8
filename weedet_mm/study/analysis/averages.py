"""Averaging over classes, for both the results and their charts."""

import numpy as np

CURVE_POINTS = np.linspace(0, 1, 101)  # where every run's curves are sampled


def compute_class_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Average along `axis` over the classes with a ground-truth box (not NaN). NaN if none has."""
    return np.ma.masked_invalid(values).mean(axis=axis, keepdims=True).filled(np.nan).squeeze(axis)
