"""Objects of an env as plain data, and back. A file can name no class that the env does not use.

A number, text or None stands for itself, and anything else is a tuple that starts with a tag.
`("item", path)` is an object of the env's inventory, and `("new", n)` one that was made later.
"""

import contextlib
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rlkit.env.resuming import kinds
from rlkit.env.resuming.bytecode import assigned_attributes
from rlkit.env.resuming.inventory import LINKS, SCALARS, Inventory
from rlkit.env.resuming.reach import is_users
from rlkit.redaction import hide_in_data, holds_secret

_MAX_NESTING = 12  # Of tuples, which are written inside each other.
_PACKED_FROM = 16
_VIEWED_BYTES = 1 << 16
_TYPES = (bool, int, float, str, list, dict, set, tuple)
# These are saved as their `str`.
_PARSERS: dict[type, Callable[[str], Any]] = {
    **{cls: cls for cls in (complex, decimal.Decimal, fractions.Fraction, type(pathlib.Path()))},
    **{cls: cls.fromisoformat for cls in (datetime.date, datetime.time, datetime.datetime)},
}
_PARTS: dict[type, tuple[str, ...]] = {
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    datetime.timedelta: ("days", "seconds", "microseconds"),
}

Names = tuple[Any, ...]


class NotPlainError(Exception):
    """Its message says what the value is, as in "holds a socket"."""


class Encoder:
    """Gathers the `new` objects that values refer to, and the paths of the items `used`.

    `lost` says, by path, why something could not be encoded.
    """

    def __init__(self, inventory: Inventory, secrets: Iterable[str]) -> None:
        self._inventory = inventory
        self._secrets = {*inventory.secrets(), *secrets}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self.new: list[Any] = []
        self.used: set[str] = set()
        self.lost: dict[str, str] = {}

    @contextlib.contextmanager
    def attempt(self, path: str | None, prefix: str = "") -> Iterator[None]:
        """If encoding fails within this, it leaves no objects behind, and `path` is `lost`."""
        count = len(self.new)
        try:
            yield
        except (NotPlainError, RecursionError) as error:
            del self.new[count:]
            self._numbers = {key: each for key, each in self._numbers.items() if each[0] < count}
            if path is not None:
                why = error if isinstance(error, NotPlainError) else "is nested too deeply"
                self.lost[path] = f"{prefix}{path} {why}"

    def value(self, value: Any, names: Names, depth: int = 0) -> Any:
        """`names` are the attributes and keys on the way to it."""
        cls = type(value)
        if isinstance(value, str | bytes | pathlib.PurePath):
            self._check_secret(value, names)
        elif cls is int and names and holds_secret(value, names[-1]):
            raise NotPlainError("holds a secret, which is never saved")
        if cls in SCALARS or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
            return value
        if depth > _MAX_NESTING:
            raise NotPlainError("is nested too deeply")
        if cls is type and value in _TYPES:
            return ("type", value.__name__)
        if (item := self._inventory.by_id.get(id(value))) is not None:
            self.used.add(item.path)
            return ("item", item.path)
        if isinstance(value, enum.Enum):
            return ("enum", _name(cls), self.value(value.value, names, depth + 1))
        if cls in (tuple, frozenset):
            return (cls.__name__, [self.value(part, (*names, ""), depth + 1) for part in value])
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            pairs = zip(cls._fields, value, strict=True)
            return ("row", _name(cls), [self.value(v, (*names, k), depth + 1) for k, v in pairs])
        if cls in _PARSERS:
            return ("text", cls.__name__, str(value))
        if cls in _PARTS:
            return (cls.__name__, [self.value(getattr(value, n), (), 1) for n in _PARTS[cls]])
        if cls is bytes:
            return ("bytes", np.frombuffer(value, np.uint8).copy())
        if isinstance(value, np.generic):
            return ("scalar", self._array(np.asarray(value), names))
        if _is_method(value) and getattr(value.__self__, value.__name__, None) == value:
            return ("method", self.value(value.__self__, names, depth + 1), value.__name__)
        return ("new", self._number(value, names))

    def _check_secret(self, value: object, names: Names) -> None:
        if hide_in_data(value, names) is value:  # it may be a game's word, as `secret="crane"`
            names = ()
        if any(holds_secret(value, name, self._secrets) for name in names or [""]):
            raise NotPlainError("holds a secret, which is never saved")

    def _number(self, obj: Any, names: Names) -> int:
        if id(obj) in self._numbers:
            return self._numbers[id(obj)][0]
        kind, cls = kinds.kind_of(obj), type(obj)
        is_bound = kind is kinds.TENSOR and (obj.requires_grad or obj.device.type != "cpu")
        has_resources = hasattr(cls, "__del__") or kinds.comes_from(cls, ("mujoco",))
        if kind is None or is_bound or has_resources:
            raise NotPlainError(f"holds a {cls.__name__}, which is not plain data")
        number = len(self.new)
        self._numbers[id(obj)] = number, obj  # It is held, so that no other object takes its id.
        self.new.append(None)
        if kind is kinds.ARRAY and (view := self._view(obj, names)):
            self.new[number] = view
        elif isinstance(kind, kinds.Array):
            tag = "array" if kind is kinds.ARRAY else "tensor"
            self.new[number] = (tag, self.content(kind, obj, names))
        else:
            option = self.value(kind.option(obj), ())
            self.new[number] = ("object", _name(cls), option, self.content(kind, obj, names))
        return number

    def _view(self, array: np.ndarray, names: Names) -> Any:
        """A part of another array stays one, since the env may write through it."""
        base = array.base
        if type(base) is not np.ndarray or not base.flags.c_contiguous or base.dtype != array.dtype:
            return None
        is_known = id(base) in self._inventory.by_id or id(base) in self._numbers
        if not array.size or not (is_known or base.nbytes <= max(_VIEWED_BYTES, array.nbytes)):
            return None
        offset = array.ctypes.data - base.ctypes.data
        return ("view", self.value(base, names), offset, array.shape, array.strides)

    def content(self, kind: kinds.Kind, obj: object, names: Names) -> Any:
        """All that an object holds."""
        content = kind.read(obj)
        if isinstance(kind, kinds.Array):
            return self._array(content, names)
        if isinstance(kind, kinds.Keyed):
            return [(self.value(k, ()), self.value(v, (*names, k))) for k, v in content.items()]
        if not isinstance(kind, kinds.Listed):
            return content
        if len(content) >= _PACKED_FROM and set(map(type, content)) in ({float}, {int}, {bool}):
            packed = np.array(content)
            if packed.dtype.kind in "bi" or type(content[0]) is float:
                return packed
        if any(isinstance(each, str) for each in content):
            self._check_secret(content, ())  # As in ["--token", TOKEN].
        return [self.value(each, names) for each in content]

    def _array(self, array: np.ndarray, names: Names) -> Any:
        if array.dtype.kind in "biuf":
            return array.copy(order="K")
        if array.dtype.kind in "US":
            self._check_secret(np.unique(array).tolist(), names)
        raw = np.frombuffer(array.tobytes(), np.uint8).copy()
        return np.lib.format.dtype_to_descr(array.dtype), array.shape, raw


def _is_method(value: object) -> bool:
    if isinstance(value, types.BuiltinMethodType):
        return type(value.__self__) in (dict, list, set, random.Random)
    return isinstance(value, types.MethodType)


def _name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _named(classes: Iterable[type], name: str) -> type:
    return {cls.__name__: cls for cls in classes}[name]


class Decoder:
    """Makes the new objects of saved changes, of the `classes` that the env is known to use."""

    def __init__(self, inventory: Inventory, new: list[Any], classes: Iterable[type]) -> None:
        self._inventory, self._new = inventory, new
        self._classes = [*kinds.BUILT_IN, *classes]
        self._made: dict[int, Any] = {}

    def value(self, encoded: Any) -> Any:
        match encoded:
            case ("item", path):
                if path not in self._inventory.by_path:
                    raise ValueError(f"the env now has no {path}")
                return self._inventory.by_path[path].obj
            case ("new", number):
                return self._made[number] if number in self._made else self._make(number)
            case ("type", name):
                return _named(_TYPES, name)
            case ("enum", name, value):
                return self._class(name, enum.Enum)(self.value(value))
            case ("row", name, parts):
                return tuple.__new__(self._class(name, tuple), map(self.value, parts))
            case ("text", name, text):
                return _PARSERS[_named(_PARSERS, name)](text)
            case ("bytes", raw):
                return raw.tobytes()
            case ("scalar", array):
                return _array(array)[()]
            case ("method", owner, name):
                owner = self.value(owner)
                if name.startswith("__") or not _is_method(getattr(owner, name, None)):
                    raise ValueError(f"{type(owner).__name__} now has no method {name}")
                return getattr(owner, name)
            case ("tuple" | "frozenset" as name, parts):
                return _named((tuple, frozenset), name)(map(self.value, parts))
            case (str(name), parts):
                return _named(_PARTS, name)(*map(self.value, parts))
        return encoded

    def _class(self, name: tuple[str, str], base: type = object) -> Any:
        """One that the env is known to use, or else one from a package of the same helpers."""
        module, qualified = name
        # A script's classes are in `__main__` or not, depending on how it was started.
        modules = dict.fromkeys(map(kinds.module_of, self._classes))
        # Not all of PyTorch, Gymnasium or a network library, whose methods can do anything.
        own = [cls for cls in self._classes if is_users(cls) and not kinds.comes_from(cls, LINKS)]
        packages = {kinds.module_of(cls).partition(".")[0] for cls in own}
        found = [cls for cls in self._classes if cls.__qualname__ == qualified]
        for each in (module, *modules):
            scope: Any = sys.modules.get(each) if each.partition(".")[0] in packages else None
            for part in qualified.split("."):
                scope = getattr(scope, "__dict__", {}).get(part)
            found += [scope] if isinstance(scope, type) and scope.__qualname__ == qualified else []
        fitting = [cls for cls in found if issubclass(cls, base)]
        if not fitting:
            raise ValueError(f"the env's code now uses no class {name[1]}")
        return next((cls for cls in fitting if kinds.module_of(cls) == name[0]), fitting[0])

    def _make(self, number: int) -> Any:
        match self._new[number]:
            case ("view", base, offset, shape, strides):
                base = self.value(base)
                if base.dtype.hasobject:
                    raise ValueError("an array of objects has no views")
                obj = np.ndarray(shape, base.dtype, base.data, offset, strides)
            case ("array", array):
                obj = _array(array)
            case ("tensor", array):
                if "torch" not in sys.modules:
                    raise ValueError("the env's code now uses no tensors")
                obj = kinds.as_tensor(_array(array))
            case ("object", name, option, content):
                cls = self._class(name)
                kind = kinds.kind_of_class(cls)
                if kind is None or isinstance(kind, kinds.Array) or hasattr(cls, "__del__"):
                    raise ValueError(f"{cls.__name__} is not plain data")
                obj = self._made[number] = kind.create(cls, self.value(option))
                kind.write(obj, self.content(kind, obj, content))
            case _:
                raise ValueError("an object is of no known kind")
        self._made[number] = obj
        return obj

    def content(self, kind: kinds.Kind, obj: object, encoded: Any) -> Any:
        """What `kind.write` takes."""
        if isinstance(kind, kinds.Array):
            return _array(encoded)
        if isinstance(kind, kinds.Listed):
            is_packed = isinstance(encoded, np.ndarray)
            return encoded.tolist() if is_packed else [self.value(each) for each in encoded]
        if not isinstance(kind, kinds.Keyed):
            return encoded
        content = {self.value(key): self.value(value) for key, value in encoded}
        for name in content if isinstance(kind, kinds.Attributes) else ():
            if _is_reserved(obj, name):
                raise ValueError(f"{name} is not an attribute of {type(obj).__name__}")
        return content


def _is_reserved(obj: object, name: str) -> bool:
    """Whether the name is that of a method which the object's own code does not hide."""
    cls = type(obj)
    if name.startswith("__"):
        return hasattr(cls, name)
    is_method = isinstance(getattr(cls, name, None), types.FunctionType)
    return is_method and name not in {*getattr(obj, "__dict__", ()), *assigned_attributes(cls)}


def _array(encoded: np.ndarray | tuple[Any, tuple[int, ...], np.ndarray]) -> np.ndarray:
    if isinstance(encoded, np.ndarray):
        return encoded.copy(order="K")
    description, shape, raw = encoded
    dtype = np.lib.format.descr_to_dtype(description)
    return np.frombuffer(raw.tobytes(), dtype).reshape(shape).copy()
