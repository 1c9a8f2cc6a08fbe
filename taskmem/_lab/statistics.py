"""Uncertainty of a difference between two arms that were run on the same cases."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taskmem._core.errors import InputError

_RESAMPLES = 10_000


class Interval(NamedTuple):
    """A mean difference and the bounds of its confidence interval."""

    mean: float
    low: float
    high: float


def paired_interval(treated: Sequence[float], control: Sequence[float], *, level: float = 0.95) -> Interval:
    """The mean of `treated - control`, case by case, with a seeded bootstrap interval.

    A plain bootstrap is certain of itself when a few cases all differ alike. So half a case is added at
    each extreme that the scores allow, as Agresti and Min do for paired proportions, and cases are
    reweighted continuously (the Bayesian bootstrap).
    """
    if len(treated) != len(control) or not len(treated):
        raise InputError(
            f"Paired arms need the same cases, at least one; not {len(treated)} and {len(control)}."
        )
    scores = np.array([treated, control], dtype=float)
    if not np.isfinite(scores).all() or not 0 < level < 1:
        raise InputError("Scores must be finite numbers, and the level between 0 and 1.")
    differences = scores[0] - scores[1]
    reach = max(scores.max(), 1.0) - min(scores.min(), 0.0)
    values, counts = np.unique(differences, return_counts=True)
    values, weights = np.append(values, [-reach, reach]), np.append(counts, [0.5, 0.5])
    random = np.random.default_rng(0)
    means = np.concatenate([random.dirichlet(weights, _RESAMPLES // 20) @ values for _ in range(20)])
    low, high = np.quantile(means, [(1 - level) / 2, (1 + level) / 2])
    mean = float(differences.mean())
    return Interval(mean, min(float(low), mean), max(float(high), mean))
