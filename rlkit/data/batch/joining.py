"""Stack or concatenate nested dicts of a Batch's leaves, filling in the keys that some lack."""

from typing import Any

import numpy as np

from rlkit.data.batch import leaves
from rlkit.data.batch.leaves import Tree, is_reserved


def join(parts: list[Tree], lengths: list[int] | None, axis: int, path: str = "") -> Tree:
    """Concatenate parts of the given lengths or, without lengths, stack them."""
    joined: Tree = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        values = [part.get(key, {}) for part in parts]
        given = [value for value in values if value is not None and not is_reserved(value)]
        if not given and any(value is None for value in values):
            joined[key] = np.empty(len(parts), object) if lengths is None else None
        elif all(type(value) is dict for value in given):
            nested: list[Tree] = [{} if value is None else value for value in values]
            joined[key] = join(nested, lengths, axis, f"{path}{key}.")
        else:
            try:
                joined[key] = _join_leaves(values, given, lengths, axis)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Cannot join key {path + key!r}: {error}.") from None
    return joined


def _join_leaves(values: list[Any], given: list[Any], lengths: list[int] | None, axis: int) -> Any:
    if any(type(value) is dict for value in given):
        raise ValueError("it is nested in some parts and a plain value in others")
    model, shape = given[0], leaves.shape_of(given[0])
    if lengths is None:
        if axis != 0 and len(given) < len(values):
            raise ValueError(f"some parts lack it, and gaps are filled on axis 0 only, not {axis}")
        if len({leaves.shape_of(value) for value in given}) > 1:
            model, shape = None, ()
        filled = [leaves.blank_like(model, shape) if is_reserved(v) else v for v in values]
        return leaves.stack(filled, axis)
    filled = []
    for value, length in zip(values, lengths, strict=True):
        if value is not None and not is_reserved(value):
            filled.append(value)
        elif length:
            filled.append(leaves.blank_like(model, (length, *shape[1:])))
    return leaves.concatenate(filled)
