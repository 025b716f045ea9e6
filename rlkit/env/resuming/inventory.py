"""Lists the mutable objects of a new env, so that later changes can be told from constants."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import marshal
import os
import pathlib
import pickle
import time
import types
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.resuming import bytecode, kinds
from rlkit.redaction import find_secrets, hide_in_data, holds_secret

SCALARS = (type(None), bool, int, float, str)
_TEXTUAL = (str, bytes, tuple)
_IMMUTABLE = (
    *(*SCALARS, bytes, complex, range, slice, np.generic, np.dtype, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
LINKS = (
    *("socket", "ssl", "http", "urllib.request", "xmlrpc", "asyncio", "subprocess", "sqlite3"),
    *("multiprocessing", "ctypes", "_ctypes", "cffi", "requests", "httpx", "urllib3", "aiohttp"),
    *("grpc", "zmq", "websocket", "websockets", "redis", "serial", "rospy", "rclpy", "ray"),
    *("pybullet", "traci", "libsumo"),
)
"""The packages through which an env reaches state that is not in its attributes."""

# Above these sizes, only a checksum is kept to notice a change by.
_COPIED_BYTES, _COPIED_ITEMS = 1 << 16, 256
# Gymnasium's copies of a constructor's arguments, `render_mode` among them.
_CONSTRUCTOR_COPIES = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
_YEAR = 365 * 24 * 3600


def checksum(array: np.ndarray) -> int:
    rows = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return zlib.crc32(rows.data, zlib.crc32(f"{array.dtype.str}{array.shape}".encode()))


def same(a: object, b: object) -> bool:
    """Whether an attribute that held `a` and now holds `b` is as it was."""
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)


def _table_checksum(content: Any) -> int | None:
    """For a container with only numbers, texts, arrays and such containers in it."""
    try:
        return zlib.crc32(marshal.dumps(content, 2))  # Later versions depend on reference counts.
    except ValueError:
        return None


class _Checksum:
    """A file object that keeps only the CRC of what is written to it."""

    value = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)


def pickle_checksum(obj: object) -> int | None:
    """Notices changes inside an object that cannot be looked into. Nothing is ever unpickled."""
    if isinstance(obj, CODE) or type(obj) is np.memmap or kinds.is_inert(obj):
        return 0
    if any(kinds.comes_from(cls, LINKS) for cls in type(obj).__mro__):
        return None
    total = _Checksum()
    is_table = kinds.comes_from(type(obj), ("pandas",)) and hasattr(obj, "iloc")
    try:
        if is_table and hasattr(obj, "copy"):
            obj = obj.copy()  # Reading a table may regroup its columns, and so does a copy.
        pickle.Pickler(total, 5).dump(obj)
    except Exception:  # Each class refuses in its own way.
        return None
    return total.value


@dataclasses.dataclass
class Item:
    """One mutable object, as it first was."""

    obj: Any
    path: str
    """Such as `Maze.player.bag`, which names the same object in another env like this one."""
    layer: str
    names: tuple[str, ...]
    """The attributes and keys on the way to it, which tell whether it holds secrets."""
    kind: kinds.Kind | None
    content: Any = None
    """A shallow copy; None if the object is large or cannot be looked into."""
    checksum: int | None = None
    assigned: frozenset[str] = frozenset()
    """The attributes that its `step` or `reset` assigns, and which are therefore no constants."""

    def has_changed(self) -> bool:
        """Also true if that cannot be known."""
        if self.kind is None:
            return self.checksum is None or pickle_checksum(self.obj) != self.checksum
        if isinstance(self.kind, kinds.Generator):
            return True  # Even an unused one: a new env may seed it differently.
        now = self.kind.read(self.obj)
        if isinstance(self.kind, kinds.Array):
            return checksum(now) != self.checksum
        if self.content is None:
            return _table_checksum(now) != self.checksum
        if any(now.get(name) is not None for name in self.assigned):
            return True
        if len(now) != len(self.content) or not all(map(same, now, self.content)):
            return True
        return isinstance(now, dict) and not all(map(same, now.values(), self.content.values()))

    def slots(self) -> Iterable[tuple[Any, Any]]:
        """What it first held, by key or position."""
        if isinstance(self.content, dict):
            return self.content.items()
        return enumerate(self.content) if isinstance(self.content, list) else ()

    def path_of(self, key: object, position: int = 0) -> str:
        if isinstance(self.kind, kinds.Keyed) and not isinstance(self.obj, dict):
            return f"{self.path}.{key}"
        if type(key) is int:
            return f"{self.path}[{key}]"
        is_telling = isinstance(key, _IMMUTABLE) or _table_checksum(key) is not None
        if not is_telling or holds_secret(key) or (type(key) is str and len(key) > 24):
            return f"{self.path}[#{position}]"
        return f"{self.path}[{key!r}]"


class Inventory:
    """All mutable objects that can be reached from some layers of an env.

    The `others` can be referred to, but are not looked into. What a layer's own code replaces is
    left out, so that an env which has been reset before gives the same paths as a new one.
    Without `checksums` it leaves nothing out, and serves to list the `classes` of what is there.
    """

    def __init__(
        self,
        layers: Sequence[object],
        others: Sequence[object],
        ignored: Collection[str],
        checksums: bool = True,
    ) -> None:
        self.by_path: dict[str, Item] = {}
        self.classes: dict[type, None] = {}
        self._checksums, self._queue = checksums, deque[Item]()
        self.layers = [self._add_layer(layer, ignored) for layer in layers]
        self.closed = {self._add(Item(each, type(each).__name__, "", (), None)) for each in others}
        while self._queue:
            if (item := self._queue.popleft()).path not in self.closed:
                self._open(item)

    @functools.cached_property
    def by_id(self) -> dict[int, Item]:
        return {id(item.obj): item for item in self.by_path.values()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "by_id"}

    def __iter__(self) -> Iterator[Item]:
        return (item for item in self.by_path.values() if item.path not in self.closed)

    def _add_layer(self, layer: object, ignored: Collection[str]) -> str:
        item = Item(layer, type(layer).__name__, "", (), kinds.Attributes(ignored))
        name = item.layer = self._add(item)
        if self._checksums:
            item.assigned = bytecode.assigned_attributes(type(layer)).difference(ignored)
        for space in ("observation_space", "action_space"):
            shared = getattr(type(layer), space, None)  # Its generator is state all the same.
            if isinstance(shared, spaces.Space) and id(shared) not in self.by_id:
                self._add(Item(shared, f"{name}.{space}", name, (space,), kinds.ATTRIBUTES))
        return name

    def _add(self, item: Item) -> str:
        """Returns its path, which it makes unique."""
        while item.path in self.by_path:
            item.path += "'"
        self.by_path[item.path] = self.by_id[id(item.obj)] = item
        self._queue.append(item)
        return item.path

    def _open(self, item: Item) -> None:
        self.classes[type(item.obj)] = None
        if item.kind is None:
            item.checksum = pickle_checksum(item.obj) if self._checksums else None
            return
        if isinstance(item.kind, kinds.Generator):
            return
        if isinstance(item.obj, spaces.Space):  # One that envs share may have been seeded before.
            item.assigned = frozenset(["_np_random"])
        content = item.kind.read(item.obj)
        if isinstance(item.kind, kinds.Array):
            item.checksum = checksum(content) if self._checksums else 0
            item.content = content.copy() if content.nbytes <= _COPIED_BYTES else None
        elif len(content) > _COPIED_ITEMS and isinstance(item.obj, Collection):
            item.checksum = _table_checksum(content)
        if item.checksum is None:
            item.content = content
            for position, (key, value) in enumerate(item.slots()):
                if (type(value) in SCALARS and type(key) in SCALARS) or key in item.assigned:
                    continue
                self.classes[type(key)] = self.classes[type(value)] = None
                for obj, inner in (*mutable_parts(key, " key"), *mutable_parts(value)):
                    if id(obj) not in self.by_id:
                        names = (*item.names, key) if type(key) is str else item.names
                        path = item.path_of(key, position) + inner
                        self._add(Item(obj, path, item.layer, names, kinds.kind_of(obj)))

    def secrets(self) -> set[str]:
        """The secrets that the env was made with, which it may have put in other texts since."""
        found: set[str] = set()
        for item in self:
            for key, value in item.slots():
                names = (*item.names, key)
                if isinstance(value, _TEXTUAL) and hide_in_data(value, names) is not value:
                    found.update(*(find_secrets(value, name) for name in names))
        return found

    def constants(self, changed: Mapping[str, Any], used: Iterable[str]) -> dict[str, int]:
        """A checksum for each attribute that is not saved, and which a new env must match.

        `changed` has, by path, the keys that the changes replace, or None if they replace all.
        `used` are the paths that they refer to.
        """
        sums: Counter[str] = Counter()  # A sum does not depend on the order of the walk.
        seen = {*self.closed, *self.layers, *used}
        waiting = [self.by_path[p] for p in seen - self.closed if p in self.by_path]
        while waiting:
            item = waiting.pop()
            if (replaced := changed.get(item.path, ())) is None:
                continue
            facts: list[Any] = [(item.names, item.checksum)] if item.kind and item.checksum else []
            for key, value in item.slots():
                if key in replaced or key in item.assigned or key in _CONSTRUCTOR_COPIES:
                    continue
                names = (*item.names, key)
                text = _constant_text(value, isinstance(item.content, list))
                suspect = () if text is None or type(value) is float else names
                if text is not None and not any(holds_secret(value, name) for name in suspect):
                    place = None if type(item.obj) is set else _constant_text(key)
                    facts.append((names, (place, text)))
                for obj, _ in mutable_parts(value):
                    if (inner := self.by_id[id(obj)]).path not in seen:
                        seen.add(inner.path)
                        waiting.append(inner)
            for names, known in facts:
                encoded = f"{item.path}{known}".encode(errors="replace")
                sums[f"{item.layer}.{names[0]}"] += zlib.crc32(encoded)
        return dict(sorted(sums.items()))


def mutable_parts(value: object, path: str = "") -> Iterator[tuple[Any, str]]:
    """The value itself if it is mutable, or what is mutable in a tuple, each with its path."""
    if isinstance(value, tuple):
        for position, part in enumerate(value):
            if not isinstance(part, _IMMUTABLE):
                yield from mutable_parts(part, f"{path}[{position}]")
    elif type(value) is np.ndarray or not isinstance(value, (*_IMMUTABLE, frozenset)):
        yield value, path


def _constant_text(value: object, is_listed: bool = False) -> str | None:
    """A constant as text, or None if equal envs may differ in it, as in a pid or a time.

    A single string is usually a name or a path, but a list of strings may be a map.
    """
    if isinstance(value, tuple):
        return str([_constant_text(part, True) for part in value])
    if isinstance(value, str):
        return value if is_listed and not {"/", "\\"} & set(value) else None
    if not isinstance(value, int | float | np.number | np.bool_):
        return None
    is_this_process = type(value) is int and value > 1000 and value == os.getpid()
    is_now = isinstance(value, float) and abs(value - time.time()) < _YEAR
    return None if is_this_process or is_now else str(value)
