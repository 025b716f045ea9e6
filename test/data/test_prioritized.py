import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.data import PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer, SegmentTree
from test.data.transitions import step, steps


def ranked(**options):
    buffer = PrioritizedReplayBuffer(5, alpha=0.5, beta=1, seed=0, **options)
    for t in range(3):
        buffer.add(step(t))
    buffer.update_weight([0, 1, 2], torch.tensor([[1.0], [-4.0], [16.0]]))
    return buffer


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 20), st.lists(st.tuples(st.integers(0, 19), st.integers(0, 4)), max_size=20))
def test_the_tree_matches_a_plain_array(size, writes):
    tree, array = SegmentTree(size), np.zeros(size)
    for index, value in writes:
        tree[index % size] = array[index % size] = value
        assert tree.minimum() == min(array[array > 0], default=0)
    assert tree[:].tolist() == array.tolist() and len(tree) == size
    for start in range(size):
        for end in (None, -1, *range(start, size + 1)):
            assert tree.reduce(start, end) == array[start:end].sum()
    for value in np.arange(0, array.sum(), 0.5):
        expected = np.flatnonzero((array.cumsum() >= value) & (array > 0))[0]
        assert tree.get_prefix_sum_idx(value) == tree.get_prefix_sum_idx([value])[0] == expected


def test_the_tree_refuses_bad_input():
    tree = SegmentTree(3)
    tree[[0, 1, 1]] = [1, 5, 2]
    for value in (np.nan, np.inf, -1, 1e308):
        with pytest.raises(ValueError):
            tree[[0, 1]] = [7, value]
    with pytest.raises(IndexError):
        tree[3] = 1
    with pytest.raises(ValueError):
        tree.get_prefix_sum_idx(3.0)
    assert (tree[:].tolist(), tree.reduce()) == ([1, 2, 0], 3)


def test_samples_follow_the_priorities():
    buffer = ranked()
    np.testing.assert_allclose(buffer.weight[:], [1, 2, 4, 0, 0], rtol=1e-6)
    counts = np.bincount(buffer.sample_indices(70_000))
    np.testing.assert_allclose(counts, [10_000, 20_000, 40_000], rtol=0.03)


def test_a_new_transition_gets_the_largest_priority_so_far():
    buffer = ranked()
    buffer.update_weight([2], [0.0])
    buffer.add(step())
    assert buffer.weight[3] == pytest.approx(4) and buffer.weight[2] > 0


def test_importance_weights():
    np.testing.assert_allclose(ranked()[[1, 2]].weight, [1, 0.5], rtol=1e-6)
    buffer = ranked(weight_norm=False)
    np.testing.assert_allclose(buffer[[1, 2, 4]].weight, [0.5, 0.25, 0], rtol=1e-6)
    buffer.set_beta(2)
    assert buffer[1].weight == pytest.approx(0.25)
    with pytest.raises(ValueError):
        buffer.set_beta(-1)


@pytest.mark.parametrize("errors", [[9, np.nan], [9, np.inf], [9, -np.inf], [9, 9, 9]])
def test_bad_priorities_leave_the_tree_unchanged(errors):
    buffer = ranked()
    with pytest.raises(ValueError):
        buffer.update_weight([0, 1], errors)
    with pytest.raises(IndexError, match="Slot 4"):
        buffer.update_weight([0, 4], [100, 100])
    buffer.add(step())
    np.testing.assert_allclose(buffer.weight[:], [1, 2, 4, 4, 0], rtol=1e-6)


def test_one_ring_samples_by_its_own_priorities():
    buffer = PrioritizedVectorReplayBuffer(6, 2, alpha=1, beta=1, seed=0)
    buffer.add(steps([0, 10]))
    buffer.add(steps([1, 11]))
    buffer.update_weight([0, 1, 3, 4], [1e9, 1e9, 1, 3])
    batch, slots = buffer.buffers[1].sample(8000)
    np.testing.assert_allclose(np.bincount(slots), [2000, 6000], rtol=0.06)
    np.testing.assert_allclose(batch.weight, np.where(batch.obs == 10, 1, 1 / 3), rtol=1e-6)
