"""Arrays and assignments that are legal but unusual are taken at their meaning, or refused."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rlkit.data import Batch, ReplayBuffer, to_torch
from rlkit.policy import BasePolicy


def filled():
    buffer = ReplayBuffer(2)
    for n in (1, 2):
        flags = {"terminated": False, "truncated": False}
        buffer.add(Batch(obs={"x": n}, act=0, rew=n, score=n, **flags))
    return buffer


def test_arithmetic_in_place_changes_a_column():
    buffer = filled()
    buffer.rew *= 2
    buffer.score += 5
    buffer.obs *= 3
    assert buffer[:].rew.tolist() == [2, 4]
    assert buffer[:].score.tolist() == [6, 7]
    assert buffer[:].obs.x.tolist() == [3, 6]


@pytest.mark.parametrize("key", ["rew", "score", "obs"])
def test_no_column_can_be_replaced_or_hidden(key):
    buffer = filled()
    for value in (getattr(buffer, key)[::-1], getattr(buffer, key) * 2):
        with pytest.raises(AttributeError, match=f"buffer.{key}"):
            setattr(buffer, key, value)
    assert buffer[:] == filled()[:]


def with_info():
    buffer = ReplayBuffer(2)
    for n in (1, 2):
        info = {"a": n, "inner": {"b": float(n)}}
        buffer.add(Batch(obs=n, act=0, rew=n, terminated=False, truncated=False, info=info))
    return buffer


@pytest.mark.parametrize("of_ring", [False, True])
@pytest.mark.parametrize(
    ("change", "mend"),
    [
        (lambda b: setattr(b.info, "a", [5, 6]), r"a\[:\] = values"),
        (lambda b: b.info.__setitem__("a", [5, 6]), r"a\[:\] = values"),
        (lambda b: setattr(b.info.inner, "b", [5, 6]), r"b\[:\] = values"),
        (lambda b: setattr(b, "rew", [5, 6]), r"rew\[:\] = values"),
        (lambda b: setattr(b.info, "new", [5, 6]), "add or set_batch"),
        (lambda b: b.info.update(a=[5, 6]), "add and set_batch"),
        (lambda b: b.info.pop("a"), "add and set_batch"),
        (lambda b: delattr(b.info, "a"), "add and set_batch"),
        (lambda b: b.info.cat_(b.info), "add and set_batch"),
        (lambda b: b.info.__itruediv__(2), "add and set_batch"),
    ],
)
def test_a_change_that_would_not_reach_the_buffer_is_refused_with_its_mend(change, mend, of_ring):
    buffer = with_info()
    with pytest.raises((AttributeError, TypeError), match=mend):
        change(buffer.buffers[0] if of_ring else buffer)
    assert buffer[:] == with_info()[:]


def test_a_nested_column_takes_rows_and_its_copy_is_a_plain_batch():
    buffer = with_info()
    buffer.info.a[:] = [5, 6]
    buffer.info.a += 1
    buffer.buffers[0].info.inner *= 2
    buffer.info[0] = {"a": 9, "inner": {"b": 3}}
    assert buffer.info == buffer[:].info == Batch(a=[9, 7], inner={"b": [3, 4]})
    copy = deepcopy(buffer.info)
    copy.inner.b = 0
    assert type(copy) is Batch
    assert buffer.info.inner.b.tolist() == [3, 4]


def test_arrays_that_torch_cannot_share_are_copied():
    swapped = np.array([1, 2], np.dtype(np.float32).newbyteorder())
    field = np.array([(1, 0), (2, 0)], [("x", np.float32), ("y", np.uint8)])["x"]
    assert to_torch(swapped).tolist() == Batch(x=field).to_torch().x.tolist() == [1, 2]


@pytest.mark.parametrize("form", [np.array, torch.tensor, list])
def test_actions_are_scaled_in_any_form(form):
    policy = BasePolicy(Box(0, 4, (2,)), action_scaling=True)
    assert policy.map_action(form([[3.0, 0.0]])).tolist() == [[4, 2]]
    assert policy.map_action_inverse(form([[4.0, 2.0]])).tolist() == [[1, 0]]
