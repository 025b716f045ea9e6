import collections
import dataclasses
import enum
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from rlkit import checkpoint
from rlkit.checkpoint import arrays, classes
from rlkit.errors import CheckpointError
from test.checkpoint.support import Known, Thing, copy_of, exact, load, objects

ARRAYS = hnp.arrays(
    hnp.scalar_dtypes() | hnp.unicode_string_dtypes(max_len=4) | hnp.byte_string_dtypes(max_len=4),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.sets(st.integers() | st.text(max_size=3), max_size=3),
    ARRAYS,
    ARRAYS.map(np.transpose),
    hnp.arrays(hnp.floating_dtypes(endianness="="), ()).map(lambda array: array[()]),
    hnp.arrays(np.float32, hnp.array_shapes(min_dims=0, max_side=3)).map(torch.from_numpy),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(lambda items: collections.deque(items, 7)),
        st.lists(inner, max_size=4).map(lambda items: objects(*items)),
        st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=4),
        st.dictionaries(st.sampled_from("abc"), inner).map(lambda fields: Known(**fields)),
    ),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(TREES, TREES)
def test_any_tree_comes_back_exactly_and_over_any_other(tree, other):
    before = exact(tree)
    loaded = checkpoint.read(checkpoint.save(Known(value=tree), meta=tree))
    receiver = Known(value=other)
    loaded.restore(receiver)
    for result in (tree, loaded.meta, loaded.build(("value",)), receiver.value):
        assert exact(result) == before


@pytest.mark.parametrize(
    "value",
    [
        [-(10**5000), 2**63, -0.0, 5e-324, float("-inf"), -float("nan"), 1 + 2j, range(1, 9, 2)],
        ["\ud83d\ude00 \x00 é", b"\xff" * 1000, Path("runs/a"), frozenset({(1, "a")})],
        [["ref", 0], ("tuple",), {"kind": "list"}, {1: "int", "1": "str", (1, 2): 0, None: 1}],
        [np.str_("ab"), np.bool_(True), np.uint64(2**64 - 1), np.datetime64("2020-01-01")],
        [np.dtype(">i2"), np.dtype(object), np.float32, np.int64, int, torch.bfloat16],
        [torch.device("cpu"), torch.Size([2, 3])],
        [np.arange(24).reshape(2, 3, 4)[::-1, 1:, ::2], np.broadcast_to(np.arange(3), (2, 3))],
        [np.empty((0, 2), object), np.array("a", object), np.array([[1, None], ["a", 2.5]]).T],
        [torch.arange(6).view(2, 3).T, torch.ones(1).expand(3), torch.zeros(0, 2)],
        [torch.tensor([1.5, 2]).to(dtype) for dtype in arrays.TORCH_DTYPES.values()],
        [torch.tensor([1 + 2j]).conj(), torch.nn.Parameter(torch.ones(2))],
        [collections.OrderedDict(b=1, a=2), collections.Counter("aab")],
    ],
    ids=lambda value: type(value[0]).__name__,
)
def test_awkward_values_come_back_exactly(value):
    assert exact(copy_of(value)) == exact(value)


def test_arrays_larger_than_a_chunk_keep_their_order(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 20)
    block = np.arange(120.0).reshape(4, 5, 6)
    value = [block, block.transpose(1, 0, 2), torch.from_numpy(block).permute(2, 0, 1)]
    value.append(np.array(["a string longer than a chunk", "b"]))
    assert exact(copy_of(value)) == exact(value)


def test_column_major_array_stays_so():
    assert copy_of(np.ones((2, 3), order="F")).flags.f_contiguous


def test_defaultdict_keeps_its_factory():
    assert copy_of(collections.defaultdict(list, a=[1]))["b"] == []
    into = Thing(table=collections.defaultdict(lambda: 7))
    load(Thing(table=collections.defaultdict(lambda: 7, a=1)), into)
    assert (into.table["a"], into.table["b"]) == (1, 7)


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generator_goes_on_where_it_stopped(bits):
    generator = np.random.Generator(getattr(np.random, bits)(3))
    generator.integers(9, size=3, dtype=np.uint32)
    generator.spawn(2)
    receiver = np.random.Generator(getattr(np.random, bits)(4))
    copies = [copy_of(generator), load(generator, receiver)]
    expected = generator.integers(2**32, dtype=np.uint32), generator.spawn(1)[0].random()
    for copy in copies:
        assert (copy.integers(2**32, dtype=np.uint32), copy.spawn(1)[0].random()) == expected


def test_torch_generator_goes_on_where_it_stopped():
    generator = torch.Generator().manual_seed(3)
    torch.randn(3, generator=generator)
    copies = [copy_of(generator), load(generator, torch.Generator())]
    expected = torch.randn(3, generator=generator)
    assert all(torch.equal(torch.randn(3, generator=copy), expected) for copy in copies)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([-np.inf, 1e-4]), np.array([0, np.inf]), dtype=np.float64),
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int32),
        spaces.Box(0, 1, (), np.float32),
        spaces.Discrete(3, start=-1, dtype=np.int8),
        spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, -1], [2, 3]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Text(5, min_length=2, charset="cab"),
        spaces.Dict(b=spaces.Tuple([spaces.Discrete(2), spaces.Text(2)]), a=spaces.Discrete(4)),
        spaces.Sequence(spaces.Discrete(2), stack=True),
        spaces.Graph(spaces.Box(0, 1, (2,)), None),
        spaces.OneOf([spaces.Discrete(2), spaces.MultiBinary(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_space_comes_back_with_its_order_dtype_and_generator(space):
    space.seed(5)
    copy = checkpoint.read(checkpoint.save(None, meta=space)).meta
    assert (copy, repr(copy), copy.dtype) == (space, repr(space), space.dtype)
    assert exact(copy.sample()) == exact(space.sample())


def test_shared_references_and_cycles_are_kept():
    array, ring = np.zeros(2), []
    ring.append((ring,))
    root = Known(first=array, second={"again": array}, ring=ring, twin=array.copy())
    root.me = root
    copy = copy_of(root)
    assert copy.first is copy.second["again"] and copy.first is not copy.twin
    assert copy.ring[0][0] is copy.ring and copy.me is copy


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int


def test_enums_namedtuples_and_dataclasses_take_their_class_from_the_receiver():
    saved = Thing(c=Colour.BLUE, p=Point(1, 2), d=[Slotted(3), Slotted(4)], k={Colour.BLUE: 1})
    into = Thing(c=Colour.RED, p=Point(0, 0), d=[Slotted(0)], k={})
    assert exact(load(saved, into)) == exact(saved)


def test_registered_flag_is_built_from_its_bits():
    flag = checkpoint.register(enum.Flag("Access", "READ WRITE"))
    assert copy_of(flag.READ | flag.WRITE) == flag(3)


class Tagged(list):
    pass


@pytest.mark.parametrize(
    "value",
    [
        threading.Lock(),
        iter([1]),
        object(),
        Tagged(),
        ValueError("x"),
        np.ma.array([1]),
        np.zeros(1, "i4,f4"),
        torch.eye(2).to_sparse(),
        {Thing(): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_unknown_type_is_an_error_that_names_its_path_and_the_mend(value):
    with pytest.raises(CheckpointError, match=r"policy\.parts\[1\] is an? .*_unsaved"):
        checkpoint.save(Thing(policy=Thing(parts=[0, value])))


@pytest.mark.parametrize("value", [Thing(), len, Colour.RED, Point(1, 2)])
def test_meta_refuses_what_could_not_be_read_back(value):
    with pytest.raises(CheckpointError, match=r"meta\.odd is a"):
        checkpoint.save(1, meta={"odd": value})


def test_live_objects_in_object_arrays_load_as_none_with_one_warning():
    env = Thing(lock=threading.Lock())
    info = {"env": objects(env, env, 3), "deep": objects({"a": 1, "f": print}, Known(b=2))}
    with pytest.warns(UserWarning) as caught:
        copy = copy_of({"info": info})["info"]
    assert len(caught) == 1
    assert "info.env holds a test.checkpoint.support.Thing" in str(caught[0].message)
    assert "info.deep holds a function" in str(caught[0].message)
    expected = {"env": objects(None, None, 3), "deep": objects({"a": 1, "f": None}, Known(b=2))}
    assert exact(copy) == exact(expected)


def test_a_million_nones_take_a_bit_each():
    column = np.empty(1_000_000, object)
    column[123_456] = "here"
    with warnings.catch_warnings(action="error"):
        data = checkpoint.save(column)
    assert len(data) < 126_000
    assert np.array_equal(checkpoint.read(data).build(), column)


def test_repeated_live_objects_are_examined_once_each(monkeypatch):
    asked = []
    monkeypatch.setattr(classes, "registered", asked.append)
    with pytest.warns(UserWarning, match="Thing"):
        checkpoint.save(objects(*[Thing(), Thing()] * 500))
    assert len(asked) == 2


def test_nesting_is_accepted_up_to_the_limit_and_refused_past_it():
    value = 1
    for _ in range(100):
        value = Known(inner=value)
    assert checkpoint.save(copy_of(value)) == checkpoint.save(load(value, copy_of(value)))
    with pytest.raises(CheckpointError, match="more than 100 levels"):
        checkpoint.save([value])


def test_safetensors_reads_the_file(tmp_path):
    value = [np.int8([1, 2, 3]), torch.tensor([[0.5]]), np.arange(2.0), np.array(["x"]), b"", ()]
    checkpoint.save([*value, np.zeros((0, 3))], tmp_path / "c")
    assert (tmp_path / "c").read_bytes() == checkpoint.save([*value, np.zeros((0, 3))])
    tensors = safetensors.torch.load_file(tmp_path / "c")
    assert [tensors[f"state/{i}"].tolist() for i in (1, 2, 3)] == [[1, 2, 3], [[0.5]], [0, 1]]
