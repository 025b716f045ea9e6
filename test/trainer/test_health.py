import warnings
from functools import partial

import pytest

from rlkit.errors import NotLearningWarning
from test.trainer.toys import Adder, Ticks, make_trainer


class Pays(Ticks):
    """Each step pays `unit` times: the action, plus `noise` times a random number."""

    def __init__(self, unit=1.0, noise=1.0, length=50, base=0.0):
        super().__init__(length, noise)
        self.unit, self.base = unit, base

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.unit * (self.base + reward - 1 + action), *rest


def said(env, losses, action=lambda update: 0, steps=24_000):
    """The warnings of a run whose nth update, one for each 1,000 steps, reports `losses(n)`."""

    class Scripted(Adder):
        gamma = 0.9

        def update(self, buffer):
            self.gradient_steps += 1
            self.action = action(self.gradient_steps)
            return losses(self.gradient_steps)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(Scripted, env, num_envs=4, size=1000).run(steps)
    assert all(each.category is NotLearningWarning for each in caught)
    return [str(each.message) for each in caught]


def healthy(update):
    return {"kl": 0.01, "entropy": 0.6}


def collapsing(update):
    return {"kl": 0.01 / 2**update, "entropy": 0.6 / 2**update}


@pytest.mark.parametrize(
    ("env", "losses", "words"),
    [
        (partial(Pays, length=-1), healthy, "no episode has ended, in 5,000 steps"),
        (partial(Pays, noise=0), healthy, "no reward has been seen"),
        (partial(Pays, noise=0, base=-1), healthy, "had the return -50"),
        (Pays, lambda update: {"kl": 3e-7, "entropy": 0.69}, "has not moved (kl 3e-07"),
        (Pays, lambda update: {"entropy": 0.69}, "has not moved (entropy"),
        (partial(Pays, base=9), collapsing, "entropy has collapsed"),
    ],
)
def test_each_symptom_is_named_once(env, losses, words):
    (message,) = said(env, losses)
    assert words in message


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_values_diverge_only_beyond_what_rewards_allow_in_any_units(unit):
    env = partial(Pays, unit)
    (message,) = said(env, lambda update: {"q": unit * 2.0**update}, steps=18_000)
    assert "values diverge" in message
    (message,) = said(env, lambda update: {"critic_loss": (unit * 2.0**update) ** 2}, steps=18_000)
    assert "the critic's error" in message
    assert not said(env, lambda update: {"q": unit * min(5, 0.01 * 2**update)}, steps=18_000)


def test_a_solved_task_may_lose_its_entropy():
    assert not said(Pays, collapsing, action=lambda update: int(update > 5))


def test_a_reward_that_is_found_late_but_in_time_brings_no_warning():
    assert not said(partial(Pays, noise=0), healthy, action=lambda update: int(update > 17))


def test_a_short_run_is_not_judged():
    assert not said(partial(Pays, noise=0), lambda update: {"kl": 0.0}, steps=10_000)
