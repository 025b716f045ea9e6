"""Batch: nested arrays with a common first axis."""

import operator
import textwrap
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sequence, ValuesView
from copy import deepcopy
from typing import Any, Self, TypeVar, Union

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit.checkpoint import register
from rlkit.data.batch import leaves
from rlkit.data.batch.assignment import plan_assignment
from rlkit.data.batch.joining import join
from rlkit.data.batch.leaves import ARRAYS, NUMBERS, NUMERIC_KINDS, Device, Tree
from rlkit.spaces import entries

AnyBatch = TypeVar("AnyBatch", bound="Batch")
Part = Union["Batch", dict[str, Any]]


@register
class Batch:
    """A dict of arrays, tensors and further Batches that is indexed like one array.

    Args:
        batch_dict: A dict, a Batch, or a sequence of dicts or Batches, which are stacked.
        copy: Copy deeply. Otherwise arrays are shared with the caller.
        **kwargs: Further keys.
    """

    # Makes NumPy hand `np.float64(2) * batch` to our operators.
    __array_ufunc__ = None

    def __init__(
        self,
        batch_dict: Part | Sequence[Part] | np.ndarray | None = None,
        copy: bool = False,
        **kwargs: object,
    ) -> None:
        if copy:
            batch_dict, kwargs = deepcopy((batch_dict, kwargs))
        data = self.__dict__
        if isinstance(batch_dict, dict | Batch):
            for key, value in entries(batch_dict).items():
                if not isinstance(key, str):
                    raise TypeError(f"Batch keys must be strings, not {key!r}; use str(key).")
                data[key] = parse(value)
        elif isinstance(batch_dict, list | tuple | np.ndarray):
            data.update(vars(Batch.stack(batch_dict)))
        elif batch_dict is not None:
            raise TypeError(
                "A Batch is built from keywords, a dict, a Batch or a sequence of those, "
                f"not from {type(batch_dict).__name__}."
            )
        for key, value in kwargs.items():
            data[key] = parse(value)

    def __setattr__(self, key: str, value: object) -> None:
        self.__dict__[key] = parse(value)

    def __getattr__(self, key: str) -> Any:
        raise AttributeError(f"This Batch has no key {key!r}; its keys are {list(self.__dict__)}.")

    def __contains__(self, key: object) -> bool:
        return key in self.__dict__

    def __delitem__(self, key: str) -> None:
        del self.__dict__[key]

    def keys(self) -> KeysView[str]:
        return self.__dict__.keys()

    def values(self) -> ValuesView[Any]:
        return self.__dict__.values()

    def items(self) -> ItemsView[str, Any]:
        return self.__dict__.items()

    def get(self, key: str, default: object = None) -> Any:
        return self.__dict__.get(key, default)

    def pop(self, key: str, *default: object) -> Any:
        return self.__dict__.pop(key, *default)

    def update(self, batch: Part | None = None, **kwargs: object) -> None:
        self.__dict__.update(vars(Batch(batch)), **{k: parse(v) for k, v in kwargs.items()})

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.__dict__[index]
        if not self.__dict__:
            raise IndexError("An empty Batch has no rows.")
        rows = {}
        for key, value in self.__dict__.items():
            if isinstance(value, ARRAYS) and value.ndim:
                rows[key] = value[index]
            elif isinstance(value, Batch):
                rows[key] = value[index] if value.__dict__ else Batch()
            elif isinstance(value, Distribution):
                rows[key] = leaves.map_distributions(operator.itemgetter(index), value)
            elif value is None:
                rows[key] = None
            else:
                raise IndexError(f"Key {key!r} holds a single value, which has no rows.")
        return wrap(rows)

    def __setitem__(self, index: object, value: object) -> None:
        value = parse(value)
        if isinstance(index, str):
            self.__dict__[index] = value
        elif isinstance(value, Batch):
            _assign(self, index, _as_tree(value))
        else:
            raise ValueError(f"Rows of a Batch take a dict or a Batch, not {type(value).__name__}.")

    def __iter__(self) -> Iterator["Batch"]:
        return (self[row] for row in range(len(self)))

    def __len__(self) -> int:
        lengths = []
        for key, leaf in _leaves(self):
            shape = leaves.shape_of(leaf)
            if not shape:
                raise TypeError(f"This Batch has no length: key {key!r} holds a single value.")
            lengths.append(shape[0])
        return min(lengths, default=0)

    @property
    def shape(self) -> list[int]:
        """The smallest size of each axis that all leaves have."""
        shapes = [leaves.shape_of(leaf) for _, leaf in _leaves(self)]
        return [min(sizes) for sizes in zip(*shapes, strict=False)]

    def is_empty(self, recurse: bool = False) -> bool:
        """Whether it has no keys or, with `recurse`, only reserved ones."""
        return leaves.is_reserved(_as_tree(self)) if recurse else not self.__dict__

    @staticmethod
    def cat(batches: Sequence[Part]) -> "Batch":
        """Join on the first axis. A key that some parts lack is zero (or `None`) there."""
        parts = _parts(batches)
        try:
            lengths = [len(part) for part in parts]
        except TypeError as error:
            raise ValueError(f"{error} Use Batch.stack to join single rows.") from None
        return wrap(join([_as_tree(part) for part in parts], lengths, 0))

    @staticmethod
    def stack(batches: Iterable[Part], axis: int = 0) -> "Batch":
        """Join on a new axis. On axis 0, a key that some parts lack is zero (or `None`) there."""
        return wrap(join([_as_tree(part) for part in _parts(batches)], None, axis))

    def cat_(self, batches: Part | Sequence[Part]) -> None:
        others = [batches] if isinstance(batches, dict | Batch) else batches
        self.__dict__.update(vars(Batch.cat([self, *others])))

    def stack_(self, batches: Part | Sequence[Part], axis: int = 0) -> None:
        own = [self] if self.__dict__ else []
        others = [batches] if isinstance(batches, dict | Batch) else batches
        self.__dict__.update(vars(Batch.stack([*own, *others], axis)))

    def split(
        self,
        size: int,
        shuffle: bool = True,
        merge_last: bool = False,
        *,
        rng: np.random.Generator | None = None,
    ) -> Iterator["Batch"]:
        """Minibatches of `size` rows; -1 is the whole.

        `merge_last` adds a short last one to the one before. Shuffling draws from `rng`, or
        else from the generator that `np.random.seed` sets.
        """
        if operator.index(size) < 1 and size != -1:
            raise ValueError(f"size must be positive, or -1 for the whole Batch, not {size}.")
        length = len(self)
        order = (rng or np.random).permutation(length) if shuffle else np.arange(length)
        starts = list(range(0, length, max(length, 1) if size == -1 else size))
        if merge_last and len(starts) > 1 and length % size:
            starts.pop()
        return (self[order[a:b]] for a, b in zip(starts, [*starts[1:], length], strict=False))

    def empty_(self, index: object = None) -> Self:
        """Fill everything, or the rows `index`, with zeros (`None` for objects)."""
        if index is not None:
            _assign(self, index, {})
            return self
        return _convert(self, leaves.emptied)

    @staticmethod
    def empty(batch: "Batch", index: object = None) -> "Batch":
        """A copy of `batch` after `empty_`."""
        return Batch.empty_(map_leaves(leaves.copied, batch), index)

    def to_torch(self, dtype: torch.dtype | None = None, device: Device = "cpu") -> Self:
        """Turn numeric leaves into tensors, in place and sharing memory where possible."""
        return _convert(self, lambda leaf: leaves.as_tensor(leaf, dtype, device))

    def to_numpy(self) -> Self:
        """Turn tensors into arrays, in place and sharing memory where possible."""
        return _convert(self, leaves.as_array)

    def __add__(self, other: object) -> "Batch":
        return _calculate(operator.add, self, other)

    def __sub__(self, other: object) -> "Batch":
        return _calculate(operator.sub, self, other)

    def __mul__(self, other: object) -> "Batch":
        return _calculate(operator.mul, self, other)

    def __truediv__(self, other: object) -> "Batch":
        return _calculate(operator.truediv, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __iadd__(self, other: object) -> Self:
        return self._overwrite(self + other)

    def __isub__(self, other: object) -> Self:
        return self._overwrite(self - other)

    def __imul__(self, other: object) -> Self:
        return self._overwrite(self * other)

    def __itruediv__(self, other: object) -> Self:
        return self._overwrite(self / other)

    def _overwrite(self, result: "Batch") -> Self:
        """Take the result's values, in the same memory wherever the type is unchanged."""
        for key, new in vars(result).items():
            old = self.__dict__[key]
            if isinstance(old, Batch):
                old._overwrite(new)
            elif isinstance(old, np.ndarray) and (old.dtype, old.shape) == (new.dtype, new.shape):
                old[...] = new
            elif torch.is_tensor(old) and old.dtype == new.dtype and not new.requires_grad:
                old.copy_(new)
            else:
                self.__dict__[key] = new
        return self

    def __array_function__(
        self, function: Any, types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        if function not in (np.mean, np.sum) or args[0] is not self:
            return function.__wrapped__(*args, **kwargs)
        options = {"axis": 0, **dict(zip(("axis", "dtype"), args[1:], strict=False)), **kwargs}

        def reduce(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                return getattr(leaf, function.__name__)(**options)
            return None if leaf is None else function(leaf, **options)

        return map_leaves(reduce, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batch) and leaves.equal(_as_tree(self), _as_tree(other))

    def _save_state(self) -> dict[str, Any]:
        # As attributes, keys such as `values` would be refused for hiding a method.
        return dict(self.__dict__)

    def _load_state(self, tree: dict[str, Any]) -> None:
        if type(tree) is not dict or not all(type(key) is str for key in tree):
            raise ValueError("a Batch must be saved as a dict with string keys")
        self.__dict__.clear()
        self.__dict__.update(tree)

    def __repr__(self) -> str:
        lines = []
        for key, value in self.__dict__.items():
            margin = "" if isinstance(value, Batch) else " " * (len(key) + 2)
            lines.append(f"{key}: " + repr(value).replace("\n", "\n" + margin) + ",\n")
        body = "\n" + textwrap.indent("".join(lines), "    ") if lines else ""
        return f"{type(self).__name__}({body})"


@register
class AlignedBatch(Batch):
    """What `learn` gets. Where a plain Batch would go by its shortest leaf, this one raises."""

    def __len__(self) -> int:
        length = super().__len__()
        rows = [(leaves.shape_of(leaf)[0], key) for key, leaf in _leaves(self)]
        if max(rows, default=(0,))[0] != length:
            raise ValueError(
                f"In this batch {min(rows)[1]!r} has {length} rows and {max(rows)[1]!r} has "
                f"{max(rows)[0]}, so it cannot be counted, indexed or split without losing some. "
                "Take the keys that have a row for each step, as in "
                "Batch(obs=batch.obs, act=batch.act); len(batch.act) counts the steps."
            )
        return length

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            len(self)
        return super().__getitem__(index)


def wrap(values: dict[str, Any], cls: type[Batch] = Batch) -> Batch:
    """A Batch of values that are known to be valid. Nested dicts become Batches."""
    batch = object.__new__(cls)
    data = batch.__dict__
    for key, value in values.items():
        data[key] = wrap(value) if type(value) is dict else value
    return batch


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    result = {}
    for key, value in vars(batch).items():
        result[key] = map_leaves(function, value) if isinstance(value, Batch) else function(value)
    return wrap(result)


def _convert(batch: AnyBatch, function: Callable[[object], object]) -> AnyBatch:
    """`map_leaves` in place."""
    for key, value in (data := vars(batch)).items():
        data[key] = _convert(value, function) if isinstance(value, Batch) else function(value)
    return batch


def parse(value: object) -> Any:
    """The form in which a Batch holds `value`."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in NUMERIC_KINDS:
            return value
        if value.dtype != object:
            return value.astype(object)
        return Batch.stack(value) if value.ndim == 1 and _are_rows(value) else value
    if isinstance(value, Batch | torch.Tensor):
        return value
    if isinstance(value, dict):
        return Batch(value)
    if isinstance(value, NUMBERS):
        return np.asarray(value)
    # Subclasses such as named tuples are objects in their own right.
    if not (type(value) is list or type(value) is tuple or type(value) is range):
        return value
    if all(isinstance(item, NUMBERS) for item in value):
        return np.array(value)
    if not isinstance(value, range) and _are_rows(value):
        return Batch.stack(value)
    nested = (list, tuple, range, np.ndarray)
    return leaves.stack([parse(item) if isinstance(item, nested) else item for item in value], 0)


def _as_tree(batch: Batch) -> Tree:
    return {k: _as_tree(v) if isinstance(v, Batch) else v for k, v in vars(batch).items()}


def _are_rows(items: Sequence[object] | np.ndarray) -> bool:
    return len(items) > 0 and all(isinstance(item, dict | Batch) for item in items)


def _leaves(batch: Batch) -> Iterator[tuple[str, Any]]:
    for key, value in vars(batch).items():
        if isinstance(value, Batch):
            yield from _leaves(value)
        elif value is not None:
            yield key, value


def _parts(batches: Iterable[Part]) -> list[Batch]:
    if isinstance(batches, dict | Batch):
        raise TypeError("Expected a sequence of dicts or Batches, but got a single one.")
    parts = list(batches)
    for position, part in enumerate(parts):
        if not isinstance(part, dict | Batch):
            raise TypeError(f"Part {position} is a {type(part).__name__}, not a dict or a Batch.")
    return [part if isinstance(part, Batch) else Batch(part) for part in parts]


def _assign(target: Batch, index: object, source: Tree) -> None:
    # Everything is checked first, so that a refused row changes nothing.
    for (*outer, key), value in list(plan_assignment(_as_tree(target), index, source)):
        owner = vars(target)
        for step in outer:
            owner = vars(owner[step])
        if isinstance(owner[key], Distribution):
            owner[key] = value
        else:
            # Only a leaf of objects takes a nested value, and keeps it as a Batch.
            owner[key][index] = wrap(value) if type(value) is dict else value


def _calculate(operation: Callable[[Any, Any], Any], batch: Batch, other: object) -> Batch:
    if isinstance(other, Batch):
        if vars(batch).keys() != vars(other).keys():
            raise ValueError(f"The keys differ: {list(vars(batch))} and {list(vars(other))}.")
    elif not isinstance(other, NUMBERS):
        raise TypeError(f"Batch arithmetic takes a number or a Batch, not {type(other).__name__}.")
    result = {}
    for key, value in vars(batch).items():
        operand = vars(other)[key] if isinstance(other, Batch) else other
        result[key] = None if value is None else operation(value, operand)
    return wrap(result)
