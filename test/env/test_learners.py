import io
import logging
import random
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box

from rlkit.env import make_envs
from rlkit.env.statistics.access import EnvStatistics
from rlkit.env.statistics.attributes import DataWatch, data_in
from rlkit.utils import RunningMeanStd


class Range(gymnasium.ObservationWrapper):
    lo, hi = np.inf, -np.inf

    def observation(self, obs):
        self.lo, self.hi = np.minimum(self.lo, obs), np.maximum(self.hi, obs)
        return (obs - self.lo) / (self.hi - self.lo + 1e-6)


class WithHelper(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.helper, self.frames = RunningMeanStd(), deque(maxlen=2)

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.frames.extend([obs, obs])
        return self._seen(obs), info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self._seen(obs), *rest

    def _seen(self, obs):
        self.helper.update([obs])
        self.frames.append(obs)
        return self.helper.norm(sum(self.frames) / 2)


class InTensors(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.average = torch.zeros(4)

    def observation(self, obs):
        self.average += 0.1 * (torch.as_tensor(obs) - self.average)
        return obs - self.average.numpy()


class NowAndThen(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rows, self.offset = [], 0.0

    def observation(self, obs):
        self.rows.append(obs)
        if len(self.rows) == 50:
            self.rows, self.offset = [], np.mean(self.rows, 0)
        return obs - self.offset


class NeedsItsEnv(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, obs):
        self.unwrapped.get_wrapper_attr("tau")
        self.mean = 0.9 * self.mean + 0.1 * obs
        return obs - self.mean


class Scaler:
    def __init__(self):
        self.size = 1.0

    def __call__(self, obs):
        self.size = 0.9 * self.size + 0.1 * abs(obs)
        return obs / self.size


@dataclass(slots=True)
class Slotted:
    size: float = 1.0
    dtype: type = np.float32

    def __call__(self, obs):
        self.size = 0.9 * self.size + 0.1 * abs(obs)
        return self.dtype(obs / self.size)


class InModule(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.layer = torch.nn.BatchNorm1d(4)

    @torch.no_grad()
    def observation(self, obs):
        self.layer.train()(torch.as_tensor(np.stack([obs, 2 * obs])))
        return self.layer.eval()(torch.as_tensor(obs[None]))[0].numpy()


class ScaledRewards(gymnasium.RewardWrapper):
    total = 0.0

    def reward(self, reward):
        self.total += abs(reward)
        return reward / self.total


class Differences(gymnasium.ObservationWrapper):
    def reset(self, **kwargs):
        self.last = 0.0
        return super().reset(**kwargs)

    def observation(self, obs):
        last, self.last = self.last, obs
        return obs - last


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng, self.std = np.random.default_rng(0), 1.0

    def observation(self, obs):
        self.std *= 0.99
        noise = self.rng.normal() + np.random.rand() + random.random() + self.np_random.random()
        return obs + self.std * noise


class ScalesAndLogs(gymnasium.ObservationWrapper):
    largest = 0.0

    def observation(self, obs):
        self.largest = np.maximum(self.largest, obs)
        return obs / 2


class Timed(gymnasium.ObservationWrapper):
    def observation(self, obs):
        self.seen_at, self.last = time.perf_counter(), obs
        return obs / 2


class ClearsInAHelper(gymnasium.ObservationWrapper):
    def reset(self, **kwargs):
        self._clear()
        return super().reset(**kwargs)

    def _clear(self):
        self.last = np.zeros(4)

    def observation(self, obs):
        last, self.last = self.last, obs * self.unwrapped.get_wrapper_attr("tau")
        return obs - last


class Holding(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.file, self.lock = io.TextIOWrapper(io.BytesIO()), threading.Lock()
        self.file.mode = "w"
        self.helper = SimpleNamespace(log=logging.getLogger("env"), lock=threading.Lock(), n=1.0)
        self.weights, self.base = torch.ones(1, requires_grad=True) * 2, env.unwrapped


class OnASimulator(gymnasium.Env):
    def __init__(self, env):
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.env, self.mean_speed = SimpleNamespace(step=env.step, start=env.reset), np.zeros(4)

    def reset(self, **kwargs):
        return self.env.start(**kwargs)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.mean_speed = self.mean_speed + obs
        return obs, *rest


def played(wrap, steps=60):
    envs = make_envs(lambda: wrap(gymnasium.make("CartPole-v1")), 1, 0)
    statistics = EnvStatistics(envs)
    envs.reset()
    for step in range(steps):
        if envs.step([step % 2])[2][0]:
            envs.reset()
    return envs, statistics


@pytest.mark.parametrize(
    ("wrap", "changes", "attributes"),
    [
        (Range, "observations", {"lo", "hi"}),
        (WithHelper, "observations", {"helper"}),
        (InTensors, "observations", {"average"}),
        (NowAndThen, "observations", {"rows", "offset"}),
        (NeedsItsEnv, "observations", {"mean"}),
        (lambda env: wrappers.TransformObservation(env, Scaler(), None), "observations", {"func"}),
        (lambda env: wrappers.TransformObservation(env, Slotted(), None), "observations", {"func"}),
        (InModule, "observations", {"layer"}),
        (ScaledRewards, "rewards", {"total"}),
    ],
)
def test_a_wrapper_that_learns_is_found_with_what_outlasts_an_episode(wrap, changes, attributes):
    (learnt,) = played(wrap)[1].read()
    assert (learnt.changes, set(learnt.attributes)) == (changes, attributes)

    envs, statistics = played(wrap, 0)
    with statistics.borrowing([learnt], own_rewards=False):
        first, again = ([envs.reset(seed=1)[0], *envs.step([0])[:2]] for _ in range(2))
    assert all(map(np.array_equal, first, again))
    fresh, own = played(wrap, 0)[0].step([0]), envs.reset(seed=1)
    assert not (np.array_equal(first[1], fresh[0]) and np.array_equal(first[2], fresh[1]))
    assert changes == "rewards" or not np.array_equal(own[0], first[0])


@pytest.mark.parametrize(
    "wrap",
    [
        Differences,
        ClearsInAHelper,
        Holding,
        OnASimulator,
        Noisy,
        ScalesAndLogs,
        Timed,
        wrappers.RecordEpisodeStatistics,
        wrappers.TimeAwareObservation,
        lambda env: wrappers.FrameStackObservation(env, 3),
        lambda env: wrappers.TransformObservation(env, np.tanh, Box(-1, 1, (4,))),
    ],
)
def test_other_state_is_not_taken_for_statistics(wrap):
    assert played(wrap)[1].read() == []


def test_a_users_wrapper_of_a_gymnasium_vector_env_is_found():
    class Centered(gymnasium.vector.VectorObservationWrapper):
        middle = 0.0

        def observations(self, obs):
            self.middle = 0.9 * self.middle + 0.1 * obs.mean(0)
            return obs - self.middle

    envs = Centered(gymnasium.make_vec("CartPole-v1", 2, "sync"))
    statistics = EnvStatistics(envs)
    envs.reset(seed=0)
    (learnt,) = statistics.read()
    np.testing.assert_array_equal(learnt.attributes["middle"], envs.middle)


def test_looking_gives_no_orders_and_draws_no_random_numbers():
    orders = []

    class Ordering(gymnasium.Wrapper):
        spent = 0.0

        def step(self, action):
            orders.append(action)
            self.spent += 1.5
            return self.env.step(action)

    statistics = played(lambda env: Ordering(Noisy(env)), 5)[1]
    states = random.getstate(), np.random.get_state()[1:3]
    assert statistics.read() == [] and len(orders) == 5
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)


@pytest.mark.parametrize("channel", ["file", "list", "callback", "counter"])
def test_a_learner_that_reaches_outside_is_found_without_being_run(channel, tmp_path):
    ledger, orders, count = tmp_path / "ledger", [], 0

    def counted(self):
        nonlocal count
        count += 1

    def written(self):
        with open(self.path, "a") as file:
            file.write("x")

    class Reporting(gymnasium.ObservationWrapper):
        report = {
            "file": written,
            "list": lambda self: orders.append(1),
            "callback": lambda self: self.callback(),
            "counter": counted,
        }[channel]

        def __init__(self, env):
            super().__init__(env)
            self.path, self.total, self.seen = str(ledger), np.zeros(4), 0
            self.callback = (lambda: orders.append(1)) if channel == "callback" else None

        def observation(self, obs):
            self.report()
            self.total, self.seen = self.total + obs, self.seen + 1
            return obs - self.total / self.seen

    ledger.touch()
    (learnt,) = played(Reporting, 5)[1].read()
    assert set(learnt.attributes) == {"total", "seen"}
    assert len(ledger.read_text()) + len(orders) + count == 6


ORDERS = []


class Desk:
    """A client whose own code names nothing that looks like output."""

    def __setitem__(self, key, value):
        ORDERS.append(value)


class Counting:
    sent = 0

    def count(self):
        type(self).sent += 1


class Ticket:
    def __init__(self):
        ORDERS.append(1)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package that rlkit knows nothing about."""
    module = ModuleType("brokerage")
    module.__file__ = str(tmp_path / "site-packages" / "brokerage.py")
    source = "def send(*_): sent.append(1)\nclass Client:\n def order(self): send()"
    exec(source, vars(module))
    module.sent = ORDERS
    monkeypatch.setitem(sys.modules, "brokerage", module)
    return module


@pytest.mark.parametrize("channel", range(11))
def test_no_copy_is_run_that_calls_unknown_code_or_changes_shared_objects(channel, library):
    send, this = library.send, sys.modules[__name__]
    ORDERS.clear()
    Counting.sent = 0

    def importing(self):
        from brokerage import send

        send()

    def indexing(self):
        self.desk["order"] = 1

    class Reporting(gymnasium.ObservationWrapper):
        report = (
            lambda self: library.send(),
            lambda self: send(),
            lambda self: self.client.order(),
            lambda self: self.callback(),
            lambda self: self.desk.count(),
            lambda self: Ticket(),
            lambda self: this.ORDERS.append(1),
            lambda self, orders=ORDERS: orders.append(1),
            staticmethod(partial(ORDERS.append, 1)),
            importing,
            indexing,
        )[channel]

        def __init__(self, env):
            super().__init__(env)
            self.total, self.seen = np.zeros(4), 0
            self.client = library.Client() if channel == 2 else None
            self.callback = send if channel == 3 else None
            self.desk = {4: Counting, 10: Desk}.get(channel, dict)()

        def observation(self, obs):
            self.report()
            self.total, self.seen = self.total + obs, self.seen + 1
            return obs - self.total / self.seen

    (learnt,) = played(Reporting, 5)[1].read()
    assert set(learnt.attributes) == {"total", "seen"}
    assert len(ORDERS) + Counting.sent == 6


def test_a_logger_after_a_normaliser_is_no_obstacle(tmp_path):
    class Monitor(gymnasium.Wrapper):
        mean_reward = 0.0

        def step(self, action):
            result = self.env.step(action)
            self.mean_reward += 0.1 * (result[1] - self.mean_reward)
            (tmp_path / "log").write_text(str(self.mean_reward))
            return result

    (learnt,) = played(lambda env: Monitor(wrappers.NormalizeObservation(env)))[1].read()
    assert learnt.obstacle() is None


def test_a_normaliser_for_other_observations_is_refused():
    learnt = played(wrappers.NormalizeObservation)[1].read()
    other = make_envs(lambda: wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")))
    with pytest.raises(ValueError, match=r"shape \(3,\).*\(4,\)"):
        EnvStatistics(other).adopt(learnt)


def test_a_change_within_a_deque_is_a_change():
    held = {"window": deque([1.0], maxlen=3), "by_key": {"a": deque()}, "same": deque([2])}
    watch = DataWatch(data_in(held))
    held["window"].append(2.0)
    held["by_key"]["a"].append(1)
    assert list(watch.changed(data_in(held))) == ["window", "by_key"]
