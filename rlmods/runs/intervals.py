"""Confidence intervals of a mean."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_RESAMPLE_COUNT = 2000


def compute_wilson_interval(mean: float, count: int, confidence: float) -> tuple[float, float]:
    """Return the Wilson score interval for the mean of `count` values in [0, 1].

    The interval is conservative if the values are not all 0 or 1.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    center = mean + z**2 / (2 * count)
    half_width = z * (mean * (1 - mean) / count + z**2 / (4 * count**2)) ** 0.5
    denominator = 1 + z**2 / count
    return max(0.0, (center - half_width) / denominator), min(1.0, (center + half_width) / denominator)


def compute_bootstrap_interval(groups: Sequence[Sequence[float]], confidence: float) -> tuple[float, float]:
    """Return a percentile bootstrap interval for the mean of all values, by resampling entire `groups`."""
    group_sums = np.array([sum(group) for group in groups])
    group_sizes = np.array([len(group) for group in groups])
    rng = np.random.default_rng(0)
    means = []
    for _ in range(_RESAMPLE_COUNT):
        indices = rng.integers(len(groups), size=len(groups))
        means.append(group_sums[indices].sum() / group_sizes[indices].sum())
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
