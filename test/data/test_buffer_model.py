"""Every kind of buffer against the list model, under random sequences of operations."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit import checkpoint
from rlkit.data import (
    Batch,
    CachedReplayBuffer,
    HERReplayBuffer,
    HERVectorReplayBuffer,
    PrioritizedReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from rlkit.data.batch.conversion import to_columns
from rlkit.data.returns import nstep_window
from test.data.model import Model, is_done
from test.data.transitions import goal_reward

KINDS = ["plain", "vector", "prioritized", "prioritized vector", "cached", "her", "her vector"]
CACHE = 4


def build(kind, size, envs, **options):
    if kind == "cached":
        buffer = CachedReplayBuffer(ReplayBuffer(size, **options), envs, CACHE, seed=0)
        return buffer, Model([size] + [CACHE] * envs, cached=True)
    if "prioritized" in kind:
        classes = PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer
        options |= {"alpha": 0.5, "beta": 0.7}
    elif "her" in kind:
        classes = HERReplayBuffer, HERVectorReplayBuffer
        options |= {"compute_reward_fn": goal_reward, "horizon": 50}
    else:
        classes = ReplayBuffer, VectorReplayBuffer
    if "vector" in kind:
        return classes[1](size * envs, envs, seed=0, **options), Model([size] * envs)
    return classes[0](size, seed=0, **options), Model([size])


class Driver:
    """Applies each operation to a buffer and to its model."""

    def __init__(self, kind, size, envs, rng, numbers, **options):
        self.buffer, self.model = build(kind, size, envs, **options)
        self.kind, self.rng, self.numbers = kind, rng, numbers
        self.largest = 1.0

    def some_ids(self):
        count = self.buffer.buffer_num
        if self.rng.random() < 0.5:
            return list(range(count))
        return self.rng.permutation(count)[: self.rng.integers(1, count + 1)].tolist()

    def transition(self, ring):
        must_end = self.model.cached and len(ring.items) == CACHE - 1
        item = {
            "obs": ring.episode[-1]["obs_next"] if ring.episode else next(self.numbers),
            "obs_next": next(self.numbers),
            "rew": float(self.rng.integers(-3, 4)),
            "terminated": self.rng.random() < 0.15,
            "truncated": self.rng.random() < 0.15 or must_end,
            "priority": self.largest,
        }
        if self.rng.random() < 0.3:
            item["extra"] = [3, 0.5][self.rng.integers(2)]
        return item

    def add(self):
        ids = self.some_ids()
        items = [self.transition(self.model.writable[i]) for i in ids]
        batch = Batch([self.as_row(item) for item in items])
        expected = np.array(self.model.add(items, ids)).T
        if self.rng.random() < 0.5:
            np.testing.assert_array_equal(self.buffer.add(batch, ids), expected)
        else:
            slots = self.buffer.write(to_columns(batch), np.array(ids))
            np.testing.assert_array_equal(slots, expected[0])

    @staticmethod
    def as_row(item):
        row = {key: item[key] for key in ("rew", "terminated", "truncated")}
        for key in ("obs", "obs_next"):
            row[key] = {"achieved_goal": [item[key]], "desired_goal": [-1]}
        info = {"extra": item["extra"]} if "extra" in item else {}
        return row | {"act": item["obs"], "info": info}

    def cut(self):
        ids = self.some_ids()
        self.buffer.cut(ids)
        self.model.cut(ids)

    def reset(self):
        self.buffer.reset()
        self.model.reset()
        self.largest = 1.0

    def merge(self):
        if "vector" in self.kind or self.model.cached:
            return
        ignore = bool(self.rng.integers(2))
        kind = self.rng.choice(KINDS)
        other = Driver(kind, 3, 2, self.rng, self.numbers, ignore_obs_next=ignore)
        for _ in range(self.rng.integers(6)):
            other.add()
        for ring, place in other.model.places():
            ring.items[place]["priority"] = self.largest
        assert self.buffer.update(other.buffer).tolist() == self.model.update(other.model)

    def prioritize(self):
        items = [ring.items[place] for ring, place in self.model.places()][::2]
        if "prioritized" in self.kind:
            errors = self.rng.normal(size=len(items)) * 3
            self.buffer.update_weight([item["slot"] for item in items], errors)
            for item, error in zip(items, errors, strict=True):
                item["priority"] = (abs(error) + np.finfo(np.float32).eps.item()) ** 0.5
                self.largest = max(self.largest, item["priority"])

    def reload(self):
        if self.rng.random() < 0.5:
            self.buffer = pickle.loads(pickle.dumps(self.buffer))
        else:
            slots = {"compute_reward_fn": goal_reward} if self.buffer.relabels else {}
            self.buffer = checkpoint.read(checkpoint.save(self.buffer)).build(**slots)

    def check(self):
        buffer, places = self.buffer, self.model.places()
        items = [ring.items[place] for ring, place in places]
        slots = buffer.sample_indices(0)
        assert slots.tolist() == [item["slot"] for item in items]
        assert len(buffer) == len(items)
        assert [len(view) for view in buffer.buffers] == [len(r.items) for r in self.model.rings]
        newest = [ring.items[-1] for ring in self.model.rings if ring.items]
        assert buffer.unfinished_index().tolist() == [i["slot"] for i in newest if not is_done(i)]
        if items:
            self.check_rows(slots, places, items)
            self.check_time(slots, places)
            self.check_samples(slots, places, items)

    def check_rows(self, slots, places, items):
        buffer, batch, frames = self.buffer, self.buffer[:], self.buffer.stack_num
        for key in ("rew", "terminated", "truncated"):
            assert batch[key].tolist() == [item[key] for item in items]
        assert batch.done.tolist() == [is_done(item) for item in items]
        assert batch.act.tolist() == [item["obs"] for item in items]

        def stacks(key, move=False):
            chosen = [ring.stack(ring.later(p) if move else p, frames) for ring, p in places]
            return [[item.get(key, 0) for item in stack] for stack in chosen]

        def flat(array):
            return array.reshape(len(items), frames).tolist()

        assert flat(batch.obs.achieved_goal) == stacks("obs")
        assert flat(buffer.gather(slots, "obs")["achieved_goal"]) == stacks("obs")
        shown = stacks("obs", move=True) if buffer.ignore_obs_next else stacks("obs_next")
        assert flat(batch.obs_next.achieved_goal) == shown
        true = [[*s[1:], item["obs_next"]] for s, item in zip(stacks("obs"), items, strict=True)]
        assert flat(buffer.gather_next_obs(slots)["achieved_goal"]) == true
        assert flat(batch.info.get("extra", np.zeros((len(items), frames)))) == stacks("extra")

    def check_time(self, slots, places):
        buffer = self.buffer
        assert buffer.prev(slots).tolist() == [r.items[r.earlier(p)]["slot"] for r, p in places]
        assert buffer.next(slots).tolist() == [r.items[r.later(p)]["slot"] for r, p in places]
        assert buffer.ends(slots).tolist() == [ring.later(p) == p for ring, p in places]
        expected = np.array([ring.nstep(place, 0.5, 3) for ring, place in places]).T
        np.testing.assert_array_equal(nstep_window(buffer, slots, 0.5, 3), expected)
        window, valid = buffer.windows(slots, 2, 2)
        for row, (r, p) in enumerate(places):
            around = [r.earlier(r.earlier(p)), r.earlier(p), p, r.later(p), r.later(r.later(p))]
            assert window[:, row].tolist() == [r.items[a]["slot"] for a in around]
            assert valid[:, row].tolist() == [a == p + i - 2 for i, a in enumerate(around)]

    def check_samples(self, slots, places, items):
        batch, drawn = self.buffer.sample(12)
        rows = [slots.tolist().index(slot) for slot in drawn]
        assert batch.act.tolist() == [items[row]["obs"] for row in rows]
        if "prioritized" in self.kind:
            priorities = np.array([item["priority"] for item in items])
            np.testing.assert_allclose(self.buffer.weight[slots], priorities)
            np.testing.assert_allclose(self.buffer.weight.reduce(), priorities.sum())
            weights = (priorities[rows] / priorities.min()) ** -0.7
            np.testing.assert_allclose(self.buffer.get_weight(drawn), weights)
            np.testing.assert_allclose(batch.weight, weights / weights.max())
        if "her" in self.kind:
            assert batch.obs.desired_goal.tolist() == batch.obs_next.desired_goal.tolist()
            for row, goals, rew in zip(rows, batch.obs.desired_goal, batch.rew, strict=True):
                (goal,), (ring, place) = set(goals.flat), places[row]
                reached = [ring.items[place]["obs_next"]]
                while ring.later(place) != place:
                    place += 1
                    reached.append(ring.items[place]["obs_next"])
                assert goal in (-1, *reached)
                assert rew == (items[row]["rew"] if goal == -1 else (goal == reached[0]) - 1)


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    size=st.integers(1, 9),
    envs=st.integers(1, 3),
    stack_num=st.integers(1, 3),
    ignore_obs_next=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_buffer_matches_the_list_model(kind, size, envs, stack_num, ignore_obs_next, seed):
    rng = np.random.default_rng(seed)
    options = {"stack_num": stack_num, "ignore_obs_next": ignore_obs_next}
    driver = Driver(kind, size, envs, rng, itertools.count(1), **options)
    operations = ["add", "cut", "merge", "prioritize", "reset", "reload"]
    for name in rng.choice(operations, 35, p=[0.65, 0.08, 0.1, 0.1, 0.03, 0.04]):
        getattr(driver, name)()
        driver.check()
