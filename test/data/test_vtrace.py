"""V-trace against hand-computed values, the paper's sum, and n-step returns."""

import numpy as np
import pytest

from rlkit.data import vtrace
from rlkit.data.returns import gae

REW, VALUE, NEXT = np.array([1, 2, 3]), np.array([1.0, 2, 3]), np.array([2.0, 3, 4])
NEVER, LAST = np.zeros(3, bool), np.array([False, False, True])


@pytest.mark.parametrize(
    ("ratios", "options", "targets", "advantages"),
    [
        ([2, 0.5, 1], {}, [2.625, 3.25, 5], [1.625, 1.25, 2]),
        ([4, 0.5, 0.25], {"rho_clip": 2}, [3.4375, 2.875, 3.5], [2.875, 0.875, 0.5]),
        ([1, 1, 1], {"trace_clip": 0}, [2, 3.5, 5], [1.75, 2.5, 2]),
    ],
)
def test_hand_computed_values(ratios, options, targets, advantages):
    found = vtrace(REW, VALUE, NEXT, NEVER, LAST, np.log(ratios), 0.5, **options)
    np.testing.assert_allclose(found, [targets, advantages])


@pytest.mark.parametrize(
    ("terminated", "returns"), [(NEVER, [3.25, 4.5, 5]), (LAST, [2.75, 3.5, 3])]
)
def test_on_policy_targets_are_n_step_returns(terminated, returns):
    targets, advantages = vtrace(REW, VALUE, NEXT, terminated, LAST, np.zeros(3), 0.5)
    np.testing.assert_allclose(targets, returns)
    np.testing.assert_allclose(advantages, returns - VALUE)


def episodes(seed, rows=40):
    rng = np.random.default_rng(seed)
    terminated = rng.random(rows) < 0.1
    end = terminated | (rng.random(rows) < 0.1)
    end[-1] = True
    return *rng.normal(size=(3, rows)), terminated, end


@pytest.mark.parametrize("seed", range(3))
def test_targets_equal_the_sum_in_the_paper_across_episodes(seed):
    rew, value, value_next, terminated, end = data = episodes(seed)
    ratio = np.random.default_rng(seed).uniform(0, 3, len(rew))
    error = np.minimum(ratio, 2) * (rew + 0.9 * ~terminated * value_next - value)
    expected = [
        value[s]
        + sum(
            0.9 ** (t - s) * np.prod(np.minimum(ratio[s:t], 1.5)) * error[t]
            for t in range(s, s + end[s:].argmax() + 1)
        )
        for s in range(len(rew))
    ]
    found = vtrace(*data, np.log(ratio), 0.9, rho_clip=2, trace_clip=1.5)[0]
    np.testing.assert_allclose(found, expected)


def test_on_policy_advantages_with_a_lambda_are_gae():
    data = episodes(0)
    found = vtrace(*data, np.zeros(40), 0.9, trace_lambda=0.7)[1]
    np.testing.assert_allclose(found, gae(*data, 0.9, 0.7))


@pytest.mark.filterwarnings("error")
def test_extreme_ratios_are_clipped_or_vanish():
    targets, _ = vtrace(REW, VALUE, NEXT, NEVER, LAST, np.array([1e4, -1e4, 1e4]), 0.5)
    np.testing.assert_allclose(targets, [2, 2, 5])


def test_arrays_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match=r"must be \[time\]"):
        vtrace(REW, VALUE, NEXT, NEVER, LAST, np.zeros(1), 0.5)
