import tracemalloc

import numpy as np
import pytest

from rlkit import checkpoint
from rlkit.data import (
    Batch,
    CachedReplayBuffer,
    HERReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from rlkit.data.buffers import kernels
from rlkit.data.buffers.store import Store
from rlkit.errors import CheckpointError
from test.data.samples import prioritized
from test.data.transitions import goal_reward, goal_step, step, steps


def test_a_prioritized_vector_buffer_gives_the_same_samples_after_loading(tmp_path):
    buffer = prioritized()
    buffer.save(tmp_path / "buffer")
    loaded = ReplayBuffer.load(tmp_path / "buffer")
    assert type(loaded) is PrioritizedVectorReplayBuffer
    assert len(set(loaded.buffers[2][:].weight)) == 4
    for _ in range(3):
        for ours, theirs in ((buffer, loaded), (buffer.buffers[2], loaded.buffers[2])):
            (batch, slots), (other, other_slots) = ours.sample(20), theirs.sample(20)
            assert batch == other and slots.tolist() == other_slots.tolist()
        rows = steps([7, 8, 9], 1, terminated=[True, False, False], obs_next=[1, 2, 3])
        np.testing.assert_array_equal(buffer.add(rows), loaded.add(rows))
    assert checkpoint.save(buffer) == checkpoint.save(loaded)


@pytest.mark.parametrize(("saved", "present"), [(5, 0), (0, 5), (2, 7)])
def test_restoring_in_place_keeps_views_live(saved, present):
    source, buffer = prioritized(saved), prioritized(present, seed=1)
    ring = buffer.buffers[2]
    checkpoint.read(checkpoint.save({"buffer": source})).restore({"buffer": buffer})
    for each in (source, buffer):
        each.add(steps([7, 8], obs_next=[1, 2], info={"name": ["c", "d"]}), [0, 2])
    assert buffer.sample(9)[0] == source.sample(9)[0] and ring[:] == source.buffers[2][:]


def test_restoring_a_cached_buffer_keeps_the_main_buffer_live():
    source = CachedReplayBuffer(ReplayBuffer(5), 2, 3)
    source.add(steps([1, 2], terminated=[True, False]))
    main = ReplayBuffer(5)
    buffer = CachedReplayBuffer(main, 2, 3)
    checkpoint.read(checkpoint.save(source)).restore(buffer)
    buffer.add(steps([3], terminated=True), [1])
    assert main[:].obs.tolist() == [1, 2, 3]


def test_the_reward_function_is_a_slot(tmp_path):
    buffer, path = HERReplayBuffer(5, lambda *goals: goal_reward(*goals), 3), tmp_path / "buffer"
    buffer.add(goal_step(0))
    buffer.save(path)
    with pytest.raises(CheckpointError, match="compute_reward_fn="):
        ReplayBuffer.load(path)
    loaded = HERReplayBuffer.load(path, compute_reward_fn=goal_reward)
    assert loaded.sample(20)[0] == buffer.sample(20)[0]


def test_loading_something_else_is_refused(tmp_path):
    checkpoint.save(Batch(a=[1]), tmp_path / "batch")
    with pytest.raises(CheckpointError, match="holds a Batch"):
        ReplayBuffer.load(tmp_path / "batch")


def test_live_objects_are_named_in_a_warning(tmp_path):
    buffer = ReplayBuffer(3)
    buffer.add(step(info={"env": object(), "n": 2}))
    with pytest.warns(UserWarning, match=r"info.*env"):
        buffer.save(tmp_path / "buffer")
    assert ReplayBuffer.load(tmp_path / "buffer")[0].info == Batch(env=None, n=2)


def test_unwritten_slots_take_no_room():
    buffer = PrioritizedVectorReplayBuffer(10**6, 4, alpha=1, beta=1, ignore_obs_next=True)
    buffer.add(steps([1, 2, 3, 4], obs_next=[1, 2, 3, 4], info={"name": list("abcd")}))
    assert len(checkpoint.save(buffer)) < 20_000


def test_saving_does_not_copy_the_columns(tmp_path):
    buffer = VectorReplayBuffer(100, 2)
    for _ in range(40):
        buffer.add(steps(np.ones((2, 2**20), np.uint8)))
    tracemalloc.start()
    buffer.save(tmp_path / "buffer")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < buffer.obs.nbytes / 4


def set_cursor(field, value):
    return lambda tree: tree["rings"].__setitem__((2, field), value)


@pytest.mark.parametrize(
    "damage",
    [
        set_cursor(kernels.HEAD, 4),
        set_cursor(kernels.HEAD, -1),
        set_cursor(kernels.LENGTH, 5),
        set_cursor(kernels.START, 9),
        set_cursor(kernels.SIZE, 2**50),
        set_cursor(kernels.EPISODE_START, 0),
        lambda tree: tree.update(rings=tree["rings"][:2]),
        lambda tree: tree.update(rings=tree["rings"].astype(float)),
        lambda tree: tree.update(returns=np.zeros((1, 1))),
        lambda tree: tree.update(stack_num=0),
        lambda tree: tree.update(columns={}),
        lambda tree: tree["columns"].pop("done"),
        lambda tree: tree["columns"].update(done=[np.zeros(3, bool)]),
        lambda tree: tree["columns"].update(done=[np.zeros((8, 2), bool)]),
        lambda tree: tree["columns"].update(rew=[np.zeros(8, np.float32)]),
        lambda tree: tree["finals"].update(row_of=[np.full(8, 99)]),
        lambda tree: tree["finals"].update(columns={"obs_next": np.zeros(1)}),
    ],
)
def test_an_inconsistent_store_is_refused(monkeypatch, damage):
    buffer = prioritized()
    tree = buffer._store._save_state()
    damage(tree)
    monkeypatch.setattr(Store, "_save_state", lambda store: tree)
    data = checkpoint.save(buffer)
    with pytest.raises(CheckpointError, match=r"damaged|stack_num"):
        checkpoint.read(data).build()


@pytest.mark.parametrize(
    ("name", "value"),
    [("_size", 99), ("_ring_count", 7), ("weight", None), ("_max_priority", np.nan), ("_store", 1)],
)
def test_inconsistent_settings_are_refused(name, value):
    buffer = prioritized()
    setattr(buffer, name, value)
    with pytest.raises(CheckpointError):
        checkpoint.read(checkpoint.save(buffer)).build()
