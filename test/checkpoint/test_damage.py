import collections
import copy
import io
import pickle
import random
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces

from rlkit import checkpoint
from rlkit.errors import CheckpointError
from test.checkpoint.support import Known, document_of, objects, sign, unpack, with_entry

SMALL = checkpoint.save(Known(a=np.arange(3.0), b=torch.ones(2)), meta={"step": 1})


def test_every_changed_byte_is_noticed():
    for i in range(len(SMALL)):
        for bits in (0x01, 0x20, 0x80):
            data = bytearray(SMALL)
            data[i] ^= bits
            with pytest.raises(CheckpointError):
                checkpoint.read(data)


def test_every_truncation_and_any_addition_is_noticed():
    for size in range(1, len(SMALL)):
        with pytest.raises(CheckpointError, match="truncated"):
            checkpoint.read(SMALL[:size])
    with pytest.raises(CheckpointError, match="altered"):
        checkpoint.read(SMALL + b"\n")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def torch_file():
    file = io.BytesIO()
    torch.save(Trap(), file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (torch_file(), "torch.save"),
        (pickle.dumps(Trap()), "a pickle"),
        (b"version https://git-lfs", "not an rlkit checkpoint.*starts b'version"),
        (safetensors.numpy.save({"a": np.ones(1)}), "safetensors file, but not"),
        (SMALL[:-1], "truncated: it has"),
        (SMALL[:-1] + b"?", "checksum"),
        ((2**62).to_bytes(8, "little") + SMALL[8:], "header claims"),
        (sign({**unpack(SMALL)[0], "version": "3"}, {}, {}), "version 3, from a newer rlkit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_file_and_the_cause(tmp_path, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"model\.pt: .*{cause}"):
        checkpoint.read(tmp_path / "model.pt")


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [2**40], "data_offsets": [0, 2**43]},
        {"shape": [-3]},
        {"shape": [1] * 1000},
        {"shape": "3"},
        {"dtype": "O"},
        {"data_offsets": [8, 32]},
        {"data_offsets": [-24, 0]},
    ],
)
def test_false_sizes_and_offsets_are_refused(entry, little_memory):
    metadata, table, blobs = unpack(SMALL)
    table["state/1"].update(entry)
    with pytest.raises(CheckpointError, match=r"malformed|truncated"):
        checkpoint.read(sign(metadata, table, blobs))


def chain(length, node):
    return [node(["ref", i + 1]) for i in range(length)]


def tuple_space(*inner):
    node = {"kind": "space", "space": "Tuple", "arguments": {}, "generator": None}
    return node | {"pairs": list(enumerate(inner))}


@pytest.mark.parametrize(
    "nodes",
    [
        [],
        [{"kind": "array", "dtype": "<f8", "shape": [2**33]}],
        [{"kind": "array", "dtype": "|O", "shape": [1]}],
        [{"kind": "array", "dtype": "<U0", "shape": [2**33]}],
        [{"kind": "array", "dtype": "(999999,)f8", "shape": [1]}],
        [{"kind": "array", "dtype": "<U2", "shape": [1]}],
        [{"kind": "object_array", "shape": [2**33], "values": []}],
        [{"kind": "tensor", "dtype": "load", "shape": [1], "requires_grad": False}],
        [{"kind": "set", "keys": [["ref", 0]]}],
        [{"kind": "generator", "state": ["ref", 0]}],
        [tuple_space(["ref", 0])],
        [*chain(60, lambda ref: tuple_space(ref, ref)), tuple_space()],
        [*chain(5000, lambda ref: {"kind": "list", "items": [ref]}), {"kind": "set", "keys": []}],
    ],
)
def test_false_documents_are_refused(nodes, little_memory):
    data = with_entry(SMALL, "state/0", b"\xff" * 8)
    with pytest.raises(CheckpointError, match=r"malformed|nested"):
        checkpoint.read(with_entry(data, "state", {"root": ["ref", 0], "nodes": nodes})).build()


@pytest.mark.parametrize("text", [b"[" * 100_000, b"9" * 100_000, b"\xff", b"{}", b"[]"], ids=len)
def test_text_that_is_not_a_document_is_refused(text):
    with pytest.raises(CheckpointError, match="malformed"):
        checkpoint.read(with_entry(SMALL, "meta", text))


def test_generator_position_is_checked_before_numpy_indexes_with_it():
    data = checkpoint.save(np.random.Generator(np.random.MT19937(0)))
    text = unpack(data)[2]["state"].replace(b'["pos",623]', b'["pos",99999999]')
    with pytest.raises(CheckpointError, match="position is out of range"):
        checkpoint.read(with_entry(data, "state", text)).build()


@pytest.mark.parametrize("name", ["this.Zen", "wave.Wave_read", "builtins.eval"])
def test_named_class_is_neither_imported_nor_called(name):
    document = document_of(SMALL)
    document["nodes"][0]["class"] = name
    before = set(sys.modules)
    with pytest.raises(CheckpointError, match="register"):
        checkpoint.read(with_entry(SMALL, "state", document)).build()
    assert set(sys.modules) == before


@pytest.mark.parametrize(
    "name", ["__class__", "__dict__", "forward", "_forward_hooks", "_parameters", "_unsaved"]
)
def test_special_names_and_methods_cannot_be_set(name):
    layer = torch.nn.Identity()
    data = checkpoint.save(layer)
    document = document_of(data)
    document["nodes"][0]["tables"]["attributes"][name] = 1
    with pytest.raises(CheckpointError, match=f"tries to set {name}"):
        checkpoint.read(with_entry(data, "state", document)).restore(layer)
    assert layer(5) == 5


def everything(fill):
    net = torch.nn.Linear(1, 1)
    net.register_buffer("count", torch.tensor(fill))
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(1)).backward()
    optimizer.step()
    return Known(
        net=net,
        optimizer=optimizer,
        part=Known(
            rng=np.random.default_rng(fill),
            space=spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.MultiDiscrete([2])),
            values=[np.full(2, fill), objects(None, "a"), {(1, 2.5)}, np.float32(fill), 2**70],
            recent=collections.deque([fill], 3),
            table=collections.defaultdict(list),
        ),
        act=abs,
    )


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_edited_and_signed_documents_load_or_are_refused_with_nothing_changed():
    data, into, rng = checkpoint.save(everything(1)), everything(2), random.Random(0)
    original, start = document_of(data), checkpoint.read(checkpoint.save(into))
    odd = [None, True, -1, 2**40, 0.5, "", "__class__", [], {}, [[]], ["ref"], ["code", "f", 0]]
    outcomes = collections.Counter()
    before = checkpoint.save(into)
    for _ in range(600):
        document = copy.deepcopy(original)
        (parent, key), (source, other) = rng.sample(list(places(document)), 2)
        choice = rng.randrange(4)
        if choice == 0:
            del parent[key]
        else:
            reference = ["ref", rng.randrange(len(original["nodes"]))]
            parent[key] = copy.deepcopy([rng.choice(odd), source[other], reference][choice - 1])
        try:
            with warnings.catch_warnings(action="ignore"):
                checkpoint.read(with_entry(data, "state", document)).restore(into)
        except CheckpointError:
            outcomes["refused"] += 1
            assert checkpoint.save(into) == before
        else:
            outcomes["loaded"] += 1
            into = everything(2)
            start.restore(into)
            before = checkpoint.save(into)
    assert min(outcomes["refused"], outcomes["loaded"]) > 50
