"""The files in `version_1` were written once from `two_rings()`, and must never be again."""

import json
from pathlib import Path

import numpy as np
import pytest

from rlkit import DatasetError
from rlkit.data import ReplayBuffer
from rlkit.offline import Dataset, read_dataset, write_dataset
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


def test_vector_buffers_of_version_1_load():
    assert ReplayBuffer.load_hdf5(FOLDER / "buffer.hdf5")[:] == two_rings()[:]
    assert ReplayBuffer.load(FOLDER / "buffer.ckpt")[:] == two_rings()[:]


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "csv"])
def test_a_dataset_of_a_newer_version_is_refused(kind, tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr("rlkit.offline.formats.native.VERSION", 2)
        write_dataset(make(), tmp_path / FILES[kind])
    with pytest.raises(DatasetError, match=r"version 2.*version 1\. Upgrade rlkit"):
        read_dataset(tmp_path / FILES[kind])


def test_a_newer_header_is_not_called_damaged_for_what_it_lacks(tmp_path):
    header = np.frombuffer(json.dumps({"version": 2}).encode(), np.uint8)
    np.savez(tmp_path / "a.npz", rlkit=header)
    with pytest.raises(DatasetError, match="Upgrade rlkit"):
        read_dataset(tmp_path / "a.npz")
