"""Evaluations that go wrong in their own process."""

import os

import gymnasium
import pytest

import rlkit
from rlkit.errors import EnvWorkerError


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda: os._exit(7), "exit code 7"), (lambda: 1 / 0, "(?s)in make.*ZeroDivisionError")],
    ids=["dies", "raises"],
)
def test_a_fault_in_parallel_evaluation_ends_the_run_with_its_cause(fault, words):
    learner = os.getpid()

    def make():
        return gymnasium.make("CartPole-v1") if os.getpid() == learner else fault()

    small = {"num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}
    with pytest.raises(EnvWorkerError, match=words):
        rlkit.train("ppo", make, 8, eval_every=8, eval_parallel=True, **small)
