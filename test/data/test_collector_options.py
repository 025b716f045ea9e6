"""Reward clipping, horizons, whole episodes, extra columns, hooks and `preprocess_fn`."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.data import (
    AsyncCollector,
    Batch,
    Collector,
    ReplayBuffer,
    VectorReplayBuffer,
    compute_episodic_return,
)
from rlkit.errors import NonFiniteError
from test.data.corridor import Clock, Steady, Walker, column, self_resetting, vector

EVERY_KIND = pytest.mark.parametrize("build", [vector, self_resetting])


def collector_for(env, **options):
    return Collector(Steady(), env, VectorReplayBuffer(200, 2), **options)


@pytest.mark.parametrize(
    ("clip", "stored"), [("sign", [-1, 0, 1, 1]), ((-2, 7), [-2, 0, 5, 7]), (None, [-5, 0, 5, 10])]
)
def test_clipped_rewards_are_stored_and_unclipped_returns_reported(clip, stored):
    class Swinging(Clock):
        def pay(self):
            return 5 * (self.time - 2)

    collector = collector_for(Swinging(4), clip_rewards=clip)
    assert collector.collect(n_episode=1).returns.tolist() == [10]
    assert column(collector.buffer, "rew") == stored


@EVERY_KIND
def test_hard_horizon_truncates_and_resets(build):
    collector = collector_for(build(Clock, [3, 10]), horizon=3)
    stats = collector.collect(n_episode=4, equal_share=True)
    assert stats.returns.tolist() == [6] * 4
    assert column(collector.buffer, "obs_next") == [1, 2, 3] * 4
    assert column(collector.buffer, "terminated") == [0, 0, 1] * 2 + [0] * 6
    assert column(collector.buffer, "truncated") == [0] * 6 + [0, 0, 1] * 2


@EVERY_KIND
def test_soft_horizon_cuts_without_a_reset(build):
    options = {"horizon": 2, "soft_horizon": True, "extra_columns": ["episode_id"]}
    collector = Collector(Walker(), build(Clock, [5]), ReplayBuffer(10), **options)
    assert collector.collect(n_step=6).returns.tolist() == [3, 7, 5]
    assert column(collector.buffer, "obs") == [0, 1, 2, 3, 4, 0]
    assert column(collector.buffer, "truncated") == [0, 1, 0, 1, 0, 0]
    assert column(collector.buffer, "episode_id") == [0, 0, 1, 1, 2, 3]
    assert collector.buffer[:].state[:, 0].tolist() == [0, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(("asked", "given"), [(5, 10), (10, 10), (15, 20)])
def test_whole_episodes_are_packed_until_the_count_is_reached(asked, given):
    collector = collector_for(Clock(10), whole_episodes=True, extra_columns=["step_index"])
    assert collector.collect(n_step=asked).n_collected_steps == given
    assert column(collector.buffer, "step_index") == [*range(10)] * (given // 10)


def test_buffer_size_for_whole_episodes_is_just_enough():
    class Uneven(Clock):
        def step(self, action):
            self.length = 3 if self.resets == 1 else 99
            return super().step(action)

    def make(length):
        return gymnasium.wrappers.TimeLimit(Uneven(length), 6)

    collector = Collector(Steady(), vector(make, [0, 0]), whole_episodes=True)
    assert collector.buffer_size_for(8) == 18
    collector.buffer = VectorReplayBuffer(18, 2)
    assert collector.collect(n_step=8).lens.tolist() == [3, 3, 6, 6]
    collector.buffer = VectorReplayBuffer(10, 2)
    with pytest.raises(ValueError, match=r"env 0 has filled its 5 slots.*buffer_size_for\(8\)"):
        collector.collect(n_step=8)
    assert column(collector.buffer, "obs") == [0, 1, 2, 3, 4] * 2


def test_buffer_size_for_needs_a_limit_only_with_whole_episodes():
    envs = vector(Clock, [3, 3])
    assert Collector(Steady(), envs).buffer_size_for(7) == 8
    assert Collector(Steady(), envs, whole_episodes=True, horizon=5).buffer_size_for(7) == 16
    with pytest.raises(ValueError, match="Set `horizon`"):
        Collector(Steady(), envs, whole_episodes=True).buffer_size_for(7)


def test_buffer_size_for_allows_for_envs_that_cannot_pause():
    collector = Collector(Steady(), self_resetting(Clock, [1, 1, 99]))
    collector.buffer = VectorReplayBuffer(collector.buffer_size_for(30), 3)
    assert collector.collect(n_step=30).n_collected_steps == len(collector.buffer) == 31


@EVERY_KIND
def test_extra_columns(build):
    names = ["episode_id", "step_index", "prev_act", "prev_rew"]
    collector = collector_for(build(Clock, [2, 3]), extra_columns=names)
    collector.collect(n_episode=3, equal_share=True)
    assert column(collector.buffer, "episode_id") == [0, 0, 2, 2, 1, 1, 1]
    assert column(collector.buffer, "step_index") == [0, 1, 0, 1, 0, 1, 2]
    assert column(collector.buffer, "prev_act") == [0, 1, 0, 1, 0, 1, 1]
    assert column(collector.buffer, "prev_rew") == [0, 1, 0, 1, 0, 1, 2]
    plain = collector_for(Clock(2), extra_columns=["prev_rew"])
    plain.collect(n_step=2)
    assert [name for name in names if plain.buffer.has(name)] == ["prev_rew"]


class Tutorial(Clock):
    """The longer env keeps its third step out of training, and otherwise says nothing."""

    def describe(self):
        return {"training_enabled": False} if (self.length, self.time) == (5, 3) else {}


@EVERY_KIND
@pytest.mark.parametrize(
    "hooks", [None, SimpleNamespace(on_trajectory=lambda episode, batch: None)]
)
def test_disabled_step_is_left_out_and_returns_stop_at_the_gap(build, hooks):
    collector = collector_for(build(Tutorial, [4, 5]), hooks=hooks)
    stats = collector.collect(n_episode=2)
    assert (stats.n_collected_steps, stats.returns.tolist()) == (9, [10, 15])
    batch, slots = collector.buffer.sample(0)
    assert batch.rew.tolist() == [1, 2, 3, 4, 1, 2, 4, 5]
    assert batch.truncated.tolist() == [0, 0, 0, 0, 0, 1, 0, 0]
    returns, _ = compute_episodic_return(batch, collector.buffer, slots, gamma=1, gae_lambda=1)
    assert returns.tolist() == [10, 9, 7, 4, 3, 2, 9, 5]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"clip_rewards": True}, ValueError),
        ({"clip_rewards": (1, -1)}, ValueError),
        ({"clip_rewards": (0, np.nan)}, ValueError),
        ({"horizon": 0}, ValueError),
        ({"horizon": 2.5}, TypeError),
        ({"soft_horizon": True}, ValueError),
        ({"whole_episodes": "yes"}, TypeError),
        ({"extra_columns": ["t"]}, ValueError),
        ({"preprocess_fn": 3}, TypeError),
        ({"hooks": print}, TypeError),
        ({"hooks": {"on_episode_end": print}}, TypeError),
        ({"hooks": SimpleNamespace(on_episode_end=3)}, TypeError),
        ({"hooks": SimpleNamespace(on_episode_ends=print)}, TypeError),
    ],
)
def test_bad_option_is_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        collector_for(Clock(3), **options)


class Diary:
    def __init__(self):
        self.events = []

    def on_episode_start(self, episode):
        self.events.append(("start", episode.id, episode.length, episode.obs[0]))
        episode.data["seen"] = []

    def on_episode_step(self, episode):
        self.events.append(("step", episode.id, episode.length, episode.act, episode.rew))
        episode.data["seen"].append(episode.obs[0])

    def on_episode_end(self, episode):
        self.events.append(("end", episode.id, episode.total_reward, episode.info["env_id"]))
        episode.metrics["furthest"] = max(episode.data["seen"])

    def on_sample_end(self, stats):
        self.events.append(("sample", stats.n_collected_steps))


@EVERY_KIND
def test_hooks_follow_each_episode_across_calls(build):
    diary = Diary()
    collector = collector_for(build(Clock, [2]), hooks=diary, clip_rewards="sign")
    assert diary.events == []
    assert collector.collect(n_step=1).metrics == {}
    assert collector.collect(n_step=2).metrics["furthest"].tolist() == [2]
    assert diary.events == [
        *[("start", 0, 0, 0), ("step", 0, 1, 1, 1), ("sample", 1)],
        *[("step", 0, 2, 1, 2), ("end", 0, 3, 0)],
        *[("start", 1, 0, 0), ("step", 1, 1, 1, 1), ("sample", 2)],
    ]


def test_one_hook_alone_sees_the_finished_episode():
    def on_episode_end(episode):
        episode.metrics.update(env=episode.env_id, length=episode.length, last=episode.obs[0])

    collector = collector_for(vector(Clock, [3, 2]))
    collector.collect(n_step=2)
    collector.hooks = SimpleNamespace(on_episode_end=on_episode_end, on_episode_step=None)
    metrics = collector.collect(n_episode=2).metrics
    assert {name: values.tolist() for name, values in metrics.items()} == {
        "env": [1, 0],
        "length": [2, 3],
        "last": [2, 3],
    }


def test_metric_that_is_no_number_is_refused():
    hooks = SimpleNamespace(on_episode_end=lambda episode: episode.metrics.update(mood="good"))
    with pytest.raises(TypeError, match=r"metrics\['mood'\]"):
        collector_for(Clock(2), hooks=hooks).collect(n_episode=1)


def edit_in_place(episode, batch):
    batch.rew *= 10
    batch.size = np.full(len(batch), len(batch))


def edit_by_returning(episode, batch):
    return Batch(rew=batch.rew * 10, size=[len(batch)] * len(batch))


@pytest.mark.parametrize("edit", [edit_in_place, edit_by_returning])
def test_each_transition_passes_through_on_trajectory_once(edit):
    collector = collector_for(vector(Clock, [2, 5]), hooks=SimpleNamespace(on_trajectory=edit))
    collector.collect(n_step=6)
    assert len(collector.buffer) == 6
    assert collector.collect(n_step=4).returns.tolist() == [3, 15]
    assert column(collector.buffer, "rew") == [10, 20, 10, 20, 10, 10, 20, 30, 40, 50]
    assert column(collector.buffer, "size") == [2, 2, 1, 1, 1, 3, 3, 3, 2, 2]


@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (lambda batch: batch[:1], ValueError, "for 3 rows"),
        (lambda batch: batch.rew, TypeError, "returned a ndarray"),
        (lambda batch: Batch(terminated=[0, 1, 1]), ValueError, "moved the end"),
        (lambda batch: Batch(done=[0, 0, 0]), ValueError, "moved the end"),
        (lambda batch: Batch(rew=[0, np.nan, 0]), NonFiniteError, "not finite"),
    ],
)
def test_edit_that_would_break_the_buffer_is_refused(edit, error, words):
    hooks = SimpleNamespace(on_trajectory=lambda episode, batch: edit(batch))
    collector = collector_for(Clock(3), hooks=hooks)
    with pytest.raises(error, match=words):
        collector.collect(n_episode=1)
    assert len(collector.buffer) == 0


@EVERY_KIND
def test_preprocess_fn_replaces_what_is_stored_reported_and_acted_on(build):
    def shift(**given):
        assert isinstance(given["info"], Batch)
        calls.add(tuple(sorted(given)))
        if "obs" in given:
            return {"obs": np.tile(given["obs"] + 100, 2)}
        return Batch(
            obs_next=np.tile(given["obs_next"] + 100, 2), rew=-given["rew"], by=given["env_id"]
        )

    calls = set()
    collector = collector_for(build(Clock, [2, 3]), preprocess_fn=shift)
    assert collector.collect(n_episode=4, equal_share=True).returns.tolist() == [-3, -6, -3, -6]
    batch = collector.buffer[:]
    assert batch.obs[:, 1].tolist() == [100, 101] * 2 + [100, 101, 102] * 2
    assert (batch.obs_next == batch.obs + 1).all()
    assert batch.by.tolist() == [0] * 4 + [1] * 6
    assert all(seen.obs.min() >= 100 for seen in collector.policy.seen)
    assert calls == {
        ("env_id", "info", "obs"),
        ("act", "done", "env_id", "info", "obs_next", "policy", "rew"),
    }


def test_preprocess_fn_can_end_an_episode_but_not_prolong_one():
    def end_at_two(obs_next=None, **others):
        return {} if obs_next is None else {"done": obs_next[:, 0] == 2}

    collector = collector_for(vector(Clock, [1, 5]), preprocess_fn=end_at_two)
    collector.collect(n_step=6)
    assert column(collector.buffer, "obs") == [0, 0, 0, 0, 1, 0]
    assert column(collector.buffer, "truncated") == [1, 1, 1, 0, 1, 0]
    assert not collector.buffer.terminated.any()


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    kind=st.sampled_from(["sync", "self-resetting", "async"]),
    horizon=st.none() | st.integers(1, 4),
    flags=st.tuples(*[st.booleans()] * 4),
    calls=st.lists(st.tuples(st.sampled_from("seqr"), st.integers(1, 9)), min_size=1, max_size=6),
)
def test_any_mix_of_options_and_calls_stores_consistent_episodes(
    lengths, kind, horizon, flags, calls
):
    soft, whole, hooked, preprocessed = flags
    options = {"wait_num": 1} if kind == "async" else None
    envs = vector(Clock, lengths, options=options)
    if kind == "self-resetting":
        envs = self_resetting(Clock, lengths)
    collector = (AsyncCollector if kind == "async" else Collector)(
        Walker(),
        envs,
        VectorReplayBuffer(500 * len(lengths), len(lengths)),
        (lambda **given: None) if preprocessed else None,
        horizon=horizon,
        soft_horizon=soft and horizon is not None,
        whole_episodes=whole,
        extra_columns=["episode_id", "step_index", "prev_rew"],
        hooks=SimpleNamespace(on_trajectory=lambda episode, batch: None) if hooked else None,
    )
    reported = []
    for call, count in [("s", 2 * len(lengths)), *calls]:
        if call == "r":
            collector.reset_env()
            continue
        if call == "s":
            stats = collector.collect(n_step=count)
            assert stats.n_collected_steps >= count
            assert not (whole and len(collector.buffer.unfinished_index()))
        else:
            stats = collector.collect(n_episode=count, equal_share=call == "q")
            assert stats.n_collected_episodes == count or kind == "async"
        reported += zip(stats.lens.tolist(), stats.returns.tolist(), strict=True)

    batch = collector.buffer[:]
    assert len(batch) == collector.collect_step
    assert (batch.obs_next == batch.obs + 1).all()
    finished = []
    for episode in np.unique(batch.episode_id):
        steps = batch[batch.episode_id == episode]
        assert steps.step_index.tolist() == steps.state[:, 0].tolist() == [*range(len(steps))]
        assert steps.prev_rew.tolist() == [0, *steps.rew[:-1]]
        assert not steps.done[:-1].any()
        assert (np.diff(steps.obs[:, 0]) == 1).all()
        if steps.terminated[-1] or len(steps) == horizon:
            finished.append((len(steps), steps.rew.sum()))
    assert sorted(finished) == sorted(reported)
    for ring in collector.buffer.buffers:
        if len(ring):
            assert (np.diff(ring[:].episode_id) != 0).tolist() == ring[:].done[:-1].tolist()
