"""The Sampler against a naive walk over the steps that were written."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from gymnasium import spaces

from rlkit import checkpoint
from rlkit.data import (
    AllColumns,
    Batch,
    HERVectorReplayBuffer,
    Inputs,
    Mixture,
    PrioritizedHERVectorReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    Rollout,
    Sampler,
    Sequences,
    Transitions,
    VectorReplayBuffer,
)
from rlkit.data.buffers.gathering import Gatherer
from rlkit.spaces import ActionCodec, ObservationCodec
from test.data.transitions import goal_reward, step

MEMORY = Inputs(state={"memory": ((1,), "float32")})


def observed(at):
    """Each position is visited once. The picture is too large for the native copy."""
    goals = {"achieved_goal": np.array([at]), "desired_goal": np.array([-1])}
    return {**goals, "picture": np.full(1200, at, np.float32), "label": str(at)}


class Log:
    """Fills a buffer with episodes of random length, and remembers what each slot holds."""

    def __init__(self, buffer, steps=60, first=0):
        self.buffer, self.rng, self.rows = buffer, np.random.default_rng(0), {}
        self.positions = first + 1000 * np.arange(buffer.buffer_num)
        self.write(steps)

    def write(self, steps, dtype=int):
        for ring in self.rng.integers(self.buffer.buffer_num, size=steps):
            at, ending = self.positions[ring], self.rng.integers(10)
            row = step(observed(at), -1.0, ending == 0, ending == 1, obs_next=observed(at + 1))
            row |= {"act": dtype(at), "mask": [at % 2 == 0], "mask_next": [at % 2 == 1]}
            row |= {"state": {"memory": np.float32([at])}}
            self.rows[self.buffer.add(Batch([row]), [ring])[0][0]] = row
            self.positions[ring] += 1 + (ending < 2)

    def onwards(self, slot, most):
        """The rows from that slot on, within its episode."""
        by_position = {row["act"]: row for row in self.rows.values()}
        rows = [self.rows[slot]]
        while len(rows) < most and rows[-1]["act"] + 1 in by_position:
            rows.append(by_position[rows[-1]["act"] + 1])
        return rows

    def check(self, batch, slots, n_step):
        """Each row is a transition with the rewards for its own goal, at a discount of 0.5."""
        for row in np.flatnonzero(slots >= 0):
            steps, goal = self.onwards(slots[row], n_step), batch.obs.desired_goal[row, 0]
            first, last = steps[0]["act"], steps[-1]["act"]
            assert batch.act[row] == batch.obs.picture[row, 7] == int(batch.obs.label[row]) == first
            assert batch.next.obs.achieved_goal[row] == batch.next.obs.picture[row, 7] == last + 1
            assert batch.next.obs.desired_goal[row] == goal
            assert (batch.mask[row], batch.next.mask[row]) == (first % 2 == 0, last % 2 == 1)
            rewards = [(each["act"] + 1 == goal) - 1.0 for each in steps]
            assert batch.rew[row] == sum(0.5**k * reward for k, reward in enumerate(rewards))
            assert batch.discount[row] == (not steps[-1]["terminated"]) * 0.5 ** len(steps)


BUFFERS = {
    "plain": lambda: VectorReplayBuffer(45, 3, seed=0),
    "lean": lambda: VectorReplayBuffer(45, 3, ignore_obs_next=True, seed=0),
    "prioritized": lambda: PrioritizedVectorReplayBuffer(45, 3, alpha=1, beta=1, seed=0),
    "hindsight": lambda: HERVectorReplayBuffer(45, 3, goal_reward, 20, seed=0),
    "both": lambda: PrioritizedHERVectorReplayBuffer(
        45, 3, goal_reward, 20, alpha=1, beta=1, seed=0
    ),
}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("n_step", [1, 3])
def test_transitions_follow_their_episodes_as_the_buffer_fills_and_changes(kind, n_step):
    log = Log(BUFFERS[kind](), 0)
    sampler = Sampler(log.buffer, Transitions(32, 0.5, n_step))
    for steps, dtype in ((5, int), (60, int), (3, float)):
        log.write(steps, dtype)
        expected = copy.deepcopy(log.buffer).sample_indices(32)
        batch, slots = sampler.sample()
        sampler.sample()  # It must leave the earlier batch alone.
        assert slots.tolist() == expected.tolist() and batch.act.dtype == dtype
        log.check(batch, slots, n_step)


def test_hindsight_with_priorities_draws_by_priority_and_then_a_later_goal():
    log = Log(BUFFERS["both"]())
    sampler, stored = Sampler(log.buffer, Transitions(2000, 0.5)), log.buffer.sample_indices(0)
    errors = np.where(stored == stored[0], len(stored) - 1.0, 1.0)
    sampler.update_priorities(stored, errors)
    batch, slots = sampler.sample()
    assert np.mean(slots == stored[0]) == pytest.approx(0.5, abs=0.04)
    np.testing.assert_allclose(batch.weight, np.where(slots == stored[0], 1 / errors[0], 1), 1e-5)
    reached = {row["act"] + 1 for row in log.onwards(stored[0], 20)}
    assert set(batch.obs.desired_goal[slots == stored[0], 0]) == {-1, *reached}
    assert np.mean(batch.obs.desired_goal == -1) == pytest.approx(1 / 9, abs=0.03)


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("length", [1, 4, 30])
def test_sequences_start_at_the_drawn_slots_and_mark_steps_past_the_end(kind, length):
    log = Log(BUFFERS[kind]())
    starts = copy.deepcopy(log.buffer).sample_indices(8)
    batch, slots = Sampler(log.buffer, Sequences(8, length, 0.5, 2)).sample()
    log.check(batch, slots, 2)
    assert (batch.valid == (slots >= 0)).all() and (batch.weight == batch.valid).all()
    for number, start in enumerate(starts):
        positions = [row["act"] for row in log.onwards(start, length)]
        assert batch.act[number::8][batch.valid[number::8]].tolist() == positions
        assert len(set(batch.obs.desired_goal[number::8, 0])) == 1


@pytest.mark.parametrize("kind", ["hindsight", "both"])
def test_hindsight_with_memory_gives_a_sequence_and_its_history_one_goal(kind):
    log, spec = Log(BUFFERS[kind]()), Sequences(16, 4, 0.5, 2, burn_in=3, centered=True)
    batch, slots = Sampler(log.buffer, spec, MEMORY).sample()
    log.check(batch, slots, 2)
    goals = batch.obs.desired_goal[:16, 0]
    for view in (batch, batch.history, batch.next.history):
        assert (view.obs.desired_goal.reshape(-1, 16) == goals).all()
        assert (view.state.memory == view.obs.achieved_goal).all()
    for goal, drawn in zip(goals, slots[2 * 16 : 3 * 16], strict=True):
        assert goal in {-1, *(row["act"] + 1 for row in log.onwards(drawn, 20))}
    assert (goals != -1).any() and (log.buffer.obs.desired_goal[slots[slots >= 0]] == -1).all()
    before_next = batch.next.history.obs.achieved_goal[batch.next.position]
    assert (before_next + 1 == batch.next.obs.achieved_goal)[batch.valid].all()


@pytest.mark.parametrize("spec", [Transitions(8, 0.5), Sequences(8, 3, 0.5)])
def test_a_mixture_takes_its_share_from_the_dataset_and_ranks_only_own_rows(spec):
    own, dataset = Log(BUFFERS["prioritized"]()), Log(BUFFERS["plain"](), first=10_000)
    sampler = Sampler(Mixture(own.buffer, dataset.buffer, 0.25), spec)
    batch, slots = sampler.sample()
    own.check(batch, slots, 1)
    assert ((batch.act.reshape(-1, 8) >= 10_000) == (np.arange(8) >= 6)).all()
    assert (slots[batch.act >= 10_000] == -1).all() and (batch.weight[:8] == 1).all()
    sampler.update_priorities(slots, np.full(len(slots), 5.0))
    assert set(np.flatnonzero(own.buffer.weight[:] > 4)) == set(slots) - {-1}


def test_a_rollout_and_all_columns_hold_every_step_once():
    log = Log(BUFFERS["plain"]())
    batch, slots = Sampler(log.buffer, Rollout()).sample()
    assert batch.act.tolist() == sorted(row["act"] for row in log.rows.values())
    assert batch.end.tolist() == [len(log.onwards(slot, 2)) == 1 for slot in slots]
    assert Sampler(log.buffer, AllColumns(0)).sample()[0] == log.buffer[:]


def test_only_declared_parts_are_read_and_a_mask_is_found_among_them():
    buffer = ReplayBuffer(4)
    obs = {"x": 1.0, "action_mask": [0, 1], "extra": "text"}
    buffer.add(step(obs, obs_next=obs | {"action_mask": [1, 0]}))
    space = spaces.Dict(x=spaces.Box(0, 1, ()), action_mask=spaces.MultiBinary(2))
    inputs = Inputs(ObservationCodec(space), ActionCodec(spaces.Discrete(2)))
    batch = Sampler(buffer, Transitions(1), inputs).read([0])
    assert (batch.mask.tolist(), batch.next.mask.tolist()) == ([[False, True]], [[True, False]])
    assert "extra" not in batch.obs


def test_a_subclass_draws_and_reads_in_its_own_way():
    class Scaled(ReplayBuffer):
        def sample_indices(self, batch_size):
            return np.array([1])

        def gather(self, slots, key):
            return 10 * super().gather(slots, key)

    buffer = Scaled(4)
    for obs in range(3):
        buffer.add(step(obs, obs_next=obs + 1))
    assert Sampler(buffer, Transitions(8)).sample()[0].obs.tolist() == [10]


@pytest.mark.parametrize("kind", ["plain", "both"])
def test_copies_and_loaded_buffers_go_on_alike_from_their_own_columns(kind, tmp_path):
    sampler = Sampler(Log(BUFFERS[kind]()).buffer, Sequences(4, 3, burn_in=1), MEMORY)
    batch = sampler.sample()[0]
    with checkpoint.read(checkpoint.save(batch)) as saved:
        assert saved.build() == batch == pickle.loads(pickle.dumps(batch))
    sampler.source.save(tmp_path / "buffer")
    code = {"compute_reward_fn": goal_reward} if kind == "both" else {}
    loaded = Sampler(ReplayBuffer.load(tmp_path / "buffer", **code), sampler.spec, MEMORY)
    others = [loaded, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))]
    expected = sampler.sample()[0]
    sampler.source.act[:] = 0
    assert all(other.sample()[0] == expected for other in others)


def test_a_weak_reference_lasts_as_long_as_the_buffer_and_does_not_keep_it():
    owner, buffer = Inputs, Log(BUFFERS["plain"](), 3).buffer
    sampler, watched = Sampler(buffer, Transitions(2)).weak_reference(owner), weakref.ref(buffer)
    gc.collect(0)
    sampler().sample()
    assert len(pickle.loads(pickle.dumps(buffer))) == 3
    del buffer
    gc.collect()
    assert sampler() is watched() is None


def test_gathering_equals_taking():
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (9,), (16,), (17,), (24,), (2, 3), (8,), (0,), (3, 0), (3000,)]
    columns = {
        f"{shape} {dtype}": rng.integers(2, size=(50, *shape)).astype(dtype)
        for shape in shapes
        for dtype in (bool, np.float16, np.float32, np.int64, object)
    }
    columns["strided"], slots = np.arange(100)[::2], rng.integers(50, size=70)
    for index in (slots, slots[:1], slots[:0], slots - 50, slots[::2]):
        result = Gatherer({"nested": columns, "empty": {}}, len(index))(index)
        for key, column in columns.items():
            np.testing.assert_array_equal(result.nested[key], column[index], strict=True)
            assert result.nested[key].flags.aligned and result.empty == Batch()
    with pytest.raises(IndexError):
        Gatherer({"a": np.zeros(50)}, 70)(slots + 50)


def test_what_cannot_be_sampled_is_refused():
    buffer = Log(BUFFERS["hindsight"](), 5).buffer
    for spec, inputs, message in [
        (Transitions(2), Inputs(previous_reward=True), "hindsight cannot be used with previous_r"),
        (Sequences(2, 2, burn_in=1), Inputs(), "burn_in has no effect"),
        (Rollout(), Inputs(global_state=True), "needs the column global_state"),
    ]:
        with pytest.raises(ValueError, match=message):
            Sampler(buffer, spec, inputs).sample()
    with pytest.raises(ValueError, match="cannot hold a dataset"):
        Sampler(Mixture(buffer, buffer, 0.5), Rollout())
    with pytest.raises(ValueError, match="length must be at least 1"):
        Sequences(2, 0)
    with pytest.raises(IndexError, match="holds no transition"):
        Sampler(buffer, Transitions(2)).read([44])
    buffer.reset()
    for empty in (buffer, ReplayBuffer(3)):
        for spec in (Transitions(2), Sequences(2, 2), Rollout()):
            with pytest.raises(ValueError, match="empty buffer"):
                Sampler(empty, spec).sample()
