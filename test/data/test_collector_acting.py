"""What the policy is given: masks, recurrent state and history; random actions; faults."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.data import AsyncCollector, Batch, Collector, ReplayBuffer, VectorReplayBuffer
from rlkit.data.acting import Decision
from rlkit.env import DummyVectorEnv
from rlkit.errors import NonFiniteError
from rlkit.policy import BasePolicy
from rlkit.spaces import ObservationCodec
from test.data.corridor import Clock, Steady, column, self_resetting, vector

EVERY_KIND = pytest.mark.parametrize("build", [vector, self_resetting])


class Strict:
    """The acting protocol as a built-in policy has it: it checks, remembers and records."""

    action_space = spaces.Discrete(3)
    observation_codec = ObservationCodec(spaces.Box(0, np.inf, (1,)))
    reads_previous = records_observations = True

    def __init__(self):
        self.recorded = []

    def decide(self, obs, info, mask, state, previous, exploration_noise):
        act = obs[:, 0].astype(np.int64) % 2 + 1
        given = (np.zeros_like(act), np.zeros(len(act))) if previous is None else previous
        return Decision(act, act, None, {"policy": {"act": given[0], "rew": given[1]}})

    def record_observations(self, obs):
        self.recorded += obs[:, 0].tolist()

    def map_action_inverse(self, act):
        return act - 10


class Masked(Clock):
    """Allows only the action `time % 3`, and nothing at the end or at `blocked_at`."""

    def __init__(self, length, place="info", key="action_mask", blocked_at=None):
        super().__init__(length)
        self.place, self.key, self.blocked_at = place, key, blocked_at
        if place == "obs":
            parts = {"obs": self.observation_space, key: spaces.MultiBinary(3)}
            self.observation_space = spaces.Dict(parts)

    def mask(self):
        blocked = self.time in (self.length, self.blocked_at)
        return {self.key: np.eye(3, dtype=np.int8)[self.time % 3] * (not blocked)}

    def observe(self):
        obs = super().observe()
        return {"obs": obs, **self.mask()} if self.place == "obs" else obs

    def describe(self):
        return self.mask() if self.place == "info" else {}


@EVERY_KIND
@pytest.mark.parametrize("place", ["obs", "info"])
@pytest.mark.parametrize("key", ["action_mask", "mask"])
def test_random_actions_obey_the_mask_which_is_stored_beside_the_next(build, place, key):
    envs = build(Masked, [2, 4], place=place, key=key)
    collector = Collector(Steady(), envs, VectorReplayBuffer(40, 2, stack_num=2))
    collector.collect(n_episode=4, random=True, equal_share=True)
    batch = collector.buffer[:]
    assert batch.act.tolist() == [0, 1] * 2 + [0, 1, 2, 0] * 2
    assert np.array_equal(batch.mask, np.eye(3, dtype=bool)[batch.act])
    following = np.eye(3, dtype=bool)[(batch.act + 1) % 3] & ~batch.done[:, None]
    assert np.array_equal(batch.mask_next, following)


@pytest.mark.parametrize("lengths", [[2], [2, 3]])
def test_env_that_waits_for_its_reset_never_shows_an_empty_mask(lengths):
    policy = Steady()
    Collector(policy, self_resetting(Masked, lengths, place="obs")).collect(n_step=20)
    assert all(b.mask.any(1).all() and b.obs.action_mask.any(1).all() for b in policy.seen)


@EVERY_KIND
@pytest.mark.parametrize("step", [0, 2])
def test_empty_mask_on_a_live_step_names_env_and_step(build, step):
    envs = build(lambda n: Masked(n, blocked_at=step if n == 5 else None), [2, 5])
    with pytest.raises(ValueError, match=f"env 1 returned an action mask .* at step {step} of"):
        Collector(Steady(), envs).collect(n_step=10)


def test_soft_horizon_keeps_the_mask_of_the_step_that_it_cuts():
    collector = Collector(Steady(), Masked(5), ReplayBuffer(9), horizon=2, soft_horizon=True)
    collector.collect(n_step=7, random=True)
    assert column(collector.buffer, "act") == [0, 1, 2, 0, 1, 0, 1]


def test_steps_without_a_mask_forbid_nothing():
    class Sometimes(Clock):
        def describe(self):
            return {"mask": [0, 1, 0]} if self.time == 1 and self.length == 3 else {}

    collector = Collector(Steady(), vector(Sometimes, [3, 4]), VectorReplayBuffer(8, 2))
    collector.collect(n_step=8)
    assert collector.buffer.mask.sum(1).tolist() == [3, 1, 3, 3] + [3] * 4
    assert collector.buffer.mask_next.sum(1).tolist() == [1, 3, 3, 1] + [3] * 4


STATES = {
    "array": (lambda x: x, lambda s: s),
    "tensor": (torch.as_tensor, np.asarray),
    "dict": (lambda x: {"a": {"h": x}}, lambda s: s["a"]["h"]),
    "batch": (lambda x: Batch(h=torch.as_tensor(x), c=-x), lambda s: np.asarray(s.h)),
}


class Counter(BasePolicy):
    def __init__(self, pack, unpack):
        super().__init__(action_space=spaces.Discrete(3))
        self.pack, self.unpack, self.given = pack, unpack, []

    def forward(self, batch, state=None):
        self.given.append(type(state))
        count = np.zeros((len(batch.obs), 1)) if state is None else self.unpack(state)
        act = np.ones(len(count), int)
        return Batch(act=act, policy={"count": count}, state=self.pack(count + 1))

    def learn(self, batch):
        return {}


@EVERY_KIND
@pytest.mark.parametrize("kind", STATES)
def test_state_starts_as_none_and_is_zeroed_per_env(build, kind):
    policy = Counter(*STATES[kind])
    collector = Collector(policy, build(Clock, [2, 3, 5]), VectorReplayBuffer(90, 3))
    collector.collect(n_step=12)
    collector.collect(n_episode=4)
    collector.collect(n_episode=2)
    collector.collect(n_step=12)
    batch = collector.buffer[:]
    assert policy.given[0] is type(None)
    assert np.array_equal(batch.policy.count, batch.obs)
    assert np.array_equal(policy.unpack(batch.state), batch.obs)


def test_state_with_the_env_on_another_axis_is_refused():
    policy = Counter(lambda x: np.zeros((1, len(x), 4)), None)
    with pytest.raises(ValueError, match=r"state of shape \(1, 2, 4\) for 2 envs"):
        Collector(policy, vector(Clock, [2, 3])).collect(n_step=2)


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
@pytest.mark.parametrize("build", [vector, self_resetting, "async"])
def test_previous_action_and_reward_are_given_and_stored(kind, build):
    if build == "async":
        kind, envs = AsyncCollector, vector(Clock, [2, 4], options={"wait_num": 1})
    else:
        envs = build(Clock, [2, 4])
    policy = Strict()
    collector = kind(policy, envs, VectorReplayBuffer(40, 2))
    collector.collect(n_episode=4, equal_share=True)
    batch = collector.buffer[:]
    assert batch.prev_act.tolist() == batch.policy.act.tolist() == [0, 1] * 2 + [0, 1, 2, 1] * 2
    assert batch.prev_rew.tolist() == batch.policy.rew.tolist() == [0, 1] * 2 + [0, 1, 2, 3] * 2
    assert sorted(policy.recorded) == sorted(batch.obs[:, 0])


def test_buffer_keeps_the_policys_own_action_and_the_env_gets_it_mapped():
    class Listener(Clock):
        def step(self, action):
            heard.append(np.ravel(action)[0])
            return super().step(action)

    class Loud(Steady):
        def exploration_noise(self, act, batch):
            return act + 1

    heard = []
    collector = Collector(Strict(), Listener(50), ReplayBuffer(20), seed=0)
    collector.collect(n_step=20, random=True)
    assert set(heard) == {0, 1, 2}
    assert column(collector.buffer, "act") == [action - 10 for action in heard]
    for noisy in (False, True):
        collector = Collector(Loud(), Listener(50), ReplayBuffer(1), exploration_noise=noisy)
        collector.collect(n_step=1)
        assert heard[-1] == collector.buffer.act[0] == 1 + noisy


def random_actions(space, env_seed=None, seed=None):
    def make():
        env = Clock(50)
        env.action_space = space
        return env

    envs = DummyVectorEnv([make] * 2)
    envs.seed(env_seed)
    collector = Collector(Steady(), envs, VectorReplayBuffer(40, 2), seed=seed)
    collector.collect(n_step=40, random=True)
    return column(collector.buffer, "act")


@pytest.mark.parametrize("space", [spaces.Discrete(9, start=-4), spaces.Text(5)])
def test_random_actions_repeat_from_either_seed(space):
    assert all(action in space for action in random_actions(space))
    assert random_actions(space, 1) == random_actions(space, 1) != random_actions(space, 2)
    assert random_actions(space, 1, 5) == random_actions(space, 2, 5) != random_actions(space, 1, 6)


def test_random_actions_come_from_each_envs_own_space():
    def make(start):
        env = Clock(50)
        env.action_space = spaces.Discrete(2, start=start)
        return env

    collector = Collector(Steady(), vector(make, [0, 10]), VectorReplayBuffer(60, 2), seed=0)
    collector.collect(n_step=60, random=True)
    assert [set(ring[:].act) for ring in collector.buffer.buffers] == [{0, 1}, {10, 11}]


class Faulty(Clock):
    """Goes wrong once, at the given step of its second episode, if it is the longer env."""

    def __init__(self, length, step, obs=None, rew=None):
        super().__init__(length)
        self.at, self.obs, self.rew = step, obs, rew

    def strikes(self, value):
        return value is not None and (self.length, self.resets, self.time) == (3, 2, self.at)

    def observe(self):
        return np.array(self.obs, np.float32) if self.strikes(self.obs) else super().observe()

    def pay(self):
        return self.rew if self.strikes(self.rew) else super().pay()


@EVERY_KIND
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"step": 2, "rew": np.nan}, "reward nan at step 2"),
        ({"step": 3, "rew": -np.inf}, "reward -inf at step 3"),
        ({"step": 0, "obs": [np.inf]}, r"obs\[0\] inf at step 0 of its episode, on reset"),
        ({"step": 1, "obs": [np.nan]}, r"obs\[0\] nan at step 1"),
        ({"step": 3, "obs": [np.nan]}, r"obs\[0\] nan at step 3"),
    ],
)
def test_non_finite_value_is_named_and_never_stored(build, fault, words):
    collector = Collector(Strict(), build(Faulty, [2, 3], **fault), VectorReplayBuffer(60, 2))
    with pytest.raises(NonFiniteError, match=f"env 1 returned {words}"):
        collector.collect(n_step=20)
    assert collector.collect_step == len(collector.buffer)
    assert collector.collect(n_episode=2).returns.tolist() == [3, 6]
    batch = collector.buffer[:]
    assert (batch.obs_next == batch.obs + 1).all() and (batch.rew == batch.obs_next[:, 0]).all()
    assert (batch.obs[1:, 0] == 0).tolist() == batch.done[:-1].tolist()


@pytest.mark.parametrize("lengths", [[3], [2, 3]])
@pytest.mark.parametrize("step", [0, 2])
def test_observation_of_another_shape_names_the_env_and_both_shapes(lengths, step):
    envs = vector(Faulty, lengths, step=step, obs=[[1.0]])
    words = rf"env {len(lengths) - 1} returned obs of shape \(1, 1\) .* \(1,\) at step {step}"
    with pytest.raises(ValueError, match=words):
        Collector(Strict(), envs, VectorReplayBuffer(60, 2)).collect(n_step=20)


def test_custom_policy_may_read_non_finite_observations():
    collector = Collector(Steady(), Faulty(3, step=1, obs=[np.inf]), ReplayBuffer(6))
    collector.collect(n_step=6)
    assert column(collector.buffer, "obs") == [0, 1, 2, 0, np.inf, 2]
