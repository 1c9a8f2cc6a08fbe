"""The confidence interval for a difference between two ways of doing the same cases."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def paired_interval(treated: Sequence[float], control: Sequence[float], *, level: float = 0.95) -> Interval:
    """Return the mean of `treated - control` with a seeded Bayesian bootstrap interval. Scores are 0 to 1.

    A plain bootstrap gives an interval of no width when a few cases all differ alike. So half a case is
    added at -1 and at +1, as Agresti and Min do for paired proportions.
    """
    differences = np.array(treated, float) - np.array(control, float)
    values, counts = np.unique(differences, return_counts=True)
    weights = np.random.default_rng(0).dirichlet([*counts, 0.5, 0.5], 10_000)
    low, high = np.quantile(weights @ [*values, -1, 1], [(1 - level) / 2, (1 + level) / 2])
    mean = float(differences.mean())
    return Interval(mean, min(float(low), mean), max(float(high), mean))
