"""Counts, numbers and flags mean the same in every package."""

import math

import numpy as np
import pytest

from rlkit.checks import check_count, check_flag, check_number, check_timeout
from rlkit.data import ReplayBuffer
from rlkit.env import make_envs
from rlkit.experiment.config import OPTIONS
from rlkit.policy.shared import NETWORK
from rlkit.testing import RecallEnv, check_env
from rlkit.trainer import Evaluation

COUNTED = {
    "size": lambda n: ReplayBuffer(n).maxsize,
    "num_envs": lambda n: make_envs(RecallEnv, n).num_envs,
    "wait_num": lambda n: make_envs(RecallEnv, 3, wait_num=n).wait_num,
    "seed": lambda n: make_envs(RecallEnv).seed(n)[0],
    "delay": lambda n: RecallEnv(delay=n).delay,
    "steps": lambda n: check_env(RecallEnv, n).steps,
    "eval_every": lambda n: Evaluation(RecallEnv, every=n).every,
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_whole_float_is_a_count_and_a_fraction_is_not(name):
    assert repr(COUNTED[name](2.0)) == "2"
    with pytest.raises(TypeError, match=f"{name} must be a whole number, not 2.5"):
        COUNTED[name](2.5)
    with pytest.raises(ValueError, match=f"{name} must be at least"):
        COUNTED[name](-1)


def test_values_of_numpy_come_back_as_those_of_python():
    assert repr(check_count("n", np.uint64(2**63 + 1))) == str(2**63 + 1)
    assert repr(check_count("n", np.float32(1e6))) == "1000000"
    assert repr(check_number("x", np.float32(0.5), 0, 1)) == "0.5"
    assert check_flag("on", np.True_) is True


@pytest.mark.parametrize(
    ("check", "error", "values"),
    [
        (check_count, TypeError, [True, np.True_, "1", None, math.inf, math.nan]),
        (check_number, TypeError, [True, "1", None]),
        (check_number, ValueError, [math.inf, math.nan]),
        (check_timeout, TypeError, [True, "1"]),
        (check_timeout, ValueError, [0, math.inf, math.nan]),
        (check_flag, TypeError, [1, "false", None]),
    ],
)
def test_a_refusal_names_the_setting(check, error, values):
    for value in values:
        with pytest.raises(error, match=r"^setting must be"):
            check("setting", value)


def test_a_flag_is_typed_alike_for_a_run_and_for_a_policy():
    for read in (OPTIONS["progress"].read, NETWORK["normalize_obs"].parse):
        assert [read(text) for text in ("True", "yes", "1")] == [True] * 3
        assert [read(text) for text in ("False", "no", "0")] == [False] * 3
        with pytest.raises(ValueError):
            read("maybe")
