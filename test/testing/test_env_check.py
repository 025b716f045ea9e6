import functools
import itertools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.wrappers import TimeLimit

from rlkit.testing import RandomEnv, check_env

ZEROS = np.zeros(2, np.float32)


class Sound(gymnasium.Env):
    """Faultless, until a keyword replaces an attribute."""

    observation_space = Box(-1, 1, (2,))
    action_space = Box(-1, 1, (1,))
    closed = False

    def __init__(self, **changes):
        self.obs = lambda: ZEROS
        self.reward = lambda action: 0.0
        self.info = lambda: {"env": self}
        self.done = lambda: self.t == 5
        vars(self).update(changes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.obs(), self.info()

    def step(self, action):
        self.t += 1
        return self.obs(), self.reward(action), self.done(), False, self.info()

    def close(self):
        self.closed = True


class OldStep(Sound):
    def step(self, action):
        return ZEROS, 0.0, False, {}


class OldReset(Sound):
    def reset(self):
        return ZEROS


class Reuses(Sound):
    def __init__(self, part):
        super().__init__(**{part: getattr(self, f"same_{part}")})
        self.array = ZEROS.copy()

    def same_obs(self):
        self.array[0] = self.t / 10
        return self.array

    def same_info(self):
        return {"state": self.same_obs()}


def masked(*masks):
    masks = itertools.cycle(masks)
    return Sound(action_space=Discrete(2), info=lambda: {"action_mask": next(masks)})


def observing(space, value):
    return Sound(observation_space=space, obs=lambda: value)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Sound(action_space=None), "error spaces `action_space` is not set"),
        (Sound(action_space=Box(0, np.inf, (1,))), "warning spaces action is unbounded"),
        (Sound(action_space=Text(2)), "warning spaces action is Text"),
        (OldStep(), "error api `step` returns four values"),
        (TimeLimit(OldStep(), 5), "error api `step` returns four values"),
        (Sound(reset=lambda seed: ZEROS), "error api `reset` follows the old"),
        (OldReset(), "error api `reset` follows"),
        (Sound(done=lambda: 1), "warning api .*terminated = 1, not a bool"),
        (Sound(done=lambda: False), "warning episodes No episode ended in 200 steps"),
        (Sound(obs=lambda: np.zeros(2)), "warning dtype .*obs as float64, .* has float32"),
        (Sound(obs=lambda: ZEROS[:1]), r"error observation .*shape \(1,\), .* shape \(2,\)"),
        (Sound(obs=lambda: np.float32([0, 3])), r"warning bounds .*obs\[1\] = 3.0, outside"),
        (Sound(obs=lambda: None), "error observation .*not an array of numbers"),
        (observing(Discrete(2, start=1), 0), "error observation .*obs = 0, which is not in"),
        (observing(Dict(a=Discrete(2)), {}), r"error observation .*without the keys \['a'\]"),
        (
            observing(Dict(a=Tuple([Box(0, 1, (1,))])), {"a": (np.float32([np.inf]),)}),
            r"error non-finite .*obs\.a\.0\[0\] = inf",
        ),
        (
            Sound(reward=lambda action: np.nan if action[0] == -1 else 0.0),
            r"error non-finite Step \d of episode \d+, with action \[-1.\], returned reward = nan",
        ),
        (
            Sound(reward=lambda action: 1 / float(action[0])),
            r"error exception .*action \[0.\], raised ZeroDivisionError.*test_env_check.py, line",
        ),
        (Sound(reward=lambda action: None), "error reward .*None, which is not a number"),
        (Sound(reward=lambda action: [1, 2]), r"warning reward .*shape \(2,\)"),
        (
            Sound(obs=functools.partial(np.random.default_rng(0).random, 2, np.float32)),
            r"error seeding When replayed, the reset before episode 1 .*result\['obs'\]\[0\] is",
        ),
        (Reuses("obs"), "warning aliasing .*changed the obs"),
        (Reuses("info"), "warning aliasing .*changed the info"),
        (Sound(reward=lambda a: a.fill(9) or 0), "warning aliasing .*changed the action"),
        (masked([1, 1], [0, 0]), "error mask Step 1 .*no legal action"),
        (masked([1, 1, 1]), "error mask .*3 entries"),
        (masked([0, -np.inf]), "error mask .*holds -inf"),
        (masked([1, 1], None), "warning mask Step 1 .*no action mask"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_each_fault_is_reported_once_and_alone(env, expected):
    report = check_env(env, steps=200)
    [finding] = report.findings
    assert re.match(expected, f"{finding.severity} {finding.check} {finding.message}")
    assert report.ok == (finding.severity == "warning")


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v4"])
def test_gymnasium_envs_pass(name):
    assert check_env(name, steps=250).findings == ()


def test_spaces_that_need_a_custom_policy_are_still_played():
    report = check_env(RandomEnv(Text(3), Text(3)), steps=30)
    assert (report.ok, report.steps, len(report.findings)) == (True, 30, 1)


def test_report_reads_well_with_errors_first():
    assert str(check_env(Sound, steps=12)) == (
        "Sound: no faults found in 12 steps (2 finished episodes)."
    )
    lines = str(check_env(Sound(obs=lambda: np.zeros(2), reward=lambda a: np.inf), 5)).splitlines()
    assert lines[0] == "Sound: 1 error and 1 warning in 5 steps (1 finished episode)."
    assert lines[1].startswith("error [non-finite] Step 1 of episode 1, with action [")


def test_only_an_env_made_here_is_closed():
    given, made = Sound(), Sound()
    check_env(given, 1)
    check_env(lambda: made, 1)
    assert (given.closed, made.closed) == (False, True)


def test_what_is_not_one_env_is_refused():
    with pytest.raises(ValueError, match="Cannot make the env 'CartPol-v1'"):
        check_env("CartPol-v1")
    with pytest.raises(TypeError, match="not a vector env"):
        check_env(gymnasium.vector.SyncVectorEnv([Sound]))
    with pytest.raises(TypeError, match="not 3"):
        check_env(3)
