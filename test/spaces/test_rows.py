import numpy as np
import torch

from rlkit.data import Batch
from rlkit.spaces import (
    concatenate,
    has_leaves,
    join_rows,
    leaves_with_paths,
    put_rows,
    take,
    tree_map,
    zero_rows,
)
from rlkit.testing import assert_close

FIRST = np.array([0])


def test_take_reads_positions_masks_and_slices():
    tree = {"a": np.arange(3), "b": (torch.arange(3), None)}
    for index in (np.array([1, 2]), np.array([False, True, True]), slice(1, None)):
        rows = take(tree, index)
        assert rows["a"].tolist() == rows["b"][0].tolist() == [1, 2] and rows["b"][1] is None


def test_tree_map_reads_batches_whose_keys_hide_methods():
    batch = Batch(items=[1, 2], inner=Batch(keys=[3]))
    assert_close(tree_map(np.add, batch, batch), {"items": [2, 4], "inner": {"keys": [6]}})
    assert [path for path, _ in leaves_with_paths({"a": {"b": 1}, "c": 2})] == [("a", "b"), ("c",)]
    assert not has_leaves({"a": {}})


def test_rows_of_a_state_are_replaced_in_a_copy():
    state = Batch(items=torch.ones(2), count=np.ones(2, int))
    zeroed = zero_rows(state, FIRST)
    assert zeroed == Batch(items=torch.tensor([0.0, 1]), count=[0, 1])
    replaced = put_rows(state, FIRST, Batch(count=[0.5], new=[7]), 2)
    assert replaced == Batch(items=torch.tensor([0.0, 1]), count=[0.5, 1], new=[7, 0])
    assert state == Batch(items=torch.ones(2), count=[1, 1])


def test_joining_fills_gaps_with_zeros():
    one = {"a": np.array([1])}
    assert_close(join_rows([one, None, {"b": np.array([2])}]), {"a": [1, 0, 0], "b": [0, 0, 2]})
    assert_close(concatenate([one, one]), {"a": [1, 1]})
