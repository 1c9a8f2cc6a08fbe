import numpy as np
import pytest

from taskmem._lab.statistics import paired_interval


def test_pairing_finds_a_small_steady_gain_among_very_different_cases():
    control = np.linspace(0, 0.9, 200)
    mean, low, high = paired_interval(list(control + 0.1), list(control))
    assert mean == pytest.approx(0.1)
    assert 0.05 < low < mean < high < 0.15


def test_a_few_cases_that_agree_prove_nothing():
    assert paired_interval([1, 1], [0, 0]).low < 0
    _, low, high = paired_interval([1] * 10, [1] * 10)
    assert low < 0 < high


def test_the_interval_covers_the_true_difference_about_as_often_as_it_says():
    random = np.random.default_rng(1)
    trials = [paired_interval(random.random(48) < 0.7, random.random(48) < 0.4) for _ in range(300)]
    assert 0.92 <= np.mean([low <= 0.3 <= high for _, low, high in trials]) <= 0.985
