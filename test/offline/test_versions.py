"""The files in `version_1` and `version_2` were written once, and must never be again.

They hold `two_rings()`; those named `sets` hold two episodes of three steps.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from rlkit import DatasetError
from rlkit.data import ReplayBuffer
from rlkit.offline import Dataset, read_dataset, write_dataset
from rlkit.spaces import stack
from test.offline.samples import FILES, content, make, spaces_of, two_rings

FOLDER = Path(__file__).with_name("version_1")
DATASETS = [f"dataset{end}" for end in (".rlkit", ".jsonl", ".npz", ".hdf5", "-v0")]


@pytest.mark.parametrize("name", [*DATASETS, "buffer.ckpt", "buffer.hdf5"])
def test_a_file_of_version_1_reads_whole(name):
    dataset, expected = read_dataset(FOLDER / name, scaled_actions=False), Dataset(two_rings())
    assert dataset.buffer.obs_next[:, 0].tolist() == [2, 3, 4, 5, 6, 7]
    assert dataset.returns.tolist() == [3, 7, 11]
    assert content(dataset) == content(expected)
    assert spaces_of(dataset) == spaces_of(expected)


def test_sets_of_version_1_read_whole_and_their_buffer_takes_more():
    """Only sets of one size could be stored, as plain arrays."""
    buffer = read_dataset(FOLDER / "sets.rlkit").buffer
    assert buffer.obs.seq[:, 0, 0].tolist() == [0, 1, 2] * 2
    assert buffer.obs.one[:3].tolist() == [[0, 2], [1, 2], [0, 2]]
    space = read_dataset(FOLDER / "sets.rlkit").observation_space
    obs = {"seq": np.full((3, 2), 7, "f"), "one": (1, 3), "d": {"a": np.array([2, 0])}}
    rows = dict.fromkeys(("obs", "obs_next"), stack([obs], space))
    rows |= dict.fromkeys(("act", "rew", "terminated", "truncated"), np.zeros(1, int))
    buffer = ReplayBuffer.load(FOLDER / "sets.ckpt")
    buffer.write(rows, np.zeros(1, int))
    assert buffer[:].obs.seq[:, 0, 0].tolist() == [0, 1, 2, 0, 7]
    assert buffer[:].obs.d.a[-2:].tolist() == [[1, 2], [2, 0]]


def test_sets_of_version_2_read_whole():
    obs = read_dataset(FOLDER.with_name("version_2") / "sets.rlkit").buffer.obs
    assert list(obs.jobs) == [(), (0,), (0, 1)] * 2
    assert [graph.nodes.tolist() for graph in obs.graph] == [[0], [0, 1], [0, 1, 2]] * 2
    assert list(obs.text) == ["a", "aa", "aaa"] * 2
    assert [(n, np.sum(value)) for n, value in obs.which] == [(0, 0), (1, 2), (0, 2)] * 2


def test_vector_buffers_of_version_1_load():
    assert ReplayBuffer.load_hdf5(FOLDER / "buffer.hdf5")[:] == two_rings()[:]
    assert ReplayBuffer.load(FOLDER / "buffer.ckpt")[:] == two_rings()[:]


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "csv"])
def test_a_dataset_of_a_newer_version_is_refused(kind, tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr("rlkit.offline.formats.native.VERSION", 3)
        write_dataset(make(), tmp_path / FILES[kind])
    with pytest.raises(DatasetError, match=r"version 3.*version [12]\. Upgrade rlkit"):
        read_dataset(tmp_path / FILES[kind])


def test_a_newer_header_is_not_called_damaged_for_what_it_lacks(tmp_path):
    header = np.frombuffer(json.dumps({"version": 2}).encode(), np.uint8)
    np.savez(tmp_path / "a.npz", rlkit=header)
    with pytest.raises(DatasetError, match="Upgrade rlkit"):
        read_dataset(tmp_path / "a.npz")
