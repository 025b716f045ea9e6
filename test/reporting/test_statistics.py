from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.reporting import interquartile_mean, probability_of_improvement
from rlkit.reporting.statistics import band, mean_improvement

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([7], 7),
        ([1, 2, 9], 4),
        ([100, 1, 2, 4], 3),
        ([500, 10, 20, 60, 0], 30),
        ([*range(7), 99], 3.5),
    ],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(scores, expected):
    assert interquartile_mean(scores).value == expected


def test_the_interval_is_that_of_all_possible_resamples():
    # Of the 27 resamples of (0, 3, 6), one (3.7%) has the mean 0 and one has 6.
    assert interquartile_mean([0, 3, 6]) == (3, 0, 6)
    # With four 0s and a 9, the middle three hold k - 1 nines if k are drawn. k >= 3 has 5.8% and
    # k >= 4 has 0.7%, so the upper end is at k = 3.
    assert interquartile_mean([0, 0, 9, 0, 0]) == (0, 0, 6)
    scores = [12.0, 47.0, 31.0, 90.0, 55.0]
    every = [sum(sorted(draw)[1:4]) / 3 for draw in product(scores, repeat=5)]
    _, low, high = interquartile_mean(scores)
    assert np.percentile(every, 2) <= low <= np.percentile(every, 3)
    assert np.percentile(every, 97) <= high <= np.percentile(every, 98)


def test_the_probability_counts_winning_pairs_and_half_of_the_ties():
    # 1 beats 0; 2 beats 0 and ties with 2; 5 beats all three: 5.5 of 9.
    assert probability_of_improvement([1, 2, 5], [0, 2, 4]).value == pytest.approx(5.5 / 9)
    assert probability_of_improvement([4, 5, 6], [1, 2, 3]) == pytest.approx((1, 1, 1))
    # The share of 9s among five draws: 3 or more has 5.8%, 4 or more 0.7%.
    assert probability_of_improvement([0, 0, 0, 0, 9], [5] * 3) == pytest.approx((0.2, 0, 0.6))
    assert probability_of_improvement([5] * 3, [0, 0, 0, 0, 9]) == pytest.approx((0.8, 0.4, 1))


def test_over_envs_each_counts_once_whatever_its_scale_or_runs():
    assert mean_improvement([([1e6] * 9, [0] * 9), ([1] * 3, [1] * 3)]).value == 0.75


@settings(max_examples=30, derandomize=True, deadline=None)
@given(SCORES, SCORES)
def test_estimates_agree_with_naive_loops_and_ignore_order(one, other):
    wins = sum((a > b) + (a == b) / 2 for a in one for b in other) / len(one) / len(other)
    assert probability_of_improvement(one, other).value == pytest.approx(wins)
    assert interquartile_mean(one) == interquartile_mean(one[::-1])
    assert (interquartile_mean(one).low is None) == (len(one) < 3)


def test_a_band_is_the_estimate_at_each_point():
    curves = np.array([[0, 1], [0, 1], [9, 1], [0, 1], [0, 1]], float)
    assert np.array(band(curves)).tolist() == [[0, 1], [0, 1], [6, 1]]


@pytest.mark.parametrize("scores", [[], [1, float("nan")], [[1, 2]]])
def test_scores_must_be_finite_and_flat(scores):
    with pytest.raises(ValueError, match="one finite score"):
        interquartile_mean(scores)
