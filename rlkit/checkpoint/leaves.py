"""Immutable values that hold no others, as JSON: bare where JSON is exact, else `[tag, ...]`."""

import base64
import datetime
import decimal
import enum
import math
import struct
from pathlib import Path, PurePath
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
_TIMES: dict[str, Any] = {
    cls.__name__: cls for cls in (datetime.date, datetime.time, datetime.datetime)
}


def encode_leaf(value: Any) -> Any:
    cls = type(value)
    if value is None or cls is bool or cls is str:
        return value
    if cls is int:
        return value if -(2**63) <= value < 2**63 else ["int", hex(value)]
    if cls is float:
        return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]
    if cls is complex:
        return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
    if cls is bytes:
        return ["bytes", base64.b64encode(value).decode()]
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
    if cls is torch.device:
        return ["device", str(value)]
    if isinstance(value, PurePath):
        return ["path", value.as_posix()]
    if cls in _TIMES.values():
        return [cls.__name__, value.isoformat()]
    if cls is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if cls is decimal.Decimal:
        return ["decimal", str(value)]
    return NOT_A_LEAF


def decode_leaf(value: object) -> Any:
    """Undo `encode_leaf` for a tagged value. Enums need their class: see `decode_enum`."""
    match value:
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["float", str(bits)]:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case ["complex", str(bits)]:
            return complex(*struct.unpack(">dd", bytes.fromhex(bits)))
        case ["bytes", str(text)]:
            return base64.b64decode(text, validate=True)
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
        case ["device", str(name)]:
            return torch.device(name)
        case ["path", str(text)]:
            return Path(text)
        case [str(kind), str(text)] if kind in _TIMES:
            return _TIMES[kind].fromisoformat(text)
        case ["timedelta", int(days), int(seconds), int(microseconds)]:
            return datetime.timedelta(days, seconds, microseconds)
        case ["decimal", str(text)]:
            return decimal.Decimal(text)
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
