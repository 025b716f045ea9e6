"""What a written dataset keeps, what it hides, and what a failed write says."""

import csv
import datetime
import errno
import os
import stat
from decimal import Decimal

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.offline import read_dataset, record, write_dataset
from rlkit.spaces import object_array
from test.offline.samples import FILES, content, make, spaces_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOON = datetime.datetime(2024, 2, 29, 12, 0, 0, 5, datetime.UTC)
SECRET = "sk-live_x"


def files_of(path):
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


@pytest.mark.parametrize("kind", FILES)
def test_text_nulls_dates_and_decimals_read_back_as_written(kind, tmp_path):
    info = {
        "city": ["Zürich", None, "", " 1,250", "007", "null", 'a "b"\nc', "\ud800"],
        "when": [NOON, NOON.date(), NOON.time(), datetime.timedelta(1, 2), *[None] * 4],
        "price": [Decimal("19.90"), Decimal("-1E+3"), *[Decimal("0.1")] * 6],
        "mixed": [None, 1, 1.0, True, [1, "a"], {"k": NOON}, np.float32(0.1), float("inf")],
    }
    info = {key: object_array(values) for key, values in info.items()}
    info |= {"day": np.arange(8).astype("datetime64[D]"), "motor_1": np.arange(8)}
    info |= {"a.b/c": np.ones((8, 2), np.float16)}
    dataset = make(info=info, mask=np.eye(8, 2, dtype=bool), t=np.arange(8))
    write_dataset(dataset, tmp_path / FILES[kind])
    assert content(read_dataset(tmp_path / FILES[kind], **spaces_of(dataset))) == content(dataset)


def test_no_csv_cell_is_a_formula(tmp_path):
    texts = object_array(["=cmd()", "+a", "-b", "@c"] * 2)
    write_dataset(make(info={"=cmd()": texts}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        assert {row[-1][0] for row in csv.reader(file)} == {"i", '"'}


class Connected(gymnasium.Wrapper):
    def __init__(self, api_key):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.api_key = api_key

    def step(self, action):
        said = {"api_key": self.api_key, "db": {"url": "postgres://ann:hunter22@db/x"}}
        said |= {"calls": [{"password": "hunter22"}], "price": Decimal("0.10"), "day": NOON.date()}
        return *super().step(action)[:4], said


@pytest.fixture(scope="module")
def recorded():
    policy = rlkit.train("ppo", "CartPole-v1", steps=0, capture=False).policy
    return record(policy, lambda: Connected(SECRET), steps=3, num_envs=1)


@pytest.mark.parametrize("kind", FILES)
def test_secrets_in_info_are_not_written(kind, recorded, tmp_path):
    with pytest.warns(
        UserWarning, match=r"secrets in \['info.api_key', 'info.db.url', 'info.calls"
    ):
        write_dataset(recorded, tmp_path / FILES[kind])
    info = read_dataset(tmp_path / FILES[kind]).buffer.info
    assert set(info.api_key) == {"<hidden>"} and set(info.db.url) == {
        "postgres://ann:<hidden>@db/x"
    }
    assert "hunter22" not in repr(info)
    assert repr(info.price[0]) == "Decimal('0.10')" and info.day[0] == NOON.date()
    for file in files_of(tmp_path):
        assert SECRET.encode() not in file.read_bytes() and b"hunter22" not in file.read_bytes()
    assert recorded.buffer.info.api_key[0] == SECRET


@pytest.mark.parametrize("kind", FILES)
def test_a_dataset_that_is_replaced_keeps_its_mode(kind, tmp_path):
    path = tmp_path / FILES[kind]
    write_dataset(make(), path)
    for file in files_of(path):
        file.chmod(0o600)
    write_dataset(make(lengths=(2,)), path, overwrite=True)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files_of(path)} == {0o600}


@pytest.mark.parametrize("kind", FILES)
def test_a_full_disk_names_the_dataset_and_leaves_the_old_one(kind, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / FILES[kind]
    write_dataset(make(), path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Exception, match="No space left") as caught:
        write_dataset(make(lengths=(2,)), path, overwrite=True)
    assert str(path) in str(caught.value) and len(read_dataset(path)) == 8
