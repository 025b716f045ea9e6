"""Whatever envs return is stored as a plain loop over `buffer.add` would store it."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import checkpoint
from rlkit.data import (
    Batch,
    CachedReplayBuffer,
    Collector,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from rlkit.data.buffers.store import Store
from rlkit.data.collect.writer import Writer
from rlkit.env import DummyVectorEnv, make_envs
from rlkit.errors import NonFiniteError
from rlkit.policy import PPO, BasePolicy
from rlkit.testing import assert_close

BOX = spaces.Box(-np.inf, np.inf, (2,), np.float32)
RICH = spaces.Dict(x=BOX, k=spaces.Discrete(4, start=1), action_mask=spaces.MultiBinary(3))
SHARED = np.zeros(2, np.float32)


class Drift(gymnasium.Env):
    """Reuses one array, shared by all envs. `show(x, t)` is what it observes and its info."""

    def __init__(self, show, space=BOX, action_space=None, odd=None):
        self.show, self.observation_space, self.odd = show, space, odd
        self.action_space = action_space or spaces.Discrete(3)
        self.steps, self.log = 0, []

    def observe(self):
        SHARED[:] = self.x
        return self.show(SHARED, self.time)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.random(2), 0
        self.last = copy.deepcopy(self.observe()[0])
        return self.observe()

    def step(self, action):
        self.steps, self.time, self.x = self.steps + 1, self.time + 1, self.x + action
        ends, (obs, info) = self.np_random.random(2) < 0.05, self.observe()
        result = [obs, float(self.x[0]), ends[0], ends[1], info]
        if self.odd and self.steps == 9:
            result[self.odd[0]] = self.odd[1]
        self.log.append(copy.deepcopy((self.last, action, *result)))
        self.last = copy.deepcopy(result[0])
        return tuple(result)


def plain(x, t):
    return x, {}


def rich(x, t, dtype=np.int8):
    mask = (np.arange(3) != t % 3).astype(dtype)
    return {"x": x, "k": 1 + t % 4, "action_mask": mask}, {"a": 0.5, "b": t, "c": t > 3}


SHOWS = {
    "plain": (plain, BOX),
    "rich": (rich, RICH),
    "a mask of halves": (lambda x, t: rich(x, t, np.float16), RICH),
    "a list": (lambda x, t: (x.tolist(), {}), BOX),
    "a tuple": (
        lambda x, t: ((x, t % 3), {"late": 1} if t == 4 else {}),
        spaces.Tuple([BOX, spaces.Discrete(3)]),
    ),
    "another dtype on reset": (lambda x, t: (x.astype(float) / 3 if t else x, {}), BOX),
    "keys that come and go": (
        lambda x, t: (x, {"ab"[t % 2]: t, "in": {"x": x}} if t % 5 else {}),
        BOX,
    ),
    "numbers of several types": (lambda x, t: (x, {"n": [1, 0.5, True, np.int8(2)][t % 4]}), BOX),
    "words": (lambda x, t: (x, {"word": "ab"[: t % 3] or None, "t": t}), BOX),
}


def make(num_envs, show=plain, space=BOX, buffer=None, env=(), hooks=None, **settings):
    envs = DummyVectorEnv([lambda: Drift(show, space, **dict(env))] * num_envs)
    envs.seed(0)
    policy = PPO(envs.single_action_space, space, seed=0, hidden=(), capture=False, **settings)
    buffer = VectorReplayBuffer(60 * num_envs, num_envs) if buffer is None else buffer
    return Collector(policy, envs, buffer, hooks=hooks)


def replay_logs(collector, buffer):
    """Adds what the envs say that they returned, row by row."""

    def keyed(obs):
        return {"0": obs[0], "1": obs[1]} if isinstance(obs, tuple) else obs

    for step in zip(*collector.env.get_env_attr("log"), strict=True):
        for env, (obs, act, obs_next, rew, terminated, truncated, info) in enumerate(step):
            ends = {"terminated": terminated, "truncated": truncated}
            row = Batch(obs=keyed(obs), act=act, rew=rew, obs_next=keyed(obs_next), **ends)
            buffer.add(Batch.stack([Batch(row, info={**info, "env_id": env})]), [env])
    return buffer


def assert_same_rows(got, expected):
    got, expected = got[:], dict(expected[:].items())
    assert_close({key: got[key] for key in expected}, expected, atol=0, rtol=0)


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("name", SHOWS)
def test_any_observations_and_infos_are_stored_as_they_were_returned(name, num_envs):
    collector = make(num_envs, *SHOWS[name], VectorReplayBuffer(40 * num_envs, num_envs))
    stats = [collector.collect(steps * num_envs) for steps in (1, 7, 42)]
    expected = replay_logs(collector, VectorReplayBuffer(40 * num_envs, num_envs))
    assert_same_rows(collector.buffer, expected)
    logs = collector.env.get_env_attr("log")
    assert sum(s.n_collected_episodes for s in stats) == sum(any(r[4:6]) for x in logs for r in x)
    if SHOWS[name][1] is RICH:
        batch = collector.buffer[:]
        assert np.array_equal(batch.mask, batch.obs.action_mask)
        assert np.array_equal(batch.mask_next, batch.obs_next.action_mask)
        assert batch.mask[np.arange(len(batch)), batch.act].all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: PrioritizedVectorReplayBuffer(40, 2, alpha=0.5, beta=0.5),
        lambda: VectorReplayBuffer(40, 2, ignore_obs_next=True),
        lambda: VectorReplayBuffer(40, 2, ignore_obs_next=True, save_only_last_obs=True),
        lambda: CachedReplayBuffer(ReplayBuffer(40), 2, 50),
    ],
    ids=["priorities", "no obs_next", "last frames", "cached"],
)
def test_every_kind_of_buffer_gets_what_add_would_give_it(build):
    collector = make(2, buffer=build())
    collector.collect(100)
    got, expected = collector.buffer, replay_logs(collector, build())
    assert_same_rows(got, expected)
    slots = expected.sample_indices(0)
    assert np.array_equal(got.gather_next_obs(slots), expected.gather_next_obs(slots))


@pytest.mark.parametrize("name", ["plain", "rich", "a tuple", "words"])
def test_python_checks_and_writes_only_the_first_steps_of_a_layout(name, monkeypatch):
    collector = make(1, *SHOWS[name])
    collector.collect(60)
    monkeypatch.delattr(Writer, "_check")
    monkeypatch.delattr(Store, "write")
    assert collector.collect(40).n_collected_episodes


class Spoiling(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2)


@pytest.mark.parametrize(
    "settings",
    [
        {"normalize_obs": True, "encoder": Spoiling()},
        {"memory": "gru", "memory_size": 4, "previous_action": True, "previous_reward": True},
        {"frame_stack": 2, "env": {"action_space": spaces.Box(-1, 1, (2,))}},
    ],
)
def test_a_bound_acting_step_decides_as_decide_does(settings):
    bound, unbound = make(3, **settings), make(3, **settings)
    unbound.policy.bind_acting = None
    for collector in (bound, unbound):
        collector.policy.stores_log_prob = True
        collector.collect(60)
        collector.collect(n_episode=2)
        collector.policy.eval()
        collector.collect(9)
    assert_close(bound.buffer[:], unbound.buffer[:], atol=0, rtol=0)
    for (_, ours), (_, theirs) in zip(
        bound.policy.normalizers, unbound.policy.normalizers, strict=True
    ):
        assert ours.waiting() == len(bound.buffer) - 9
        assert np.array_equal(ours.take_pending().mean, theirs.take_pending().mean)


def odd_obs(**changes):
    return 0, {**rich(np.zeros(2, np.float32), 0)[0], **changes}


@pytest.mark.parametrize(
    ("odd", "error", "words"),
    [
        ((1, float("inf")), NonFiniteError, "env 0 returned reward inf"),
        (odd_obs(x=np.array([0, np.nan], np.float32)), NonFiniteError, r"obs.x\[1\] nan"),
        (odd_obs(k=0), ValueError, "obs.k 0, which is not in"),
        (odd_obs(k=5), ValueError, "obs.k 5, which is not in"),
        (odd_obs(action_mask=np.zeros(3, np.int8)), ValueError, "allows no action"),
        (odd_obs(action_mask=np.full(3, 2, np.int8)), ValueError, "holds 2"),
    ],
)
def test_a_fault_among_sound_steps_is_refused_and_not_stored(odd, error, words):
    collector = make(1, rich, RICH, env={"odd": odd})
    with pytest.raises(error, match=words):
        collector.collect(20)
    assert len(collector.buffer) == collector.collect_step == 8


def test_a_hook_may_widen_the_buffer_in_mid_call():
    class Widening:
        def on_episode_end(self, episode):
            buffer.add(Batch(buffer[[0]], act=[0.5], info={f"k{episode.id}": [1]}), [1])

    buffer = VectorReplayBuffer(120, 2)
    collector = make(1, buffer=buffer, hooks=Widening())
    assert collector.collect(50).n_collected_episodes
    log = collector.env.get_env_attr("log")[0]
    assert buffer.buffers[0][:].act.tolist() == [row[1] for row in log]


@pytest.mark.parametrize("before", [0, 10])
def test_a_copy_of_a_collector_writes_to_its_own_buffer(before):
    class Still(BasePolicy):
        def forward(self, batch, state=None):
            return Batch(act=np.ones(len(batch.obs), int))

    collector = Collector(Still(spaces.Discrete(3)), Drift(plain), ReplayBuffer(30))
    if before:
        collector.collect(before)
    twin = copy.deepcopy(collector)
    twin.collect(10)
    assert (len(collector.buffer), len(twin.buffer)) == (before, before + 10)
    collector.collect(10)
    assert_close(collector.buffer[:], twin.buffer[:], atol=0, rtol=0)


def test_a_collector_whose_first_step_raised_can_be_saved_and_go_on():
    collector = make(1)
    show = collector.env.get_env_attr("show")[0]
    collector.env.set_env_attr("show", None)
    with pytest.raises(TypeError):
        collector.collect(5)
    collector.env.set_env_attr("show", show)
    checkpoint.read(checkpoint.save(collector)).restore(collector)
    assert collector.collect(5).n_collected_steps == len(collector.buffer) == 5


def test_a_closed_env_is_refused_after_many_steps():
    collector = make(1)
    collector.collect(30)
    collector.env.close()
    with pytest.raises(ValueError, match="closed"):
        collector.collect(1)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_envs_get_each_steps_action_in_a_dtype_that_torch_lacks(num_envs):
    collector = make(num_envs, env={"action_space": spaces.MultiDiscrete([3, 3], np.uint16)})
    collector.collect(30 * num_envs)
    sent = np.array([row[1] for log in collector.env.get_env_attr("log") for row in log])
    assert sent.dtype == np.uint16 and np.array_equal(sent, collector.buffer[:].act)


def test_an_env_that_runs_out_of_data_raises_its_own_error():
    collector = make(3)
    collector.collect(30)
    collector.env.set_env_attr("step", lambda action: next(iter(())), 1)
    with pytest.raises(StopIteration):
        collector.collect(30)
    assert len(collector.buffer) == 30


@pytest.mark.parametrize("task", ["CartPole-v1", "MiniGrid-Empty-5x5-v0"])
def test_steps_of_a_pool_are_stored_as_preprocess_fn_sees_them(task):
    def collect(preprocess_fn):
        envs = make_envs(f"envpool:{task}", 5, seed=0, env_kwargs={"max_episode_steps": 15})
        policy = BasePolicy(envs.single_action_space, seed=0)
        collector = Collector(policy, envs, VectorReplayBuffer(300, 5), preprocess_fn, seed=0)
        assert collector.collect(300, random=True).n_collected_episodes > 10
        return collector.buffer[:]

    assert_close(collect(None), collect(lambda **_: None), atol=0, rtol=0)


def test_rows_for_some_rings_go_to_those_rings_alone():
    buffer, expected = VectorReplayBuffer(40, 4), [[] for _ in range(4)]
    for time, rings in enumerate([[1, 2]] * 4 + [[3], [0, 1, 2, 3], [2, 1], [0, 2], [2, 3]]):
        values = np.array([10 * time + ring for ring in rings])
        ends = {"terminated": values == 62, "truncated": values < 0}
        slots, returns, *_ = buffer.add(Batch(obs=values, act=values, rew=values, **ends), rings)
        assert slots.tolist() == [10 * ring + len(expected[ring]) for ring in rings]
        assert returns.tolist() == [sum(expected[2]) + 62 if x == 62 else 0 for x in values]
        for ring, value in zip(rings, values.tolist(), strict=True):
            expected[ring].append(value)
    assert [ring[:].obs.tolist() for ring in buffer.buffers] == expected
