"""Whatever happens to a file, reading it gives the right data or an error that names it."""

import base64
import contextlib
import json
import os
import pickle
import random
import re
import zipfile

import lz4.frame
import numpy as np
import pytest

from rlkit import DatasetError
from rlkit.offline import read_dataset, write_dataset
from rlkit.offline.formats import pickled
from test.offline.samples import FILES, NESTED, content, make, spaces_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:overflow")
TRIALS = int(os.environ.get("RLKIT_MUTATIONS", "150"))
WORDS = [b",", b";", b"\n", b'"', b"-", b".", b"[", b"]", b"{", b"e", b"9", b" ", b"NaN", b"null"]
JUNK = [None, True, -1, 1e400, 10**30, "x", "BCJNGA==", [], {}, [[]], [None], [{}], {"a": [1]}]
JUNK += [[1, [2]], [[1, 2]] * 3, [{"a": 1}, 2, 3], ["a", "b", "c"], [0.5] * 3, {"0": {}}]


def mutants(data, words=None):
    rng = random.Random(0)
    for _ in range(TRIALS):
        at = rng.randrange(len(data))
        new = rng.choice(words) if words else bytes([data[at] ^ (1 << rng.randrange(8))])
        yield rng.choice(
            [
                *[data[:at] + new + data[at + 1 :]] * 5,
                data[:at] + new + data[at:],
                data[:at] + data[at + rng.randint(1, 9) :],
                data[:at],
            ]
        )


def readings(file, versions, source=None, **options):
    """Each version that reads, with its dataset."""
    refused = 0
    for data in versions:
        file.write_bytes(data)
        try:
            dataset = read_dataset(source or file, **options)
        except DatasetError as error:
            assert str(source or file) in str(error)
            refused += 1
        else:
            yield data, dataset
    assert refused


@pytest.mark.parametrize("kind", ["rlkit", "gzip", "minari", "hdf5", "npz", "zip", "buffer"])
def test_damage_to_a_format_with_checksums_never_changes_the_data(kind, tmp_path):
    dataset, path = make(info={"x": np.arange(8)}), tmp_path / FILES.get(kind, f"a.{kind}")
    if kind == "buffer":
        dataset.buffer.save_hdf5(path)
    elif kind == "zip":
        write_dataset(dataset, tmp_path / "a.json")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "a.json", "a.json")
    else:
        write_dataset(dataset, path)
    file = path / "data" / "main_data.hdf5" if kind == "minari" else path
    for _, found in readings(file, mutants(file.read_bytes()), path):
        assert content(found) == content(dataset)


def test_damage_to_minaris_metadata_never_changes_the_data(tmp_path):
    dataset, path = make(), tmp_path / "a-v0"
    write_dataset(dataset, path)
    file = path / "data" / "metadata.json"
    for _, found in readings(file, mutants(file.read_bytes(), WORDS), path):
        assert content(found) == content(dataset)


def steps_of(dataset):
    buffer = dataset.buffer
    return sorted(np.c_[buffer.obs, buffer.act, buffer.rew].astype(np.float32).tolist())


@pytest.mark.parametrize("words", [WORDS, None])
def test_an_edited_csv_reads_as_its_text_says(words, tmp_path):
    dataset, file = make(), tmp_path / "a.csv"
    write_dataset(dataset, file)
    versions = mutants(file.read_bytes(), words)
    for data, found in readings(file, versions, **spaces_of(dataset)):
        rows = [
            line.split(",") for line in data.decode("latin1").lower().split("\n") if line.strip()
        ]
        cells = [
            [float(row[n]) for n in (2, 3, 6, 7)] for row in rows if row[2:] and row[2][0] != "o"
        ]
        assert steps_of(found) == sorted(np.float32(cells).tolist())


@pytest.mark.parametrize("words", [WORDS, None])
def test_edited_json_reads_as_its_text_says(words, tmp_path):
    file = tmp_path / "a.jsonl"
    write_dataset(make(), file)
    for data, found in readings(file, mutants(file.read_bytes(), words)):
        text = re.sub(r"\}[\s,]*\{\s*\"", '},{"', data.decode("latin1").lower().strip(", \n"))
        lines = json.loads(f"[{text}]")
        keys = ("obs", "actions", "rewards")
        cells = [np.column_stack([line[key] for key in keys]) for line in lines]
        assert steps_of(found) == sorted(np.concatenate(cells).astype(np.float32).tolist())


@pytest.mark.parametrize("ours", [True, False])
def test_any_value_anywhere_in_a_json_batch_is_read_or_refused(ours, tmp_path):
    file, rng = tmp_path / "a.jsonl", random.Random(0)
    write_dataset(make(NESTED, (3, 3), info={"x": np.arange(6)}), file)
    text = file.read_text()

    def versions():
        for _ in range(2 * TRIALS):
            lines = [json.loads(line) | {"agent_index": [0] * 3} for line in text.splitlines()]
            if not ours:
                del lines[0]["rlkit"]
                lines[1]["dones"] = lines[1].pop(rng.choice(["terminateds", "truncateds"]))
            child = rng.choice(lines)
            while True:
                node = child
                key = rng.choice(list(node) if type(node) is dict else range(len(node)))
                child = node[key]
                if not (child and type(child) in (list, dict)) or rng.random() < 0.4:
                    break
            node[key] = rng.choice(JUNK)
            yield "\n".join(map(json.dumps, lines)).encode()

    for _, found in readings(file, versions()):
        assert len(found) == 6 and np.isfinite(found.buffer.rew).all() and found.summary()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_damaged_pickle_gives_what_it_holds_or_is_refused(protocol):
    values = np.arange(6, dtype=np.uint8).reshape(2, 3)
    for data in mutants(pickle.dumps(values, protocol)):
        text = base64.b64encode(lz4.frame.compress(data)).decode()
        with contextlib.suppress(DatasetError):
            found = pickled.unpack(text, lambda size: None)
            assert found.size == 6 and (found.ravel() != values.ravel()).sum() <= 1
