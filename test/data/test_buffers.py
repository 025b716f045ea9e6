"""Plain, vector and cached buffers, on values worked out by hand."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

from rlkit.data import (
    Batch,
    CachedReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from rlkit.data.buffers import memory
from rlkit.process.control_groups import group_folders
from rlkit.spaces import object_array
from test.data.transitions import step, steps


def filled(buffer, count, episode=100):
    for t in range(count):
        buffer.add(step(t, rew=1, terminated=t % episode == episode - 1, obs_next=t + 1))
    return buffer


def test_raw_columns_are_full_length_with_fixed_types():
    buffer = ReplayBuffer(3)
    buffer.add(step(torch.ones(2), rew=1, truncated=1, done=False, info={"name": "x", "n": 2}))
    assert buffer.obs.tolist() == [[1, 1], [0, 0], [0, 0]] and buffer.obs.dtype == np.float32
    assert (buffer.rew.dtype, buffer.truncated.dtype) == (np.float64, bool)
    assert buffer.done.tolist() == [True, False, False]
    assert buffer.info.name.tolist() == ["x", None, None] and buffer.info.n.dtype == int
    assert buffer[0].policy == Batch()
    with pytest.raises(AttributeError, match="obs_next"):
        _ = buffer.obs_next
    with pytest.raises(AttributeError):
        buffer.obs = np.zeros(3)


@pytest.mark.parametrize("values", [[0, 0.5], [True, 2], [np.uint8(1), -1], [1, "a"], [1, None]])
def test_a_column_widens(values):
    buffer = ReplayBuffer(3)
    for value in (values[0], values[0], values[0], values[1]):
        buffer.add(step(value))
    assert buffer[:].obs.tolist() == [values[0], *values]


def test_images_widen_only_for_values_that_need_it():
    buffer = ReplayBuffer(4)
    for image in (np.ones((40, 40), np.uint8), np.full((40, 40), 2), np.full((40, 40), 2)):
        buffer.add(step(image))
    assert buffer.obs.dtype == np.uint8
    buffer.add(step(np.full((40, 40), 300)))
    assert buffer.obs[:, 0, 0].tolist() == [1, 2, 2, 300]


def test_keys_may_come_late_and_absent_ones_read_zero():
    buffer = ReplayBuffer(2)
    buffer.add(step(info={}))
    buffer.add(step(score=7, info={"a": {"b": 1}, "env": buffer}))
    assert buffer[:].score.tolist() == [0, 7] and buffer.info.env[1] is buffer
    buffer.add(step(info=None))
    buffer.add(step())
    assert buffer[:].score.tolist() == buffer[:].info.a.b.tolist() == [0, 0]
    assert buffer.info.env.tolist() == [None, None]


@pytest.mark.parametrize("ignore_obs_next", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        {"obs": [1.0]},
        {"obs": {"a": 1}},
        {"obs_next": [1.0]},
        {"act": [1, 2]},
        {"rew": [1, 2]},
        {"rew": "high"},
        {"terminated": [True, False]},
        {"info": {"n": [1, 2]}},
    ],
)
def test_a_refused_write_changes_nothing(fault, ignore_obs_next):
    buffer = ReplayBuffer(1, ignore_obs_next=ignore_obs_next)
    buffer.add(step([1, 2], obs_next=[3, 4], info={"n": 1}))
    before = buffer[:]
    with pytest.raises((ValueError, TypeError), match=next(iter(fault))):
        buffer.add({"new": 1} | step([0.5, 0.5], obs_next=[0.5, 0.5]) | fault)
    assert buffer[:] == before and buffer.obs.dtype == int
    assert buffer.gather_next_obs(np.array([0])).tolist() == [[3, 4]]


def test_ragged_observations_stay_objects_when_some_step_stacks():
    buffer = VectorReplayBuffer(4, 2)
    ragged = object_array([np.ones((1, 2)), np.ones((3, 2))])
    buffer.add(steps(ragged))
    ragged[0][:] = 5
    buffer.write(steps(np.full((1, 3, 2), 2.0)), np.array([1]))
    assert buffer.obs.dtype == object
    assert [obs.sum() for obs in buffer[:].obs] == [2, 6, 12]


def test_collected_info_may_change_shape():
    buffer, ids = ReplayBuffer(4), np.array([0])
    for moves in (np.array([[1, 2]]), np.array([[3]]), {"a": np.array([4])}):
        buffer.write(steps([0], info={"moves": moves, "n": np.array([1])}), ids)
    first, second, third = buffer.info.moves[:3]
    assert (first.tolist(), second.tolist(), third) == ([1, 2], [3], {"a": 4})
    assert buffer.info.n.dtype == int


def test_add_reports_episodes_with_vector_rewards():
    buffer = VectorReplayBuffer(5, 2)
    assert (buffer.maxsize, buffer.buffer_num) == (6, 2)
    buffer.add(steps([0, 0]) | {"rew": [[1, 2], [3, 4]]})
    rows = steps([0, 0], terminated=[True, False]) | {"rew": [[10, 10], [10, 10]]}
    result = [array.tolist() for array in buffer.add(rows, [1, 0])]
    assert result == [[4, 1], [[13, 14], [0, 0]], [2, 0], [3, 0]]


@pytest.mark.parametrize(
    ("ids", "error"),
    [([0, 0], ValueError), ([0], ValueError), ([0, 2], IndexError), ([0.0, 1.0], TypeError)],
)
def test_bad_ids_are_refused(ids, error):
    buffer = VectorReplayBuffer(4, 2)
    with pytest.raises(error):
        buffer.add(steps([1, 2]), ids)
    assert len(buffer) == 0


def test_bad_arguments_are_refused():
    for call in (
        lambda: ReplayBuffer(-1),
        lambda: VectorReplayBuffer(0, 2),
        lambda: PrioritizedReplayBuffer(0, 1, 1),
        lambda: ReplayBuffer(2, stack_num=0),
        lambda: VectorReplayBuffer(4, 0),
        lambda: ReplayBuffer(2).add({"obs": 1}),
        lambda: ReplayBuffer(2).sample(1),
        lambda: ReplayBuffer(2, save_only_last_obs=True).add(step()),
    ):
        with pytest.raises(ValueError):
            call()
    for call in (lambda: ReplayBuffer(2.5), lambda: filled(ReplayBuffer(2), 1)[0.5]):
        with pytest.raises(TypeError):
            call()
    buffer = filled(ReplayBuffer(2), 2)
    for read in (buffer.__getitem__, buffer.prev, buffer.next, buffer.ends):
        with pytest.raises(IndexError):
            read(np.array([2]))


def test_indexing_takes_slots():
    buffer = filled(ReplayBuffer(4), 6)
    assert buffer[:].obs.tolist() == [row.obs for row in buffer] == [2, 3, 4, 5]
    assert (buffer[0].obs, buffer[-1].obs, buffer[1:3].obs.tolist()) == (4, 3, [5, 2])
    assert buffer[[[0], [2]]].obs.tolist() == [[4], [2]]
    assert (buffer.prev(0), buffer.prev(2), buffer.next(3), buffer.next(1)) == (3, 2, 0, 1)
    assert len(buffer.sample(-1)[0]) == 0 and len(buffer.sample_indices(None)) == 4
    assert ReplayBuffer(2).sample(0)[0] == Batch()


def test_sampling_is_uniform_over_uneven_rings_and_seeded():
    def draw(seed):
        buffer = VectorReplayBuffer(20, 4, seed=seed)
        for ring in (0, 2, 2, 2, 2, 3):
            buffer.add(steps([0]), [ring])
        return buffer.sample_indices(30_000)

    slots, counts = np.unique(draw(0), return_counts=True)
    assert slots.tolist() == [0, 10, 11, 12, 13, 15]
    np.testing.assert_allclose(counts, 5000, rtol=0.05)
    assert (draw(0) == draw(0)).all() and (draw(0) != draw(1)).any()


def test_a_ring_is_a_live_view():
    buffer = VectorReplayBuffer(6, 2, seed=0)
    ring = buffer.buffers[1]
    for t in range(4):
        buffer.add(steps([t, 10 + t], info={"env_id": [0, 1]}))
    buffer.add(steps([0.5]), [0])
    assert (len(ring), ring.maxsize, ring.obs.tolist()) == (3, 3, [13, 11, 12])
    assert ring.info.env_id.tolist() == [1, 1, 1] and ring[:].obs.tolist() == [11, 12, 13]
    assert (ring.prev(0), ring.next(2), ring.unfinished_index().tolist()) == (2, 0, [0])
    assert ring.get(0, "obs", stack_num=2).tolist() == [12, 13]
    batch, slots = ring.sample(30)
    assert set(slots) == {0, 1, 2} and (batch.obs == ring.obs[slots]).all()
    merged = ReplayBuffer(5)
    merged.update(ring)
    assert merged[:].obs.tolist() == [11, 12, 13]


def test_stacking_repeats_the_first_frame_and_can_change():
    buffer = ReplayBuffer(9, stack_num=3)
    for t in range(4):
        buffer.add(step(t, terminated=t == 1, info={"t": t}, policy={"t": t}, mask=t))
    batch = buffer[:]
    assert batch.obs.tolist() == [[0, 0, 0], [0, 0, 1], [2, 2, 2], [2, 2, 3]]
    assert batch.info.t.tolist() == batch.policy.t.tolist() == batch.obs.tolist()
    assert (
        batch.mask.tolist() == buffer.gather(np.arange(4), "policy")["t"].tolist() == [0, 1, 2, 3]
    )
    assert buffer[3].obs.tolist() == [2, 2, 3] and buffer[[[1], [3]]].obs.shape == (2, 1, 3)
    buffer.stack_num = 2
    assert buffer.get([1], "obs").tolist() == [[0, 1]] and buffer.get(1, "obs", stack_num=1) == 1
    assert buffer.get(1, "absent", 7) == 7
    with pytest.raises(KeyError):
        buffer.get(1, "absent")


@pytest.mark.parametrize(
    "make", [ReplayBuffer, lambda n, **k: PrioritizedReplayBuffer(n, 1, 1, **k)]
)
def test_sample_avail_samples_only_full_stacks(make):
    buffer = filled(make(200, stack_num=3, sample_avail=True, seed=0), 100, episode=2)
    with pytest.raises(ValueError, match="full stack"):
        buffer.sample(1)
    filled(buffer, 4)
    assert buffer.sample_indices(0).tolist() == [102, 103]
    assert set(buffer.sample_indices(100)) == {102, 103}


@pytest.mark.parametrize("ignore_obs_next", [False, True])
def test_last_frames_rebuild_the_stacks_that_the_env_showed(ignore_obs_next):
    buffer = ReplayBuffer(9, 3, ignore_obs_next, save_only_last_obs=True)
    shown = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    for t in range(3):
        buffer.add(step(shown[t], obs_next=shown[t + 1], truncated=t == 2))
    buffer.add(step([7, 7, 7], obs_next=[7, 7, 8]))
    assert buffer.obs[:4].tolist() == [1, 2, 3, 7] and buffer[:3].obs.tolist() == shown[:3]
    assert buffer.gather_next_obs(np.arange(4)).tolist() == [*shown[1:], [7, 7, 8]]
    assert buffer.gather_next_obs(np.array([[2], [3]])).tolist() == [[shown[3]], [[7, 7, 8]]]


def test_ignored_next_observations_are_shown_from_obs_but_kept_for_learning():
    buffer = ReplayBuffer(9, ignore_obs_next=True)
    buffer.add(step(3, obs_next=4))
    buffer.add(step(4, obs_next=5.5, truncated=True))
    buffer.add(step(0, obs_next=1))
    assert not hasattr(buffer, "obs_next") and not buffer.has("obs_next")
    assert buffer[:].obs_next.tolist() == [4, 4, 0]
    assert buffer.gather_next_obs(np.arange(3)).tolist() == [4, 5.5, 1]
    buffer.add(step(1))
    with pytest.raises(ValueError, match="after slot 3 is unknown"):
        buffer.gather_next_obs(np.array([3]))


def test_final_observations_take_no_more_room_as_the_ring_wraps():
    buffer = filled(ReplayBuffer(10, ignore_obs_next=True), 500, episode=2)
    assert buffer._store.finals.table.size < 20


def test_merging_never_joins_two_episodes():
    source = VectorReplayBuffer(4, 2, stack_num=2)
    source.add(steps([1, 2]))
    buffer = filled(ReplayBuffer(9), 1)
    assert buffer.update(source).tolist() == [1, 2]
    assert buffer[:].obs.tolist() == [0, 1, 2]
    assert buffer[:].truncated.tolist() == [True, True, False] and not source.done.any()
    with pytest.raises(NotImplementedError):
        source.update(buffer)


@pytest.mark.parametrize(("keep", "length"), [(False, 1), (True, 3)])
def test_reset_zeroes_and_may_keep_statistics(keep, length):
    buffer = filled(ReplayBuffer(4), 2)
    buffer.reset(keep_statistics=keep)
    assert len(buffer) == 0 and not buffer.obs_next.any()
    result = buffer.add(step(rew=1, terminated=True))
    assert [array.item() for array in result] == [0, length, length, 0]


def test_from_data_and_set_batch():
    obs, flags = np.arange(3), np.array([False, True, False])
    buffer = ReplayBuffer.from_data(obs, obs, [1, 2, 4], flags, flags & False, flags, obs + 1)
    assert len(buffer) == 3 and buffer.next([0, 1, 2]).tolist() == [1, 1, 2]
    buffer.set_batch(Batch(buffer[:], score=[5, 6, 7]))
    assert buffer[:].score.tolist() == [5, 6, 7]
    assert [array.item() for array in buffer.add(step(9, 1, True))] == [0, 5, 2, 2]
    assert obs.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="3 row"):
        buffer.set_batch(buffer[:2])
    with pytest.raises(ValueError, match="done"):
        ReplayBuffer.from_data(obs, obs, obs, flags, flags, ~flags, obs)


def test_a_copy_has_its_own_data():
    buffer = filled(ReplayBuffer(9), 4)
    twin = filled(copy.deepcopy(buffer), 2)
    assert (twin[:].obs.tolist(), buffer.obs[4:].any()) == ([0, 1, 2, 3, 0, 1], False)


def test_finished_episodes_move_to_the_live_main_buffer_in_env_order():
    main = filled(ReplayBuffer(6, stack_num=2, ignore_obs_next=True), 1, episode=1)
    buffer = CachedReplayBuffer(main, 2, 3)
    assert (buffer.maxsize, buffer.buffer_num, buffer.stack_num) == (12, 2, 2)
    assert buffer.add(steps([10, 20]))[0].tolist() == [6, 9] and len(main) == 1
    result = buffer.add(steps([21, 11], rew=1, terminated=True), [1, 0])
    assert [array.tolist() for array in result] == [[4, 2], [1, 1], [2, 2], [3, 1]]
    assert main.obs.tolist() == [0, 10, 11, 20, 21, 0] and len(buffer) == len(main) == 5
    assert main[:].obs_next[:, -1].tolist() == [0, 11, 11, 21, 21]
    buffer.add(steps([30, 40]))
    assert set(main.sample_indices(200)) == set(range(5)) and buffer.buffers[0] is main
    buffer.reset()
    assert len(main) == 0 and not buffer.obs.any()


def test_a_wrapped_main_buffer_keeps_its_slots():
    main = filled(ReplayBuffer(4, ignore_obs_next=True), 6)
    before = main[:]
    CachedReplayBuffer(main, 2, 3)
    assert main[:] == before and main.obs.tolist() == [4, 5, 2, 3]
    assert main.gather_next_obs(np.arange(4)).tolist() == [5, 6, 3, 4]


def test_an_episode_longer_than_its_cache_is_refused():
    buffer = CachedReplayBuffer(ReplayBuffer(9), 1, 1)
    buffer.add(steps([1]))
    with pytest.raises(ValueError, match="max_episode_length=1"):
        buffer.add(steps([2]))
    assert buffer[:].obs.tolist() == [1]
    with pytest.raises(TypeError):
        CachedReplayBuffer(PrioritizedReplayBuffer(9, 1, 1), 1, 1)


def test_a_buffer_larger_than_memory_is_refused_with_its_size():
    buffer = ReplayBuffer(2**30)
    with pytest.raises(MemoryError, match=r"needs 28,243\.0 GiB"):
        buffer.add(step(np.zeros((4, 84, 84), np.uint8)))
    assert len(buffer) == 0
    with pytest.raises(ValueError, match="GiB"):
        PrioritizedReplayBuffer(10**13, 1, 1)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/jobs", "memory/memory.limit_in_bytes")],
)
def test_a_cgroup_limit_counts_also_when_a_column_widens(tmp_path, monkeypatch, membership, file):
    files = {"proc/self/cgroup": f"2:cpu:/\n{membership}", f"sys/fs/cgroup/{file}": 4 * 2**20}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "group_folders", lambda name: group_folders(name, str(tmp_path)))
    buffer = ReplayBuffer(2**10)
    buffer.add(step(np.ones(2**11, np.uint8)))
    with pytest.raises(MemoryError, match=r"needs 16\.0 MiB, but this process may use 4\.0 MiB"):
        buffer.add(step(np.full(2**11, 0.5)))
    assert len(buffer) == 1


def test_reset_touches_only_what_was_written():
    buffer = VectorReplayBuffer(10**6, 2)
    buffer.add(steps([1, 2]))
    buffer.obs[1000] = 7
    tracemalloc.start()
    buffer.reset()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.flatnonzero(buffer.obs).tolist() == [1000] and peak < 10**5


@pytest.mark.parametrize("slots", [[1, 2], (1, -1), np.int32([1, 2]), [False, True, True]])
def test_learners_read_by_any_index_that_the_buffer_takes(slots):
    buffer = ReplayBuffer(3, stack_num=2)
    for t in range(3):
        buffer.add(Batch(obs=t, act=0, rew=0, terminated=False, truncated=False, obs_next=t + 1))
    assert buffer.gather(slots, "obs").tolist() == [[0, 1], [1, 2]]
    assert buffer.gather_next_obs(slots).tolist() == [[1, 2], [2, 3]]
    assert buffer.windows(slots, 1, 0)[0].tolist() == [[0, 1], [1, 2]]
    with pytest.raises(TypeError, match="must be integers"):
        buffer.windows(np.array([0.5]), 1, 0)
    with pytest.raises(KeyError, match="but no 'reward'"):
        buffer.gather(slots, "reward")


@pytest.mark.parametrize("ids", [None, [0]])
def test_flags_may_be_arrays_of_one_element(ids):
    buffer = ReplayBuffer(4)
    for ends in (False, True):
        step = Batch(obs=1, act=0, rew=2, terminated=np.array([ends]), truncated=[0])
        _, returns, lengths, _ = buffer.add(step if ids is None else Batch([step]), ids)
    assert (returns.tolist(), lengths.tolist()) == ([4], [2])
    assert buffer.done.tolist() == buffer.terminated.tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="one flag per transition"):
        buffer.add(Batch(obs=1, act=0, rew=2, terminated=[0, 1], truncated=0))


@pytest.mark.parametrize("options", [{}, {"sample_avail": True, "ignore_obs_next": True}])
def test_a_cached_buffer_with_an_empty_main_buffer_drops_finished_episodes(options, tmp_path):
    main = ReplayBuffer(0, **options)
    buffer = CachedReplayBuffer(main, 3, 4)
    for time, ends in enumerate([[0, 0, 1], [0, 1, 0], [0, 0, 1]]):
        obs, rew = np.full(3, time), np.ones((3, 2))
        slots, returns, lengths, starts = buffer.add(
            Batch(obs=obs, act=obs, rew=rew, terminated=ends, truncated=[0] * 3, obs_next=obs + 1)
        )
    assert (slots.tolist(), starts.tolist()) == ([2, 4, -1], [0, 4, -1])
    assert (returns.tolist(), lengths.tolist()) == ([[0, 0], [0, 0], [2, 2]], [0, 0, 2])
    buffer.save(tmp_path / "buffer")
    for each in (buffer, CachedReplayBuffer.load(tmp_path / "buffer")):
        slots = each.sample_indices(0)
        assert slots.tolist() == sorted(set(each.sample_indices(99))) == [0, 1, 2, 4]
        assert (each.prev(slots).tolist(), each.next(slots).tolist()) == (
            [0, 0, 1, 4],
            [1, 2, 2, 4],
        )
        assert each.unfinished_index().tolist() == [2, 4]
        assert each.gather_next_obs(slots).tolist() == [1, 2, 3, 3]
    assert len(main) == len(main[:]) == len(main.sample_indices(0)) == 0
    buffer.cut()
    assert len(buffer) == 0
    buffer.reset()


def test_a_buffer_of_size_0_reads_as_empty_and_refuses_transitions():
    buffer, step = ReplayBuffer(0), Batch(obs=1, act=0, rew=2, terminated=0, truncated=0)
    assert len(buffer.sample(0)[1]) == len(buffer.unfinished_index()) == 0
    buffer.reset()
    for write in (lambda: buffer.add(step), lambda: buffer.update(ReplayBuffer(1))):
        with pytest.raises(ValueError, match="has size 0"):
            write()
