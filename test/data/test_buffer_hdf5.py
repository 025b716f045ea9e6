import h5py
import numpy as np
import pytest

from rlkit import checkpoint
from rlkit.data import HERReplayBuffer, ReplayBuffer
from rlkit.errors import CheckpointError
from test.data.samples import cached, hindsight, prioritized
from test.data.transitions import goal_reward, steps


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("make", [prioritized, cached, hindsight, lambda: ReplayBuffer(3)])
def test_hdf5_keeps_all_that_a_checkpoint_does(make, compression, tmp_path):
    buffer = make()
    before = checkpoint.save(buffer)
    buffer.save_hdf5(tmp_path / "a.hdf5", compression)
    slots = {"compute_reward_fn": goal_reward} if make is hindsight else {}
    loaded = type(buffer).load_hdf5(tmp_path / "a.hdf5", **slots)
    assert checkpoint.save(loaded) == checkpoint.save(buffer) == before


def test_a_loaded_buffer_goes_on_like_the_saved_one(tmp_path):
    buffer = prioritized(2)
    buffer.save_hdf5(tmp_path / "a.hdf5")
    loaded = ReplayBuffer.load_hdf5(tmp_path / "a.hdf5")
    rows = steps([7, 8, 9], 1, terminated=[True, False, False], obs_next=[1, 2, 3])
    np.testing.assert_array_equal(buffer.add(rows), loaded.add(rows))
    assert buffer.sample(20)[0] == loaded.sample(20)[0]


def test_other_tools_see_the_columns_and_a_misfit_is_refused(tmp_path):
    path = tmp_path / "a.hdf5"
    prioritized(2).save_hdf5(path)
    with pytest.raises(CheckpointError, match="not a HERReplayBuffer"):
        HERReplayBuffer.load_hdf5(path)
    with h5py.File(path, "a") as file:
        assert file["obs"][:].tolist() == [0, 1, 0, -1]
        del file["rew"]
        file["rew"] = np.zeros(3)
    with pytest.raises(CheckpointError, match=r"a\.hdf5: the column 'rew'"):
        ReplayBuffer.load_hdf5(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(CheckpointError, match="cut off"):
        ReplayBuffer.load_hdf5(path)


def test_a_file_too_large_for_memory_is_not_called_damaged(tmp_path, monkeypatch):
    prioritized().save_hdf5(tmp_path / "a.hdf5")
    monkeypatch.setattr("rlkit.data.buffers.hdf5_files.memory_limit", lambda: 100)
    with pytest.raises(CheckpointError, match=r"a\.hdf5: its columns take .* may use 100"):
        ReplayBuffer.load_hdf5(tmp_path / "a.hdf5")
