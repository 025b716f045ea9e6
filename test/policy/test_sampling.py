"""A batch that is drawn in one native call equals the one that NumPy gathers."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlkit.data import Batch
from rlkit.policy import DQN, replay


def fill(buffer, rng, steps, shape, dtype=np.float32):
    for _ in range(steps):
        ids = np.flatnonzero(rng.random(buffer.buffer_num) < 0.8)
        obs, obs_next = (100 * rng.random((2, len(ids), *shape))).astype(dtype)
        ends = {key: rng.random(len(ids)) < 0.1 for key in ("terminated", "truncated")}
        act, rew = rng.integers(2, size=len(ids)), rng.normal(size=len(ids))
        buffer.add(Batch(obs=obs, act=act, rew=rew, obs_next=obs_next, **ends), ids)


def assert_both_ways_agree(policy, buffer, monkeypatch):
    twin = copy.deepcopy(buffer)
    batch, slots = replay.sample_transitions(policy, buffer)
    assert buffer._store.table.reader.applies
    with monkeypatch.context() as patch:
        patch.setattr(replay, "_PLAIN", ())
        expected, expected_slots = replay.sample_transitions(policy, twin)
    np.testing.assert_array_equal(slots, expected_slots)
    np.testing.assert_array_equal(batch.pop("next").obs, expected.pop("next").obs, strict=True)
    assert list(batch.keys()) == list(expected.keys())
    for key, value in expected.items():
        np.testing.assert_array_equal(batch[key], value, strict=True)
    assert buffer._rng.random() == twin._rng.random()


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("envs", "n_step", "shape"), [(1, 1, (4,)), (3, 4, (3, 17)), (5, 2, ())])
def test_native_batch_equals_numpy_s(envs, n_step, shape, prioritized, monkeypatch):
    settings = {"n_step": n_step, "prioritized": prioritized, "buffer_size": 60, "hidden": ()}
    policy = DQN(Discrete(2), Box(0, 100, shape), seed=0, **settings)
    buffer, rng = policy.make_buffer(envs), np.random.default_rng(0)
    # Partly filled, then wrapped round, then with columns that have been widened.
    for steps, dtype in ((4, np.float32), (90, np.float32), (3, np.float64)):
        fill(buffer, rng, steps, shape, dtype)
        assert_both_ways_agree(policy, buffer, monkeypatch)


def test_a_later_batch_leaves_an_earlier_one_alone():
    policy = DQN(Discrete(2), Box(0, 100, (4,)), seed=0, hidden=())
    buffer = policy.make_buffer(1)
    fill(buffer, np.random.default_rng(0), 30, (4,))
    batch, slots = replay.sample_transitions(policy, buffer)
    replay.sample_transitions(policy, buffer)
    np.testing.assert_array_equal(batch.obs, buffer.obs[slots])
    buffer.reset()
    with pytest.raises(ValueError, match="empty buffer"):
        replay.sample_transitions(policy, buffer)


def test_a_central_critic_is_not_left_without_the_global_state():
    policy = DQN(Discrete(2), Box(0, 100, (4,)), seed=0, hidden=())
    buffer = policy.make_buffer(1)
    fill(buffer, np.random.default_rng(0), 30, (4,))
    vars(policy)["central_critic"] = True  # as a subclass would declare it
    with pytest.raises(ValueError, match="global_state"):
        replay.sample_transitions(policy, buffer)


def test_a_loaded_buffer_draws_with_its_own_generator_from_its_own_columns(tmp_path, monkeypatch):
    policy = DQN(Discrete(2), Box(0, 100, (4,)), seed=0, hidden=(), n_step=3)
    buffer, rng = policy.make_buffer(2), np.random.default_rng(0)
    fill(buffer, rng, 30, (4,))
    replay.sample_transitions(policy, buffer)
    buffer.save(tmp_path / "buffer")
    pickled, loaded = pickle.loads(pickle.dumps(buffer)), type(buffer).load(tmp_path / "buffer")
    buffer._rng = np.random.Generator(np.random.MT19937(0))
    for each in (pickled, loaded, buffer):
        fill(each, rng, 30, (4,))
        assert_both_ways_agree(policy, each, monkeypatch)
