import copy
import pickle

import numpy as np
import pytest
import torch
from torch import distributions as dist

from rlkit import checkpoint
from rlkit.data import Batch, to_numpy, to_torch, to_torch_as


def nested():
    return Batch(a=np.arange(4), b={"c": torch.arange(8.0).reshape(4, 2), "s": list("wxyz")}, r={})


@pytest.mark.parametrize("container", [list, tuple, np.array])
@pytest.mark.parametrize("row", [dict, Batch])
def test_a_sequence_of_rows_is_stacked(container, row):
    rows = np.empty(2, object)
    rows[0], rows[1] = row(a=1, b={"c": 2.0}), row(a=3, b={"c": 4.0})
    expected = Batch(a=[1, 3], b=Batch(c=[2.0, 4.0]))
    assert Batch(container(rows)) == expected
    assert Batch(key=container(rows)).key == expected


def test_arrays_are_shared_unless_copied():
    array = np.zeros(2)
    shared, again = Batch(a={"b": array}), Batch(Batch(a=array))
    copied = Batch({"a": {"b": array}}, copy=True, c=array)
    array[0] = 1
    assert (shared.a.b[0], again.a[0], copied.a.b[0], copied.c[0]) == (1, 1, 0, 0)


class Sized:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise KeyError("not a sequence")


@pytest.mark.parametrize(
    "items",
    [["a", "bc"], [None, 1], [1, "a"], [np.zeros(2), np.zeros(3)], [Sized(), Sized()], [{}, 1]],
)
def test_odd_values_go_in_object_arrays_unchanged(items):
    column = Batch(a=items).a
    assert (column.dtype, column.shape) == (object, (2,))
    assert all(got is given for got, given in zip(column, items, strict=True))


def test_lists_become_arrays_or_tensors():
    batch = Batch(a=[[1, 2], [3, 4]], t=[torch.zeros(2), torch.ones(2)], s=np.array(["x"]))
    assert batch.a.tolist() == [[1, 2], [3, 4]] and batch.a.dtype == int
    assert torch.equal(batch.t, torch.tensor([[0.0, 0], [1, 1]]))
    assert batch.s.dtype == object
    assert Batch(a=[np.zeros((2, 2)), np.zeros((2, 3))]).a.shape == (2,)


@pytest.mark.parametrize(
    "source",
    [
        {1: 2},
        {"a": [torch.zeros(2), np.zeros(2)]},
        {"a": [np.zeros(2), torch.zeros(2)]},
        {"a": [torch.zeros(2), torch.zeros(3)]},
        [1, 2],
        3,
    ],
)
def test_bad_sources_are_type_errors(source):
    with pytest.raises(TypeError):
        Batch(source)


@pytest.mark.parametrize("key", ["index", "key", "env", "if", "values", "items", "keys", "mean"])
def test_a_key_may_be_a_common_word(key):
    batch = Batch({key: [1.0, 3.0]})
    assert getattr(batch, key) is batch[key]
    assert Batch.cat([batch, Batch(batch)])[2:][key].tolist() == [1, 3]
    assert np.mean(batch)[key] == 2
    assert checkpoint.read(checkpoint.save(batch)).build() == batch


def test_it_acts_as_a_dict():
    batch = Batch(a=1)
    batch.update({"b": [2]}, c={"d": 3})
    batch["e"] = batch.f = [4]
    assert list(batch.keys()) == ["a", "b", "c", "e", "f"]
    assert dict(batch.items())["b"] is list(batch.values())[1]
    assert (batch.c.d, batch.get("z", 5), batch.pop("a"), batch.pop("a", 6)) == (3, 5, 1, 6)
    assert "a" not in batch and "b" in batch
    with pytest.raises(KeyError):
        batch.pop("a")
    with pytest.raises(AttributeError, match="no key 'a'"):
        _ = batch.a


@pytest.mark.parametrize("index", [1, -1, slice(1, 3), [3, 0], np.arange(4) % 2 == 0, (Ellipsis,)])
def test_any_index_reads_and_assigns_through_all_leaves(index):
    batch, target = nested(), Batch.empty(nested())
    rows = batch[index]
    assert np.array_equal(rows.a, np.arange(4)[index]) and rows.r == Batch()
    assert torch.equal(rows.b.c, batch.b.c[index])
    target[index] = rows
    assert target[index] == rows


def test_iteration_yields_rows():
    assert [(row.a, row.b.s) for row in nested()] == [(0, "w"), (1, "x"), (2, "y"), (3, "z")]


def test_assigning_a_row_zeroes_what_it_lacks():
    batch = nested()
    batch[1] = {"a": 9}
    assert (batch.a[1], batch.b.c[1].tolist(), batch.b.s[1]) == (9, [0, 0], None)


@pytest.mark.parametrize(
    "row",
    [
        {"a": 9, "new": 1},
        {"a": 9, "b": {"new": 1}},
        {"a": 9, "r": {"new": 1}},
        {"a": 9, "b": 1},
        {"a": 9, "b": {"c": [1, 2, 3]}},
        {"a": {"b": 1}},
        {"a": 0.5},
        9,
    ],
)
def test_a_refused_row_changes_nothing(row):
    batch = nested()
    with pytest.raises(ValueError):
        batch[1] = row
    assert batch == nested()


@pytest.mark.parametrize(
    "make",
    [
        lambda p: dist.Categorical(probs=p),
        lambda p: dist.Categorical(logits=p),
        lambda p: dist.OneHotCategorical(logits=p),
        lambda p: dist.Bernoulli(probs=p),
        lambda p: dist.Beta(p, p + 1),
        lambda p: dist.Independent(dist.Normal(p, 1.0), 1),
        lambda p: dist.MultivariateNormal(p, torch.eye(3)),
        lambda p: dist.TransformedDistribution(dist.Normal(p, 0.1), dist.TanhTransform()),
    ],
)
def test_distributions_have_rows(make):
    parameters = torch.linspace(0.1, 0.9, 12).reshape(4, 3)
    batch = Batch(d=make(parameters))
    rows, expected = batch[[1, 3]], make(parameters[[1, 3]])
    assert (len(batch), len(rows), type(rows.d)) == (4, 2, type(expected))
    value = expected.sample()
    torch.testing.assert_close(rows.d.log_prob(value), expected.log_prob(value))
    batch[[0, 2]] = rows
    torch.testing.assert_close(batch[[0, 2]].d.log_prob(value), expected.log_prob(value))
    assert len(Batch.cat([batch, rows])) == 6


def test_length_and_shape():
    batch = Batch(a=np.zeros((5, 2, 7)), b={"c": np.zeros((3, 4))}, r={"s": {}}, state=None)
    assert (len(batch), batch.shape) == (3, [3, 2])
    assert batch[0].r == Batch(s={}) and batch[0].state is None
    scalar = Batch(a=[1], b=2)
    assert scalar.shape == []
    with pytest.raises(TypeError, match="'b'"):
        len(scalar)
    with pytest.raises(IndexError):
        scalar[0]
    assert Batch().is_empty() and not batch.r.is_empty() and batch.r.is_empty(recurse=True)
    assert not batch.is_empty(recurse=True) and len(Batch()) == 0


def test_stack_fills_missing_keys_in_any_order():
    full, part = {"a": 1, "b": 2, "n": {"s": "x", "t": torch.ones(2)}}, {"a": 3, "n": {}}
    expected = Batch(a=[1, 3], b=[2, 0], n={"s": ["x", None], "t": [torch.ones(2), torch.zeros(2)]})
    assert Batch.stack([full, part]) == expected
    assert Batch.stack([part, full]) == expected[[1, 0]]
    assert Batch.stack([{"a": 1}, {}, {"a": 0.5}]).a.tolist() == [1, 0, 0.5]


def test_cat_fills_missing_keys_in_any_order():
    full, part = Batch(a=[1], n={"b": [[2, 3]], "s": ["x"]}), Batch(a=[0.5, 4], n={})
    expected = Batch(a=[1, 0.5, 4], n={"b": [[2, 3], [0, 0], [0, 0]], "s": ["x", None, None]})
    assert Batch.cat([full, Batch(), part]) == expected
    assert Batch.cat([part, full]) == expected[[1, 2, 0]]
    full.cat_(part)
    assert full == expected


def test_stack_on_another_axis_and_in_place():
    batch = Batch(a=[1, 2])
    batch.stack_([Batch(a=[3, 4])], axis=1)
    assert batch.a.tolist() == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match="'b'"):
        Batch.stack([Batch(a=[1], b=[2]), Batch(a=[1])], axis=1)
    assert Batch.stack([]) == Batch.cat([]) == Batch()


@pytest.mark.parametrize("other", [Batch(a={"b": [1]}), Batch(a=[[1, 2]]), Batch(a=1)])
def test_cat_refuses_parts_that_do_not_fit(other):
    with pytest.raises(ValueError, match="'a'"):
        Batch.cat([Batch(a=[1]), other])


@pytest.mark.parametrize(
    ("size", "merge_last", "lengths"),
    [
        (3, False, [3, 3, 1]),
        (3, True, [3, 4]),
        (1, True, [1] * 7),
        (9, True, [7]),
        (-1, False, [7]),
    ],
)
def test_split(size, merge_last, lengths):
    batch = Batch(a=np.arange(7))
    parts = list(batch.split(size, shuffle=False, merge_last=merge_last))
    assert [len(part) for part in parts] == lengths and Batch.cat(parts) == batch


def test_split_shuffles_every_row_once():
    batch = Batch(a=np.arange(50))
    order = Batch.cat(list(batch.split(7, rng=np.random.default_rng(0)))).a.tolist()
    assert order != sorted(order) == list(range(50))
    with pytest.raises(ValueError):
        batch.split(0)


def test_empty_zero_fills():
    batch = nested()
    assert Batch.empty(batch, [1]).b.s.tolist() == ["w", None, "y", "z"] and batch == nested()
    assert batch.empty_() == Batch(a=[0] * 4, b={"c": torch.zeros(4, 2), "s": [None] * 4}, r={})


def test_arithmetic_applies_to_all_leaves():
    batch = Batch(a=[1, 3], b={"c": torch.tensor([2.0, 4.0])}, r={})
    assert (np.float64(2) * batch + 2) / 4 == Batch(a=[1, 2], b={"c": [1.5, 2.5]}, r={})
    assert np.mean(batch) == Batch(a=2, b={"c": 3}, r={})
    assert np.mean(Batch(a=[[1, 2], [3, 6]], b=[True, True])) == Batch(a=[2, 4], b=1)
    array = batch.a
    batch += 1
    batch /= 4
    assert array.tolist() == [2, 4] and batch.a.tolist() == [0.5, 1]
    with pytest.raises(TypeError):
        batch * "2"


def test_equality_compares_structure_and_values():
    batch = Batch(a=[1, np.nan], b={"c": [np.zeros(1), np.zeros(2)]})
    assert batch == copy.deepcopy(batch) == pickle.loads(pickle.dumps(batch))
    for other in (Batch(a=[1, 1]), Batch(a=[[1]]), Batch(a=[2]), Batch(b=[1]), Batch(a={}), 1):
        assert Batch(a=[1]) != other


def test_conversion_in_place_shares_memory():
    array = np.zeros(2)
    batch = Batch(n={"a": array}, s=["x", "y"], flipped=np.arange(2)[::-1])
    assert batch.to_torch() is batch and batch.flipped.tolist() == [1, 0]
    batch.n.a[0] = 1
    assert batch.to_numpy() is batch and np.shares_memory(batch.n.a, array) and array[0] == 1
    assert batch.to_torch(torch.float32).n.a.dtype == torch.float32


def test_conversion_functions_leave_their_input_alone():
    batch = Batch(n={"a": [1, 2]})
    assert torch.is_tensor(to_torch(batch).n.a) and isinstance(batch.n.a, np.ndarray)
    assert to_torch({"a": 1}).a == to_torch(1) == to_torch([1])[0] == 1
    assert to_torch_as(np.arange(2), torch.zeros(1)).dtype == torch.float32
    assert to_numpy([torch.ones(1, requires_grad=True)]).tolist() == [[1]]
    assert isinstance(to_numpy({"a": torch.ones(1)}).a, np.ndarray)
    with pytest.raises(TypeError):
        to_torch(["text"])


def test_it_prints_readably():
    assert repr(Batch(a=[1], b={"c": {}})) == (
        "Batch(\n    a: array([1]),\n    b: Batch(\n        c: Batch(),\n    ),\n)"
    )
