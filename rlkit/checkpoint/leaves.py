"""Immutable values that hold no others, as JSON: bare where JSON is exact, else `[tag, ...]`."""

import enum
import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePath
from struct import pack, unpack
from typing import Any

import numpy as np
import torch

from rlkit.checkpoint import arrays, classes

NOT_A_LEAF: Any = object()

# Classes that serve as data: a dtype given as `np.float32`, the factory of a defaultdict.
_TYPES: dict[str, type] = {
    **{cls.__name__: cls for cls in (bool, int, float, str, list, dict, set, tuple, object)},
    **{f"numpy.{np.dtype(code).name}": np.dtype(code).type for code in "?bBhHiIlLqQefdFD"[::-1]},
    "numpy.int64": np.int64,
    "numpy.uint64": np.uint64,
}
_TYPE_NAMES = {cls: name for name, cls in _TYPES.items()}
_TIMES: tuple[Any, ...] = (date, time, datetime)
# What is written as `[tag, text]`: by tag, its type and the functions to text and back.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "int": (int, hex, lambda digits: int(digits, 16)),
    "float": (float, lambda x: pack(">d", x).hex(), lambda t: unpack(">d", bytes.fromhex(t))[0]),
    "bytes": (bytes, lambda data: b64encode(data).decode(), partial(b64decode, validate=True)),
    "device": (torch.device, str, torch.device),
    "decimal": (Decimal, str, Decimal),
    **{cls.__name__: (cls, cls.isoformat, cls.fromisoformat) for cls in _TIMES},
}
_TAGS = {cls: tag for tag, (cls, _, _) in _AS_TEXT.items()}


def encode_leaf(value: Any) -> Any:
    cls = type(value)
    if value is None or cls is bool or cls is str:
        return value
    if (cls is int and -(2**63) <= value < 2**63) or (cls is float and math.isfinite(value)):
        return value
    if (tag := _TAGS.get(cls)) is not None:
        return [tag, _AS_TEXT[tag][1](value)]
    if cls is complex:
        return ["complex", pack(">dd", value.real, value.imag).hex()]
    if cls is range:
        return ["range", hex(value.start), hex(value.stop), hex(value.step)]
    if cls is torch.Size:
        return ["size", list(value)]
    if cls is type and value in _TYPE_NAMES:
        return ["type", _TYPE_NAMES[value]]
    if isinstance(value, enum.Enum):
        member = value.value if isinstance(value, enum.Flag) else value.name
        return ["enum", classes.class_name(cls), member]
    if isinstance(value, np.generic) and arrays.is_storable(value.dtype):
        array = np.asarray(value)
        return ["scalar", array.dtype.str, array.tobytes().hex()]
    if isinstance(value, np.dtype) and arrays.is_storable(value):
        return ["dtype", value.str]
    if cls is torch.dtype and arrays.torch_dtype_name(value) in arrays.TORCH_DTYPES:
        return ["torch.dtype", arrays.torch_dtype_name(value)]
    if isinstance(value, PurePath):
        return ["path", value.as_posix()]
    if cls is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    return NOT_A_LEAF


def decode_leaf(value: object) -> Any:
    """Undo `encode_leaf` for a tagged value. Enums need their class: see `decode_enum`."""
    match value:
        case [str(tag), str(text)] if tag in _AS_TEXT:
            return _AS_TEXT[tag][2](text)
        case ["complex", str(bits)]:
            return complex(*unpack(">dd", bytes.fromhex(bits)))
        case ["range", str(start), str(stop), str(step)]:
            return range(int(start, 16), int(stop, 16), int(step, 16))
        case ["size", list(sizes)]:
            return torch.Size(sizes)
        case ["type", str(name)]:
            return _TYPES[name]
        case ["scalar", str(dtype), str(bits)]:
            array = np.frombuffer(bytes.fromhex(bits), arrays.parse_dtype(dtype)).reshape(())
            arrays.check_items(array)
            return array[()]
        case ["dtype", str(dtype)]:
            return arrays.parse_dtype(dtype)
        case ["torch.dtype", str(name)]:
            return arrays.TORCH_DTYPES[name]
        case ["path", str(text)]:
            return Path(text)
        case ["timedelta", int(days), int(seconds), int(microseconds)]:
            return timedelta(days, seconds, microseconds)
    raise ValueError("not a known kind of value")


def decode_enum(cls: type, member: Any) -> enum.Enum:
    if issubclass(cls, enum.Flag):
        return cls(int(member))
    if issubclass(cls, enum.Enum):
        return cls[member]
    raise ValueError(f"{cls.__name__} is not an enum")


def encode_key(key: object) -> Any:
    """A dict key or a set member: a leaf or a tuple of keys, else NOT_A_LEAF."""
    if type(key) is not tuple:
        return encode_leaf(key)
    items = [encode_key(item) for item in key]
    return NOT_A_LEAF if any(item is NOT_A_LEAF for item in items) else ["tuple", items]
