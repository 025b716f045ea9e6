"""What collectors store and report, slot by slot."""

import numpy as np
import pytest

from rlkit.data import (
    AsyncCollector,
    Batch,
    CachedReplayBuffer,
    Collector,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from rlkit.env import SubprocVectorEnv
from test.data.corridor import Corridor, Graph, Shapeless, Walker, column, picture, vector

LENGTHS = [2, 3, 4, 5]
RESET_KWARGS = pytest.mark.parametrize("reset_kwargs", [None, {}])


def note_reward(info, rew=None, **others):
    if rew is None:
        return Batch()
    info.rew = rew
    return Batch(info=info)


def laps(*lengths):
    """The positions from which each step of these episodes is taken."""
    return [position for length in lengths for position in range(length)]


def in_rings(rings):
    """A raw column of four rings of 25 slots."""
    return [value for ring in rings for value in [*ring, *[0] * (25 - len(ring))]]


def pictures(positions):
    return np.array([picture(position) for position in positions])


def assert_holds(buffer, rings):
    """The buffer has these positions, ring by ring, with all that follows from them."""
    assert len(buffer) == sum(map(len, rings))
    assert buffer.obs[:, 0].tolist() == in_rings(rings)
    assert buffer[:].obs_next[:, 0].tolist() == [p + 1 for ring in rings for p in ring]
    assert buffer.info["key"].tolist() == in_rings([[1] * len(ring) for ring in rings])
    assert buffer.info["env_id"].tolist() == in_rings([[i] * len(r) for i, r in enumerate(rings)])
    paid = [[p + 1 == n for p in ring] for n, ring in zip(LENGTHS, rings, strict=True)]
    assert buffer.info["rew"].tolist() == buffer.rew.tolist() == in_rings(paid)
    assert all(isinstance(env, Corridor) for env in buffer[:].info["env"])


@RESET_KWARGS
def test_single_env_goes_on_from_steps_to_episodes(reset_kwargs):
    collector = Collector(Walker(), Corridor(2), ReplayBuffer(100), note_reward)
    buffer = collector.buffer
    collector.collect(n_step=3, gym_reset_kwargs=reset_kwargs)
    assert_holds(buffer, [[0, 1, 0], [], [], []])
    collector.collect(n_episode=3, gym_reset_kwargs=reset_kwargs)
    assert_holds(buffer, [laps(2, 2, 2, 2), [], [], []])
    collector.collect(n_step=3, random=True, gym_reset_kwargs=reset_kwargs)
    assert len(buffer) == collector.collect_step == 11


@RESET_KWARGS
def test_worker_envs_each_fill_their_own_ring(reset_kwargs):
    with vector(Corridor, LENGTHS, SubprocVectorEnv) as envs:
        collector = Collector(Walker(), envs, VectorReplayBuffer(100, 4), note_reward)
        collector.collect(n_step=8, gym_reset_kwargs=reset_kwargs)
        assert_holds(collector.buffer, [[0, 1]] * 4)
        collector.collect(n_episode=4, gym_reset_kwargs=reset_kwargs)
        assert_holds(collector.buffer, [laps(2, 2), laps(3), laps(4), laps(5)])
        stats = collector.collect(n_episode=4, random=True, gym_reset_kwargs=reset_kwargs)
        assert stats.returns.tolist() == [1] * 4


@RESET_KWARGS
def test_surplus_envs_stop_lowest_id_first(reset_kwargs):
    envs = vector(Corridor, LENGTHS)
    collector = Collector(Walker(), envs, VectorReplayBuffer(100, 4), note_reward)
    collector.collect(n_episode=7, gym_reset_kwargs=reset_kwargs)
    assert_holds(collector.buffer, [laps(2, 2), laps(3, 3), laps(4, 4), laps(5)])
    collector.reset_env(gym_reset_kwargs=reset_kwargs)
    collector.reset_buffer()
    assert collector.collect(n_episode=8, gym_reset_kwargs=reset_kwargs).n_collected_episodes == 8
    assert_holds(collector.buffer, [laps(2, 2, 2), laps(3, 3), laps(4, 4), laps(5)])
    assert collector.collect(n_episode=4, random=True).n_collected_episodes == 4


def test_fewer_episodes_than_envs_use_the_first_envs():
    collector = Collector(Walker(), vector(Corridor, LENGTHS), VectorReplayBuffer(100, 4))
    assert collector.collect(n_episode=2).lens.tolist() == [2, 3]
    assert column(collector.buffer, "obs") == laps(2, 3)


@pytest.mark.parametrize("buffer", [ReplayBuffer(10), PrioritizedReplayBuffer(10, 0.5, 0.5)])
def test_one_ring_is_refused_for_several_envs(buffer):
    with pytest.raises(TypeError, match=r"VectorReplayBuffer\(total_size=10, buffer_num=4\)"):
        Collector(Walker(), vector(Corridor, LENGTHS), buffer)


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, TypeError),
        ({"n_step": 1, "n_episode": 1}, TypeError),
        ({"n_step": 1.5}, TypeError),
        ({"n_episode": True}, TypeError),
        ({"n_step": 0}, ValueError),
        ({"n_episode": -1}, ValueError),
        ({"n_step": 1, "equal_share": True}, ValueError),
        ({"n_step": 1, "render": "human"}, ValueError),
        ({"n_step": 1, "gym_reset_kwargs": 3}, TypeError),
    ],
)
def test_bad_request_is_refused_and_the_episode_goes_on(kind, arguments, error):
    collector = kind(Walker(), Corridor(5), ReplayBuffer(10))
    collector.collect(n_step=np.int64(2))
    with pytest.raises(error):
        collector.collect(**arguments)
    assert collector.collect(n_episode=1).lens.tolist() == [5]


@pytest.mark.parametrize("kind", ["array", "graph"])
def test_observations_that_do_not_stack_are_stored_as_objects(kind):
    with SubprocVectorEnv([lambda n=n: Shapeless(n, kind) for n in (5, 10, 15, 20)]) as envs:
        collector = Collector(Walker(), envs, VectorReplayBuffer(100, 4))
        assert collector.collect(n_step=6).n_collected_steps == 8
    assert collector.buffer.obs.dtype == object
    stored = collector.buffer.obs[[0, 25, 50, 75]]
    assert [len(o.edges if isinstance(o, Graph) else o) for o in stored] == [5, 10, 15, 20]


def test_ragged_observations_survive_resets_and_pauses():
    envs = vector(lambda nodes: Shapeless(nodes, "array"), [5, 10])
    collector = Collector(Walker(), envs, VectorReplayBuffer(20, 2), horizon=2)
    collector.collect(n_episode=3)
    batch = collector.buffer[:]
    assert [len(o) for o in batch.obs] == [len(o) for o in batch.obs_next] == [5] * 2 + [10] * 4


@RESET_KWARGS
def test_async_collector_keeps_each_env_in_order_across_calls(reset_kwargs):
    with vector(Corridor, LENGTHS, SubprocVectorEnv, {"wait_num": 3}, delay=0.001) as envs:
        collector = AsyncCollector(Walker(), envs, VectorReplayBuffer(240, 4), note_reward)
        written = dict.fromkeys(LENGTHS, 0)
        for count in range(1, 30):
            stats = collector.collect(n_episode=count, gym_reset_kwargs=reset_kwargs)
            assert stats.n_collected_episodes >= count
            for env, length in enumerate(LENGTHS):
                episodes = stats.lens.tolist().count(length)
                slots = (written[length] + np.arange(episodes * length)) % 60
                written[length] += episodes * length
                ring = collector.buffer.buffers[env]
                assert (ring.info.env_id[slots] == env).all()
                assert ring.obs[slots, 0].tolist() == laps(*[length] * episodes)
                assert (ring.obs_next[slots] == ring.obs[slots] + 1).all()
        for count in range(1, 15):
            stats = collector.collect(n_step=count, gym_reset_kwargs=reset_kwargs)
            assert stats.n_collected_steps >= count
            for env, length in enumerate(LENGTHS):
                ring = collector.buffer.buffers[env]
                filled = len(ring)
                assert (ring.info.env_id[:filled] == env).all()
                assert ring.obs[:filled, 0].tolist() == (laps(length) * 30)[:filled]
                assert (ring.obs_next[:filled] == ring.obs[:filled] + 1).all()
                assert (ring.state[:filled] == ring.obs[:filled]).all()


def test_dict_observations_are_stored_by_key():
    single = Collector(Walker(), Corridor(5, "dict"), ReplayBuffer(100), note_reward)
    single.collect(n_step=3)
    single.collect(n_episode=2)
    assert len(single.buffer) == 10
    envs = vector(Corridor, LENGTHS, view="dict")
    envs.seed(666)
    obs, _ = envs.reset()
    assert obs[0]["rand"] != obs[1]["rand"]
    many = Collector(Walker(), envs, VectorReplayBuffer(100, 4), note_reward)
    many.collect(n_step=12)
    stats = many.collect(n_episode=8)
    assert (stats.n_collected_episodes, stats.n_collected_steps) == (8, 21)
    assert np.bincount(stats.lens).tolist() == [0, 0, 2, 2, 2, 2]
    single.buffer.update(many.buffer)
    assert single.buffer[:].obs.index[:, 0].tolist() == laps(5, 5, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5)

    stacked = Collector(Walker(), envs, VectorReplayBuffer(100, 4, stack_num=4), note_reward)
    stacked.collect(n_episode=10)
    assert stacked.buffer.sample(10)[0].obs.index.shape == (10, 4, 1)


def test_vector_rewards_give_vector_returns():
    single = Collector(Walker(), Corridor(5, rewards=4), ReplayBuffer(100), note_reward)
    assert len(single.collect(n_step=3).returns) == 0
    assert single.collect(n_episode=2).returns.tolist() == [[1] * 4] * 2
    envs = vector(Corridor, LENGTHS, rewards=4)
    many = Collector(Walker(), envs, VectorReplayBuffer(100, 4), note_reward)
    assert many.collect(n_step=12).returns.tolist() == [[1] * 4] * 2
    assert many.collect(n_episode=8).returns.tolist() == [[1] * 4] * 8
    single.buffer.update(many.buffer)
    ends = [p == n - 1 for n in (5, 5, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5) for p in range(n)]
    assert single.buffer[:].done.tolist() == ends
    assert single.buffer[:].rew.tolist() == [[end] * 4 for end in ends]

    stacked = Collector(Walker(), envs, VectorReplayBuffer(100, 4, stack_num=4), note_reward)
    assert stacked.collect(n_episode=10).returns.tolist() == [[1] * 4] * 10
    assert stacked.buffer.sample(10)[0].rew.shape == (10, 4)


def test_images_from_one_env_under_each_way_of_saving_memory():
    env = Corridor(5, "picture")
    full = Collector(Walker(), env, ReplayBuffer(100))
    full.collect(n_step=6)
    full.collect(n_episode=2)
    assert len(full.buffer) == 15
    assert full.buffer.obs_next.shape == (100, 4, 84, 84)
    assert np.array_equal(full.buffer.obs, pictures(laps(5, 5, 5) + [0] * 85))

    lean = Collector(Walker(), env, ReplayBuffer(100, ignore_obs_next=True))
    lean.collect(n_episode=3)
    assert np.array_equal(lean.buffer.obs, full.buffer.obs)
    assert not hasattr(lean.buffer, "obs_next")
    assert np.array_equal(lean.buffer[:].obs_next, pictures([1, 2, 3, 4, 4] * 3))

    buffer = ReplayBuffer(100, ignore_obs_next=True, save_only_last_obs=True)
    Collector(Walker(), env, buffer).collect(n_step=8)
    assert np.array_equal(buffer.obs, pictures(laps(5, 3) + [0] * 92)[:, -1])
    assert np.array_equal(buffer[:].obs_next, pictures([1, 2, 3, 4, 4, 1, 2, 2])[:, -1])


def twelve_steps_then_nine_episodes(buffer):
    collector = Collector(Walker(), vector(Corridor, LENGTHS, view="picture"), buffer)
    assert collector.collect(n_step=12).lens.tolist() == [2, 3]
    stats = collector.collect(n_episode=9)
    assert (stats.n_collected_episodes, stats.n_collected_steps) == (9, 23)
    assert stats.lens.tolist() == [2, 4, 5, 2, 3, 2, 4, 3, 5]
    assert stats.returns.tolist() == [1] * 9


EPISODES = [[2] * 4, [3] * 3, [4] * 2, [5] * 2]


def test_images_from_several_envs():
    buffer = VectorReplayBuffer(100, 4)
    twelve_steps_then_nine_episodes(buffer)
    rings = [laps(*lengths) for lengths in EPISODES]
    assert np.array_equal(buffer.obs, pictures(in_rings(rings)))
    assert np.array_equal(buffer.obs_next, pictures(in_rings([np.add(r, 1) for r in rings])))


def test_single_frames_are_stacked_when_read():
    buffer = VectorReplayBuffer(100, 4, stack_num=4, ignore_obs_next=True, save_only_last_obs=True)
    twelve_steps_then_nine_episodes(buffer)
    assert np.array_equal(buffer.obs, pictures(in_rings([laps(*n) for n in EPISODES]))[:, -1])
    newest = np.array([min(p + 1, n - 1) for ring in EPISODES for n in ring for p in range(n)])
    shown = buffer[:].obs_next
    for age in range(4):
        assert np.array_equal(shown[:, 3 - age], pictures(np.maximum(newest - age, 0))[:, -1])


def test_cached_buffer_gets_episodes_in_order_of_finishing():
    def cached():
        main = ReplayBuffer(100, stack_num=4, ignore_obs_next=True, save_only_last_obs=True)
        return main, CachedReplayBuffer(main, 4, 10)

    main, buffer = cached()
    Collector(Walker(), vector(Corridor, LENGTHS, view="picture"), buffer).collect(n_step=12)
    assert (len(main), len(buffer)) == (5, 12)

    main, buffer = cached()
    twelve_steps_then_nine_episodes(buffer)
    order = [2, 3, 2, 4, 5, 2, 3, 2, 4, 3, 5]
    assert len(main) == len(buffer) == 35
    assert np.array_equal(main.obs[:35], pictures(laps(*order))[:, -1])
    following = [min(p + 1, n - 1) for n in order for p in range(n)]
    assert np.array_equal(main[:].obs_next[:, -1], pictures(following)[:, -1])


def test_statistics_need_no_buffer():
    twelve_steps_then_nine_episodes(None)


def test_statistics_and_totals():
    collector = Collector(Walker(), vector(Corridor, [2, 4]))
    early = collector.collect(n_step=2)
    assert early.returns_stat is None and early.lens_stat is None and early.metrics == {}
    stats = collector.collect(n_episode=2)
    assert stats.lens_stat == (3, 1, 2, 4)
    assert (stats.returns_stat.mean, stats.returns_stat.std) == (1, 0)
    assert stats.collect_speed == pytest.approx(4 / stats.collect_time)
    assert "n_collected_episodes=2" in repr(stats)
    assert early.n_collected_steps == 2 and len(early.lens) == 0
    assert (collector.collect_step, collector.collect_episode) == (6, 2)
    assert collector.collect_time == early.collect_time + stats.collect_time
    collector.reset()
    assert (collector.collect_step, collector.collect_episode, collector.collect_time) == (0, 0, 0)


def test_equal_share_does_not_favour_short_episodes():
    collector = Collector(Walker(), vector(Corridor, [1, 10]))
    assert collector.collect(n_episode=10).lens_stat.mean == 1.9
    stats = collector.collect(n_episode=10, equal_share=True)
    assert stats.lens.tolist() == [1] * 5 + [10] * 5
    assert stats.lens_stat.mean == 5.5
    assert collector.collect(n_episode=3, equal_share=True).lens.tolist() == [1, 1, 10]


def test_reset_in_mid_episode_leaves_a_boundary():
    collector = Collector(Walker(), Corridor(10), ReplayBuffer(10))
    collector.collect(n_step=3)
    collector.reset_env()
    collector.collect(n_step=3)
    assert column(collector.buffer, "obs") == laps(3, 3)
    assert column(collector.buffer, "truncated") == [0, 0, 1, 0, 0, 0]
    assert collector.collect(n_episode=1).lens.tolist() == [10]


def test_envs_left_out_of_an_episode_count_are_cut():
    collector = Collector(Walker(), vector(Corridor, [3, 3]), VectorReplayBuffer(10, 2))
    collector.collect(n_step=4)
    collector.collect(n_episode=1)
    assert column(collector.buffer, "terminated") == [0, 0, 1, 0, 0]
    assert column(collector.buffer, "truncated") == [0, 0, 0, 0, 1]


def test_new_collector_keeps_a_filled_buffer_and_does_not_extend_its_episode():
    buffer = ReplayBuffer(10)
    Collector(Walker(), Corridor(10), buffer).collect(n_step=2)
    second = Collector(Walker(), Corridor(10), buffer)
    assert column(buffer, "done") == [0, 0]
    second.collect(n_step=2)
    assert column(buffer, "obs") == laps(2, 2)
    assert column(buffer, "truncated") == [0, 1, 0, 0]


def test_emptying_the_buffer_keeps_the_open_episode():
    collector = Collector(Walker(), Corridor(5), ReplayBuffer(10))
    collector.collect(n_step=3)
    collector.reset_buffer()
    assert collector.collect(n_step=2).lens.tolist() == [5]
    assert column(collector.buffer, "obs") == [3, 4]


def test_reset_keywords_reach_every_reset_of_the_call():
    collector = Collector(Walker(), Corridor(4), ReplayBuffer(10))
    collector.reset_env({"options": {"start": 1}})
    collector.collect(n_step=6, gym_reset_kwargs={"options": {"start": 2}})
    collector.collect(n_step=2)
    assert column(collector.buffer, "obs") == [1, 2, 3, 2, 3, 2, 3, 0]


def test_render_shows_every_step():
    class Shown(Corridor):
        def render(self):
            frames.append(self.position)

    frames = []
    Collector(Walker(), Shown(2)).collect(n_step=3, render=1e-6)
    assert frames == [1, 2, 1]
