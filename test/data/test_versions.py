"""The files in `version_1` were written once from `samples`. They must never be written again."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from rlkit.data import ReplayBuffer
from rlkit.errors import CheckpointError
from test.data.samples import cached, hindsight, prioritized
from test.data.transitions import goal_reward

FOLDER = Path(__file__).with_name("version_1")


@pytest.mark.parametrize(
    ("make", "ending"),
    [(prioritized, "ckpt"), (prioritized, "hdf5"), (cached, "ckpt"), (hindsight, "ckpt")],
)
def test_a_buffer_of_version_1_loads_whole_and_goes_on(make, ending):
    load = ReplayBuffer.load if ending == "ckpt" else ReplayBuffer.load_hdf5
    objects = {"compute_reward_fn": goal_reward} if make is hindsight else {}
    loaded, buffer = load(FOLDER / f"{make.__name__}.{ending}", **objects), make()
    assert type(loaded) is type(buffer) and vars(loaded).keys() >= vars(buffer).keys()
    assert loaded[:] == buffer[:]
    assert loaded.unfinished_index().tolist() == buffer.unfinished_index().tolist()
    # A loaded buffer goes on with its saved generator: the stream that seed 0 stood for then.
    saved = np.random.default_rng(0)
    buffer._rng = saved.spawn(1)[0] if make is cached else saved
    for each in (loaded, buffer):
        each.cut()
    assert loaded.sample(30)[0] == buffer.sample(30)[0]
    if make is prioritized:
        slots = buffer.sample_indices(0)
        assert loaded.gather_next_obs(slots).tolist() == [2, 3, 4, 5, -2, -3, -4, -5]


@pytest.mark.parametrize(
    ("ending", "module"), [("", "checkpoint.container"), ("_hdf5", "data.buffers.hdf5_files")]
)
def test_a_buffer_of_a_newer_version_is_refused(ending, module, tmp_path, monkeypatch):
    version = import_module(f"rlkit.{module}").VERSION
    with monkeypatch.context() as newer:
        newer.setattr(f"rlkit.{module}.VERSION", version + 1)
        getattr(cached(), f"save{ending}")(tmp_path / "buffer")
    with pytest.raises(CheckpointError, match=rf"version {version + 1}.*{version}\. Upgrade rlkit"):
        getattr(ReplayBuffer, f"load{ending}")(tmp_path / "buffer")
