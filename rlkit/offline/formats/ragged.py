"""A column of sets or graphs as a few flat arrays, and back.

As objects, each of its many small arrays would be an entry of the file.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from rlkit.spaces import object_array

Packed = list[Any]
"""The name of a form, and then its parts."""

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "graph": GraphInstance._make}
_NAMES: dict[type, str] = {tuple: "tuple", list: "list", GraphInstance: "graph"}


def pack(values: Sequence[Any]) -> Packed:
    """`unpack` gives values of the same types, dtypes and shapes."""
    forms = [_form(value) for value in values]
    numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
    if len(numbers) > 1:
        groups: list[list[Any]] = [[] for _ in numbers]
        for form, value in zip(forms, values, strict=True):
            groups[numbers[form]].append(value)
        return ["mixed", np.array([numbers[form] for form in forms]), *map(pack, groups)]
    match forms[:1]:
        case [("arrays", *_)]:
            return ["arrays", np.array([len(value) for value in values]), np.concatenate(values)]
        case [("scalars" | "numbers" as name, _)]:
            return [name, np.array(values)]
        case [("dicts", keys)]:
            return ["dicts", {key: pack([value[key] for value in values]) for key in keys}]
        case [("tuple" | "list" | "graph" as name,)]:
            lengths = np.array([len(value) for value in values])
            return [name, lengths, pack([*chain.from_iterable(values)])]
    return ["objects", object_array(values)]


def unpack(packed: object) -> list[Any]:
    """The values.

    Raises:
        ValueError, TypeError: If `pack` could not have given it.
    """
    match packed:
        case ["objects" | "scalars", np.ndarray(ndim=1) as values]:
            return list(values)
        case ["numbers", np.ndarray(ndim=1) as values]:
            return values.tolist()
        case ["arrays", lengths, np.ndarray() as flat]:
            return np.split(flat, np.cumsum(_checked(lengths, len(flat))[:-1], dtype=int))
        case ["dicts", dict(fields)]:
            rows = zip(*map(unpack, fields.values()), strict=True)
            return [dict(zip(fields, row, strict=True)) for row in rows]
        case ["tuple" | "list" | "graph" as name, lengths, inner]:
            items = unpack(inner)
            make, rest = _CONTAINERS[name], iter(items)
            return [make(islice(rest, length)) for length in _checked(lengths, len(items))]
        case ["mixed", np.ndarray(ndim=1) as numbers, *parts]:
            groups = [unpack(part)[::-1] for part in parts]
            if np.array_equal(np.sort(numbers), np.repeat(range(len(parts)), [*map(len, groups)])):
                return [groups[number].pop() for number in numbers.tolist()]
    raise ValueError("a packed column has no known form")


def _form(value: Any) -> tuple[Any, ...]:
    """Values of one form are packed together."""
    kind = type(value)
    if kind is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return "arrays", value.dtype, value.shape[1:]
    if isinstance(value, np.number | np.bool_):
        return "scalars", kind
    if kind in (bool, float) or (kind is int and abs(value) < 2**63):
        return "numbers", kind
    if kind is dict and value:
        return "dicts", tuple(value)
    return (_NAMES.get(kind, "objects"),)


def _checked(lengths: object, total: int) -> list[int]:
    counts = lengths.tolist() if isinstance(lengths, np.ndarray) and lengths.ndim == 1 else [-1]
    if min(counts) < 0 or sum(counts) != total:
        raise ValueError("the lengths of a packed column do not fit its values")
    return counts
