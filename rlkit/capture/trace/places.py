"""The places in Python's memory that a step depends on, each with the value that it first had."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from gc import get_referents
from typing import Any

import numpy as np
from torch._C import TensorBase

from rlkit.capture.trace.source import SourceLine

MISSING = object()
GRAD = vars(TensorBase)["grad"]
_PLAIN = (bool, int, str, bytes, range)


def is_equal(a: Any, b: Any) -> bool:
    """Whether no step could tell two values apart, short of asking for their identity."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind in _PLAIN or (kind is float and a and a == a):  # zeros have signs, and NaNs are equal
        return a == b
    if kind is tuple:
        return len(a) == len(b) and all(map(is_equal, a, b))
    is_number = issubclass(kind, (np.number, np.bool_)) or kind is float
    return is_number and np.array(a).tobytes() == np.array(b).tobytes()


def namespace(kind: type) -> dict[str, Any]:
    """The dict behind `vars` of a class, which is a read-only proxy."""
    return get_referents(vars(kind))[0]


class Place:
    """`key` of `holder`, which messages call `label`. Reading it runs none of the user's code."""

    line: SourceLine | None = None
    """Where the user's code was when the step first came within reach of it."""
    is_variable = True
    """Whether it holds one object, and is not a summary of a container."""

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label
        self.value = self.read()

    @property
    def identity(self) -> tuple[int, object]:
        return id(self.holder), self.key

    def read(self) -> Any:
        raise NotImplementedError

    def reader(self) -> Callable[[], Any]:
        """The quickest way to `read`."""
        return self.read

    def write(self, value: object) -> None:
        raise NotImplementedError

    def changed(self) -> bool:
        return not is_equal(self.read(), self.value)


class Entry(Place):
    """Of a dict, such as the globals of a module or the attributes of an object."""

    def read(self) -> Any:
        return dict.get(self.holder, self.key, MISSING)

    def reader(self) -> Callable[[], Any]:
        return partial(dict.get, self.holder, self.key, MISSING)

    def write(self, value: object) -> None:
        kind: Any = OrderedDict if isinstance(self.holder, OrderedDict) else dict
        if value is MISSING:
            kind.pop(self.holder, self.key, None)
        else:
            kind.__setitem__(self.holder, self.key, value)


class ClassEntry(Entry):
    """Python caches the attributes of a class, so they are written through the class."""

    def __init__(self, kind: type, key: str, label: str) -> None:
        super().__init__(namespace(kind), key, label)
        self._kind = kind

    def write(self, value: object) -> None:
        if value is MISSING:
            type.__delattr__(self._kind, self.key)
        else:
            type.__setattr__(self._kind, self.key, value)


class Item(Place):
    """Of a list. Its `Length` is a place too, and an earlier one."""

    def read(self) -> Any:
        inside = self.key < list.__len__(self.holder)
        return list.__getitem__(self.holder, self.key) if inside else MISSING

    def write(self, value: object) -> None:
        list.__setitem__(self.holder, self.key, value)


class Field(Place):
    """What `key`, a descriptor written in C, gives: a slot, say, or a cell's contents."""

    def read(self) -> Any:
        try:
            return self.key.__get__(self.holder)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISSING

    def write(self, value: object) -> None:
        if value is MISSING:
            self.key.__delete__(self.holder)
        else:
            self.key.__set__(self.holder, value)


class Length(Place):
    """Of a list or a dict. `key` is that type."""

    is_variable = False

    def read(self) -> Any:
        return self.key.__len__(self.holder)

    def write(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, list):
            holder[:] = (holder + [None] * value)[:value]
        else:
            for key in list(holder)[value:]:
                del holder[key]


class Members(Place):
    """Of a set or a deque, or the keys of a dict, in order. `key` is that type."""

    is_variable = False

    @property
    def identity(self) -> tuple[int, object]:
        return id(self.holder), Members

    def read(self) -> Any:
        return tuple(self.key.__iter__(self.holder))

    def write(self, value: Any) -> None:
        holder = self.holder
        items = [(key, holder.get(key)) for key in value] if isinstance(holder, dict) else value
        holder.clear()
        (holder.extend if isinstance(holder, deque) else holder.update)(items)


class Elements(Place):
    """Of a NumPy array."""

    is_variable = False

    def read(self) -> Any:
        return self.holder.shape, self.holder.dtype, self.holder.tobytes()

    def changed(self) -> bool:
        array, (shape, dtype, contents) = self.holder, self.value
        return array.tobytes() != contents or array.shape != shape or array.dtype is not dtype

    def write(self, value: Any) -> None:
        shape, dtype, contents = value
        self.holder[...] = np.frombuffer(contents, dtype).reshape(shape)
