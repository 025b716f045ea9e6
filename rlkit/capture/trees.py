"""The nests in which a compiled function takes and returns tensors, taken apart and rebuilt."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

Form: TypeAlias = tuple[Any, ...]
"""A container's type, its keys if it has any, and its parts' forms; or None and a leaf's tag."""
Builder = Callable[[], Any]


def _attributes(value: Any) -> dict[str, object] | None:
    """Those of a record, such as a dataclass or a Batch."""
    kind = type(value)
    if is_dataclass(kind) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    is_record = is_dataclass(kind) or kind is SimpleNamespace or hasattr(kind, "keys")
    is_plain = is_record and not isinstance(value, dict | nn.Module) and kind.__dictoffset__
    return vars(value) if is_plain else None


def _is_batch(value: object, depth: int = 8) -> bool:
    """Whether it holds data, which is new at each call. A config or an agent lasts."""
    if isinstance(value, Tensor | np.ndarray):
        return True
    entries = value if isinstance(value, dict) else _attributes(value) or {}
    parts = value if isinstance(value, list | tuple) else entries.values()
    if not depth or any(isinstance(part, nn.Module | Optimizer) for part in parts):
        return False
    return any(_is_batch(part, depth - 1) for part in parts)


def form_of(value: Any, leaf: Callable[[Any], object], all_records: bool = False) -> Form:
    """Calls `leaf` on each leaf, in order. Without `all_records`, one with no data is a leaf."""
    kind = type(value)
    if kind is Tensor:
        return None, leaf(value)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([form_of(part, leaf, all_records) for part in value])
    if issubclass(kind, dict):
        is_plain = kind is not defaultdict and not (kind.__dictoffset__ and vars(value))
        entries = value if is_plain else None
    elif (entries := _attributes(value)) and not (all_records or _is_batch(value)):
        entries = None
    if entries is None:
        return None, leaf(value)
    parts = [form_of(part, leaf, all_records) for part in entries.values()]
    return kind, tuple(entries), tuple(parts)


def builder(form: Form, leaf: Callable[[Any], Builder]) -> Builder:
    """What makes a new nest of this form. `leaf` gives what makes each leaf, from its tag."""
    if form[0] is None:
        return leaf(form[1])
    kind, keys, parts = form[0], form[1], [builder(part, leaf) for part in form[2]]
    if keys is None:
        make: Any = getattr(kind, "_make", kind)
        return lambda: make([part() for part in parts])
    entries = list(zip(keys, parts, strict=True))
    if kind is dict:
        return lambda: {key: part() for key, part in entries}
    base: Any = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
    put = object.__setattr__ if base is object else base.__setitem__

    def build() -> object:
        made = kind.__new__(kind)
        for key, part in entries:
            if base is object and kind.__dictoffset__:
                vars(made)[key] = part()
            else:
                put(made, key, part())
        return made

    return build


def unpacker(form: Form) -> Callable[[Any, list[Any]], bool]:
    """What adds a nest's leaves to a list, and says whether it has the containers of this form."""
    kind, keys, parts = form
    inner = [None if part[0] is None else unpacker(part) for part in parts]
    is_flat, is_dict = not any(inner), issubclass(kind, dict)

    def unpack(value: Any, leaves: list[Any]) -> bool:
        if type(value) is not kind:
            return False
        if keys is not None:
            entries = value if is_dict else _attributes(value) or {}
            if tuple(entries) != keys:
                return False
            value = entries.values()
        if len(value) != len(parts):
            return False
        if is_flat:
            leaves += value
            return True
        for part, unpack_part in zip(value, inner, strict=True):
            if unpack_part is None:
                leaves.append(part)
            elif not unpack_part(part, leaves):
                return False
        return True

    return unpack


def tags_of(form: Form) -> list[Any]:
    """Those of its leaves, in order."""
    return [form[1]] if form[0] is None else [tag for part in form[2] for tag in tags_of(part)]


def kinds_in(form: Form) -> list[type]:
    """The types of its containers."""
    return [] if form[0] is None else [form[0], *(k for part in form[2] for k in kinds_in(part))]
