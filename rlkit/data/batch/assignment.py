"""Check an assignment to some rows of a Batch, and work out what each leaf is to take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit.data.batch import leaves
from rlkit.data.batch.leaves import ARRAYS, NUMBERS, Tree, is_reserved, shape_of


def plan_assignment(
    target: Tree, index: object, source: Tree, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf's path, with the value for its rows; for a distribution, with its successor."""
    for key in source:
        if key not in target:
            raise ValueError(
                f"Cannot assign key {_name(*path, key)}, which the target lacks. "
                "Create it for all rows first, or join with Batch.cat."
            )
    for key, leaf in target.items():
        value, place = source.get(key, {}), (*path, key)
        if type(leaf) is dict:
            if type(value) is not dict:
                raise ValueError(f"Cannot assign a plain value to the nested key {_name(*place)}.")
            yield from plan_assignment(leaf, index, value, place)
        elif leaf is not None or not (value is None or is_reserved(value)):
            try:
                value = _prepare(leaf, index, value)
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"Cannot assign to key {_name(*place)}: {error}.") from None
            yield place, value


def _name(*path: str) -> str:
    return repr(".".join(path))


def _prepare(leaf: object, index: Any, value: object) -> Any:
    def replace_rows(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        result = old.clone()
        result[index] = _fit(old, index, new)
        return result

    if is_reserved(value):
        value = leaves.blank_like(leaf, ())
    if isinstance(leaf, Distribution):
        return leaves.map_distributions(replace_rows, leaf, value)
    return _fit(leaf, index, value)


def _fit(leaf: object, index: Any, value: object) -> Any:
    """`value` in the form that `leaf[index]` takes. Raises where assigning would lose data."""
    if not isinstance(leaf, ARRAYS):
        raise IndexError("it holds a single value, which has no rows")
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        target = np.broadcast_to(False, leaf.shape)[index].shape
        if not target:
            return value
    else:
        target = tuple(leaf[index].shape)
        if not isinstance(value, (*ARRAYS, *NUMBERS)):
            raise ValueError(f"it holds {leaf.dtype} numbers and cannot take {value!r}")
        given: Any
        if isinstance(leaf, torch.Tensor):
            given = torch.as_tensor(value, device=leaf.device)
            value, exact = given.to(leaf.dtype), not leaf.is_floating_point()
        else:
            given = value.detach().cpu().numpy() if torch.is_tensor(value) else np.asarray(value)
            with np.errstate(invalid="ignore"):
                value, exact = given.astype(leaf.dtype, copy=False), leaf.dtype.kind in "biu"
        if exact and value is not given and (value != given).any():
            raise ValueError(f"it holds {leaf.dtype}, which cannot represent the new value")
    shape = shape_of(value)
    while len(shape) > len(target) and shape[0] == 1:
        shape = shape[1:]
    fits = all(new in (1, old) for new, old in zip(shape[::-1], target[::-1], strict=False))
    if len(shape) > len(target) or not fits:
        raise ValueError(f"the selection has shape {target}, the new value {shape_of(value)}")
    return value
