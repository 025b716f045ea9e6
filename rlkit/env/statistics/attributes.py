"""The data in a user's wrapper, callback or function: as plain values, and what has changed."""

import copy
import enum
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.layers import inner_of
from rlkit.env.resuming import kinds
from rlkit.env.state import fingerprint, is_plain
from rlkit.redaction import holds_secret

_CONSTANTS = (
    *(spaces.Space, np.dtype, enum.Enum, set, frozenset, types.FunctionType, np.ufunc, type),
    *(np.random.Generator, np.random.RandomState, random.Random),
)
_LISTS = (list, tuple, deque)
_RLKITS_OWN = ("_changes", "_rlkit_learners")
_MOST_BYTES = 1 << 23  # A larger array is a dataset or the like, and too costly to watch.
_MOST_NESTING = 6
_OPAQUE: Any = object()
_OF_OBJECT = "__object__"  # The key that tells an object's attributes from a dict.


class DataWatch:
    """Tells which values, as `data_in` gives them, differ from the `first` ones."""

    def __init__(self, first: dict[str, Any]) -> None:
        self.first = fingerprints(first)
        self.loaded: set[str] = set()
        """The names that a checkpoint has set. They count as changed from then on."""

    def changed(self, values: dict[str, Any]) -> dict[str, Any]:
        """Secrets are left out."""
        names = self.loaded | dict(fingerprints(values).items() - self.first.items()).keys()
        return {k: v for k, v in values.items() if k in names and not holds_secret(v, k)}


def fingerprints(values: dict[str, Any]) -> dict[str, str]:
    return {name: fingerprint(value) for name, value in values.items()}


def values_of(wrapper: object) -> dict[str, Any]:
    """Copies of the attributes that are data, with a dict of attributes for each object."""
    inner = inner_of(wrapper)
    fields = vars(wrapper).items()
    return data_in({k: v for k, v in fields if v is not inner and k not in _RLKITS_OWN})


def data_in(items: dict[str, Any]) -> dict[str, Any]:
    values = {name: _value_of(item, _MOST_NESTING) for name, item in items.items()}
    return {name: value for name, value in values.items() if value is not _OPAQUE}


def with_value(item: Any, value: Any) -> Any:
    """What stands for `item` once it has `value`. Objects are changed in place."""
    if is_unbuilt(item, value):
        return None
    if (kind := kinds.kind_of(item)) is kinds.TENSOR:
        return item.new_tensor(value)
    if is_plain(item):
        return copy.deepcopy(value)
    if type(item) in _LISTS:
        return type(item)(map(with_value, item, value))
    if not isinstance(kind, kinds.Keyed):
        raise TypeError(f"A wrapper holds a {type(item).__name__} where training's held data.")
    content = kind.read(item)
    for key, part in value.items():
        if is_assignable(item, key):
            content[key] = with_value(content.get(key), part)
    kind.write(item, content)
    return item


def is_unbuilt(item: object, value: object) -> bool:
    """Whether `value` is for an object that its owner makes only when it first needs it."""
    return item is None and isinstance(value, dict) and _OF_OBJECT in value


def is_assignable(owner: object, key: str) -> bool:
    """Values may come from a file, which must not replace a method."""
    is_dict = isinstance(owner, dict)
    return is_dict or not (key[:2] == "__" or callable(getattr(type(owner), key, None)))


def is_constant(item: object) -> bool:
    """Whether it is a setting or a generator, and so no statistic."""
    are_spaces = type(item) is list and all(isinstance(part, spaces.Space) for part in item)
    return isinstance(item, _CONSTANTS) or (are_spaces and bool(item))


def copied(item: object) -> Any:
    """A deep copy that shares only loggers, locks and the like."""
    shared = {id(part): part for part in parts_of(item) if kinds.is_inert(part)}
    return copy.deepcopy(item, shared)


def parts_of(item: object, depth: int = _MOST_NESTING + 1) -> Iterator[Any]:
    """`item` and all within it, apart from plain data."""
    if depth and not is_plain(item):
        yield item
        for part in () if is_constant(item) else (_content(item) or {}).values():
            yield from parts_of(part, depth - 1)


def _content(item: Any) -> dict[Any, Any] | None:
    if type(item) in _LISTS:
        return dict(enumerate(item))
    kind = kinds.kind_of(item)
    is_live = hasattr(type(item), "step") or hasattr(type(item), "__del__")
    is_data = isinstance(item, dict) or (kind is kinds.ATTRIBUTES and not is_live)
    return kind.read(item) if kind and is_data else None


def _value_of(item: Any, depth: int) -> Any:
    if kinds.kind_of(item) is kinds.TENSOR and item.is_leaf:
        item = kinds.TENSOR.read(item)
    if isinstance(item, np.ndarray) and item.nbytes > _MOST_BYTES:
        return _OPAQUE
    if is_plain(item):
        return copy.deepcopy(item)
    content = _content(item) if depth and not is_constant(item) else None
    if content is None or any(type(key) not in (str, int) for key in content):
        return _OPAQUE
    if not (is_list := type(item) in _LISTS):
        content = {k: v for k, v in content.items() if not (is_constant(v) or kinds.is_inert(v))}
    values = {key: _value_of(part, depth - 1) for key, part in content.items()}
    if any(value is _OPAQUE for value in values.values()):
        return _OPAQUE
    if is_list:
        return list(values.values())
    return values if isinstance(item, dict) else {**values, _OF_OBJECT: True}
