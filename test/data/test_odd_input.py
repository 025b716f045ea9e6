"""Arrays and assignments that are legal but unusual are taken at their meaning, or refused."""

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


def test_arrays_that_torch_cannot_share_are_copied():
    swapped = np.array([1, 2], np.dtype(np.float32).newbyteorder())
    field = np.array([(1, 0), (2, 0)], [("x", np.float32), ("y", np.uint8)])["x"]
    assert to_torch(swapped).tolist() == Batch(x=field).to_torch().x.tolist() == [1, 2]


@pytest.mark.parametrize("form", [np.array, torch.tensor, list])
def test_actions_are_scaled_in_any_form(form):
    policy = BasePolicy(Box(0, 4, (2,)), action_scaling=True)
    assert policy.map_action(form([[3.0, 0.0]])).tolist() == [[4, 2]]
    assert policy.map_action_inverse(form([[4.0, 2.0]])).tolist() == [[1, 0]]
