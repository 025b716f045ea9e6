"""Checks what a tensor env's methods return, by shapes and dtypes alone.

These functions run inside captured steps, so they cost nothing once a step is compiled.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces.columns import ArraySpace, children
from rlkit.spaces.tensors import torch_dtype


class Form(NamedTuple):
    """The shape and dtype of a tensor with one row per env."""

    shape: tuple[int, ...]
    dtype: torch.dtype


Forms = Any
"""A `Form`, or a dict or list of them. A list stands for a tuple of tensors."""


def forms_of_space(space: spaces.Space, rows: int, name: str) -> Forms:
    """Raises `UnsupportedSpaceError` for a space whose values are not arrays of one shape."""
    if (parts := children(space)) is not None:
        forms = {key: forms_of_space(part, rows, name) for key, part in parts.items()}
        return list(forms.values()) if isinstance(space, spaces.Tuple) else forms
    if not isinstance(space, ArraySpace):
        raise UnsupportedSpaceError(
            f"{name} holds {space}, but tensors have fixed shapes. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of them. Pad what varies in size."
        )
    return Form((rows, *(space.shape or ())), torch_dtype(np.dtype(space.dtype)))


def forms_of(tree: object, rows: int, said: str) -> Forms:
    """Those of a state or an info. `said` starts an error, as in "Chase.reset returned state"."""
    if isinstance(tree, dict):
        if odd := [key for key in tree if type(key) is not str]:
            raise TypeError(f"{said} with the key {odd[0]!r}. Keys must be strings.")
        return {key: forms_of(part, rows, f"{said}[{key!r}]") for key, part in tree.items()}
    tensor = _tensor(tree, said)
    if tuple(tensor.shape[:1]) != (rows,):
        raise ValueError(
            f"{said} of shape {list(tensor.shape)}, but its first axis must have one row for each "
            f"of the {rows} envs. Keep what all envs share in an attribute."
        )
    return Form(tuple(tensor.shape), tensor.dtype)


def fitted(value: Any, forms: Forms, said: str, source: str, casts: bool) -> Any:
    """`value` as a tensor or nested dicts, if it has the `forms` that `source` set.

    With `casts`, any dtype will do but a float in place of an integer.
    """
    if type(forms) is list:
        if not isinstance(value, tuple | list) or len(value) != len(forms):
            raise TypeError(f"{said} as {_kind(value)}, but {source} has {len(forms)} parts.")
        value, forms = ({str(n): part for n, part in enumerate(each)} for each in (value, forms))
    if type(forms) is dict:
        if not isinstance(value, dict):
            raise TypeError(f"{said} as {_kind(value)}, but {source} is a dict of {list(forms)}.")
        parts = {str(key): part for key, part in value.items()}
        if parts.keys() != forms.keys():
            raise ValueError(
                f"{said} with the keys {list(parts)}, but {source} has {list(forms)}. Return the "
                "same keys every time."
            )
        return {k: fitted(parts[k], f, f"{said}[{k!r}]", source, casts) for k, f in forms.items()}
    tensor = _tensor(value, said)
    if tuple(tensor.shape) != forms.shape:
        raise ValueError(
            f"{said} of shape {list(tensor.shape)}, but {source} asks for {list(forms.shape)}: a "
            f"row of shape {list(forms.shape[1:])} for each of {forms.shape[0]} envs."
            + _broadcast_hint(tensor, forms)
        )
    loses = tensor.is_floating_point() and not forms.dtype.is_floating_point
    if tensor.dtype != forms.dtype and (loses or not casts):
        raise TypeError(
            f"{said} as {tensor.dtype}, but {source} has {forms.dtype}. Cast one of them."
        )
    return tensor.to(forms.dtype)


def as_given(columns: Any, forms: Forms) -> Any:
    """Nested dicts of tensors as a user's method takes them: copies, in the space's dtypes."""
    if type(forms) is list:
        return tuple(as_given(columns[str(n)], form) for n, form in enumerate(forms))
    if type(forms) is dict:
        return {key: as_given(columns[key], form) for key, form in forms.items()}
    return columns.to(forms.dtype, copy=True)


def split_step(result: object, name: str) -> tuple[Any, Any, Any, dict[str, Any]]:
    """What `step` returned as the state, the reward, `terminated` and the info."""
    parts = list(result) if isinstance(result, tuple | list) else [result]
    if len(parts) == 3:
        parts.append({})
    if len(parts) != 4 or not isinstance(parts[3], dict):
        raise TypeError(
            f"{name}.step returned {', '.join(_kind(part) for part in parts)}. Return `state, "
            "reward, terminated`, and optionally an info dict. The observation comes from "
            "`observe`, and `truncated` from `max_episode_steps`."
        )
    return parts[0], parts[1], parts[2], parts[3]


def for_all(value: Any, rows: int, device: torch.device) -> Any:
    """A Python number stands for the same value in every env."""
    if isinstance(value, dict):
        return {key: for_all(part, rows, device) for key, part in value.items()}
    is_number = isinstance(value, bool | int | float)
    return torch.full((rows,), value, device=device) if is_number else value


def _tensor(value: object, said: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{said} as {_kind(value)}. Make it a tensor with one row per env.")
    return value


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _broadcast_hint(tensor: Tensor, form: Form) -> str:
    rows = form.shape[0]
    if tuple(tensor.shape[:2]) == (rows, rows) and len(form.shape) <= 2 and rows > 1:
        return (
            f" Shapes [{rows}] and [{rows}, 1] broadcast to [{rows}, {rows}]: an action of a Box "
            "keeps its last axis, so take `action[:, 0]`."
        )
    return " A reduction such as `sum` or `any` needs a `dim`." if not tensor.ndim else ""
