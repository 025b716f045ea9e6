"""The buffers' kernels and cached plans give what plain NumPy gives."""

import copy
import pickle
import sys

import numba
import numpy as np
import pytest

from rlkit.data import ReplayBuffer, VectorReplayBuffer, jit
from rlkit.data.buffers.segment_tree import SegmentTree
from rlkit.data.buffers.weights import weigh

IDS = np.arange(2)
OBS = np.arange(6, dtype=np.float32).reshape(2, 3)
NO = np.zeros(2, bool)


def rows(**changes):
    flags = {"terminated": NO, "truncated": NO}
    return {"obs": OBS, "act": IDS, "rew": np.ones(2), **flags, "info": {"a": IDS}, **changes}


def practised(size=20):
    buffer = VectorReplayBuffer(size, 2)
    for _ in range(3):
        buffer.write(rows(), IDS)
    return buffer


@pytest.mark.parametrize(
    "obs",
    [
        OBS + 1,
        OBS[::-1],
        np.asfortranarray(OBS),
        OBS.astype(">f4"),
        OBS.astype(np.int32),
        OBS.astype(float) / 3,
        np.broadcast_to(OBS[1], (2, 3)),
        pickle.loads(pickle.dumps(OBS)),
    ],
)
def test_rows_of_any_memory_layout_or_type_are_stored_by_value(obs):
    buffer = practised()
    for _ in range(3):
        slots = buffer.write(rows(obs=obs), IDS)
        assert buffer.obs[slots].tolist() == obs.tolist()


@pytest.mark.parametrize("obs", [OBS[:1], OBS.reshape(3, 2), OBS[:, :, None], {"x": OBS}])
def test_rows_of_another_shape_are_refused_and_change_nothing(obs):
    buffer = practised()
    with pytest.raises(ValueError, match="'obs'"):
        buffer.write(rows(obs=obs), IDS)
    assert len(buffer) == 6


def test_narrower_rewards_are_summed_by_value():
    buffer = practised()
    for time in range(5):
        batch = rows(rew=np.array([2, 3], np.int8), truncated=NO | (time == 4))
        returns = buffer.add(batch, IDS)[1]
    assert returns.tolist() == [13, 18]


@pytest.mark.parametrize("ring", [-1, 2])
def test_a_ring_out_of_range_is_refused_and_changes_nothing(ring):
    buffer = practised()
    with pytest.raises(IndexError, match="out of range"):
        buffer.write(rows(), np.array([0, ring]))
    assert len(buffer) == 6


def test_keys_that_come_and_go_are_stored_and_blanked():
    buffer = practised(size=2)
    for key in "bbbaaabab":
        buffer.write(rows(info={key: IDS + 5}), IDS)
        assert buffer.info[key].tolist() == [5, 6]
        assert buffer.info["a" if key == "b" else "b"].tolist() == [0, 0]


def test_a_view_of_the_column_is_read_before_it_is_overwritten():
    buffer = practised(size=2)
    buffer.write(rows(obs=buffer.obs), IDS[::-1].copy())
    assert buffer.obs.tolist() == OBS[::-1].tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_writes_to_its_own_memory(duplicate):
    buffer = practised()
    other = duplicate(buffer)
    for _ in range(3):
        other.write(rows(), IDS)
    assert (len(buffer), len(other), buffer.rew.sum(), other.rew.sum()) == (6, 12, 6, 12)


def test_a_large_buffer_samples_the_rows_of_its_slots():
    buffer = practised(size=2**16)
    batch, slots = buffer.sample(100)
    assert batch.obs.tolist() == OBS[slots // 2**15].tolist()
    assert batch.info.a.tolist() == (slots // 2**15).tolist()


def test_a_large_buffer_samples_from_columns_that_changed_since_its_last_sample():
    buffer = ReplayBuffer(2**16)
    row = {"obs": 1, "act": 0, "rew": 0, "terminated": False, "truncated": False}
    buffer.add(row)
    buffer.sample(100)
    twin = copy.deepcopy(buffer)
    twin.obs[0] = 7
    assert twin.sample(100)[0].obs.tolist() == [7] * 100
    buffer.add(row | {"obs": 2.5, "info": {"new": 3}})
    for count in (100, 200):
        batch, slots = buffer.sample(count)
        assert batch.obs.tolist() == (1 + 1.5 * slots).tolist()
        assert batch.info.new.tolist() == (3 * slots).tolist()


@pytest.mark.parametrize("beta", [0.0, 0.4, 0.999, 1.0, 8.0, 50.0])
@pytest.mark.parametrize("decades", [0, 1, 29, 300])
def test_weights_equal_powers(beta, decades):
    priorities = 10 ** np.random.default_rng(0).uniform(-decades / 2, decades / 2, 1001)
    for given in (0.0, priorities.min() / 3):
        weights = np.append(priorities, 0.0)
        weigh(weights, given, beta)
        expected = ((given or priorities.min()) / priorities) ** beta
        np.testing.assert_allclose(weights, np.append(expected, 0), rtol=1e-12, atol=1e-300)
        assert given or weights.max() == 1


@pytest.mark.parametrize("size", [1, 2, 5, 16, 33, 64, 100, 5000])
def test_a_descent_equals_a_search_of_running_sums(size):
    values = np.random.default_rng(size).integers(3, size=size)
    values[size // 2] = 1
    tree = SegmentTree(size)
    tree[:] = values
    wanted = np.arange(0, values.sum(), 0.5)
    expected = values.cumsum().searchsorted(np.maximum(wanted, 0.5))
    assert tree.get_prefix_sum_idx(wanted).tolist() == expected.tolist()
    assert tree._find(np.array([1.001]), tree.reduce()).tolist() == [values.nonzero()[0][-1]]


@pytest.mark.parametrize(
    ("module", "terminal", "notices"),
    [("rlkit.x", True, 1), ("rlkit.x", False, 0), ("my", True, 0)],
)
def test_compiling_our_kernels_is_announced_once_in_a_terminal(
    module, terminal, notices, monkeypatch, capsys
):
    def double(x):
        return 2 * x

    double.__module__ = module
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with numba.core.event.install_listener("numba:compile", jit._Notice()):
        monkeypatch.setattr(jit._NOTICE, "given", True)
        kernel = numba.njit(double)
        assert (kernel(1), kernel(0.5)) == (2, 1.0)
    assert capsys.readouterr().err.count("rlkit is compiling") == notices


def test_a_generated_function_of_the_user_still_compiles(monkeypatch):
    monkeypatch.setattr(jit._NOTICE, "given", False)
    double = eval("lambda x: 2 * x", {})  # of no module, as SymPy's are
    assert numba.njit(double)(2) == 4
