import dataclasses
import re

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal

from rlkit.data import Batch
from rlkit.testing import assert_close

Record = dataclasses.make_dataclass("Record", ["x"])


def gaussian(mean):
    return Independent(Normal(torch.tensor([mean]), 1.0), 1)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (Batch(a=[1.0, 2.0], b=Batch(c=["x", None])), {"b": {"c": ("x", None)}, "a": [1, 2]}),
        (torch.tensor([[0.1]], requires_grad=True), [[0.1]]),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        (np.array([np.inf, -np.inf, 1 + 1e-6]), np.array([np.inf, -np.inf, 1])),
        (np.array([True, False]), np.array([1, 0])),
        (np.array("a"), "a"),
        (np.zeros(0), []),
        (10**30, 10**30),
        (Record(np.ones(2)), {"x": [1, 1]}),
        (Categorical(torch.tensor([0.5, 0.5])), Categorical(logits=torch.zeros(2))),
    ],
)
def test_matching_values_pass_in_both_orders(actual, expected):
    assert assert_close(actual, expected) is None
    assert assert_close(expected, actual) is None


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (
            Batch(obs=Batch(x=np.array([[1.0, 2.5], [3.5, 4]]))),
            {"obs": {"x": torch.tensor([[1, 2], [3, 4]])}},
            "actual['obs']['x'][0, 1] is 2.5, expected 2 (rtol=1e-05, atol=1e-08; 2 of 4 values",
        ),
        ([0, (1, "a")], [0, (1, "b")], "actual[1][1] is 'a', expected 'b'"),
        (np.ones((2, 1)), np.ones(2), "has shape (2, 1), expected (2,)"),
        (np.ones(2), 1, "has shape (2,), expected ()"),
        ([1], 1, "is [1], expected 1"),
        (np.array([None, None]), None, "expected None"),
        (np.empty((0, 2), object), np.empty((0, 3), object), "has shape (0, 2)"),
        ([1, 2], [1], "has length 2, expected 1"),
        ({"a": 1}, {"a": 1, "b": 2}, "lacks the keys ['b']"),
        ({"a": 1, "b": 2}, {"a": 1}, "unexpected keys ['b']"),
        ({}, [], "is {}, expected []"),
        (None, 0, "is None, expected 0"),
        (np.nan, np.nan, "is nan, expected nan"),
        (1.0, np.inf, "is 1.0, expected inf"),
        (gaussian(0.0), gaussian(1.0), "actual['base_dist']['loc'][0] is 0.0, expected 1.0"),
    ],
)
def test_mismatch_is_named_by_its_path(actual, expected, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        assert_close(actual, expected)


def test_tolerance_is_absolute_plus_relative_to_the_expected_value():
    assert_close(13.0, 10.0, rtol=0.2, atol=1)
    assert_close([np.nan], [np.nan], equal_nan=True)
    with pytest.raises(AssertionError):
        assert_close(13.1, 10.0, rtol=0.2, atol=1)


def test_integers_neither_wrap_nor_round():
    assert_close(np.uint8([3]), np.uint8([4]), atol=1)
    with pytest.raises(AssertionError):
        assert_close(np.uint8([0]), np.uint8([255]), atol=1)
    with pytest.raises(AssertionError):
        assert_close(2**62, 2**62 + 1, rtol=0, atol=0)


def test_bad_tolerances_and_cycles_are_refused():
    ring = []
    ring.append(ring)
    with pytest.raises(ValueError, match="cyclic"):
        assert_close(ring, ring)
    with pytest.raises(ValueError, match="0 or more"):
        assert_close(1, 1, atol=float("nan"))
