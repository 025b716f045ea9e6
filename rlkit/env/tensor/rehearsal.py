"""Runs a tensor env's method before its first real call, to find what shapes cannot show."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.settings import TORCH_STATE, drawing_from
from rlkit.env.resuming import kinds
from rlkit.env.resuming.inventory import pickle_checksum
from rlkit.env.tensor.attributes import attributes_of
from rlkit.env.tensor.base import TensorEnv
from rlkit.spaces import leaves

# What PyTorch says when Python asks for the one value of a tensor that has many.
_NOT_BATCHED = (
    "more than one value is ambiguous",
    "only one element tensors",
    "elements cannot be converted to Scalar",
    "only integer tensors of a single",
)
_SEED = 0x5EED_1E55  # one that an env is unlikely to set itself
_HOW_TO_DRAW = (
    "Draw random numbers with torch.rand and its kin, on the CPU, and not from NumPy, `random` or "
    "a generator of your own."
)


@contextmanager
def drawing(seed: int) -> Iterator[None]:
    """Within this, PyTorch's random functions start from `seed`, and leave no trace."""
    with TORCH_STATE, drawing_from(torch.Generator().manual_seed(seed)):
        yield


def rehearse(env: TensorEnv, method: str, run: Callable[[], Any], own: dict[str, Tensor]) -> Any:
    """What `run` gives, which calls that method. The env's per-env tensors `own` are put back.

    Raises:
        ValueError: If the method changes the env's attributes, or does not repeat from a seed.
            Either would make a run differ from its resumed or repeated self.
    """
    name, results = f"{type(env).__name__}.{method}", []
    attributes = _attributes(env, own)
    before = {key: tensor.clone() for key, tensor in own.items()}
    outside = [_global_states()]
    for _ in range(2):
        try:
            with drawing(_SEED), torch.no_grad():
                results.append(run())
                has_seeded = torch.initial_seed() != _SEED
        except (RuntimeError, ValueError, TypeError) as error:
            if any(words in str(error) for words in _NOT_BATCHED):
                error.add_note(
                    f"{name} works on all envs at once. Write `torch.where(condition, a, b)` for "
                    "`if`, `&`, `|` and `~` for `and`, `or` and `not`, and torch's functions for "
                    "those of `math`."
                )
            raise
        outside.append(_global_states())
        if has_seeded:
            raise ValueError(
                f"{name} seeds PyTorch, so every call would draw the same numbers. Pass `seed` to "
                "rlkit.train or make_envs."
            )
        for key, tensor in own.items():
            tensor.copy_(before[key])
        for key, (value, version) in _attributes(env, own).items():
            if key in attributes and value is attributes[key][0] and version == attributes[key][1]:
                continue
            if isinstance(kinds.kind_of(value), kinds.Generator):
                raise ValueError(f"{name} draws from self.{key}. {_HOW_TO_DRAW}")
            raise ValueError(
                f"{name} changes self.{key}, which all envs share. Keep what changes during an "
                "episode in the state. Name in `per_env` what outlasts episodes, and change "
                "that in place, as with `+=` or `copy_`."
            )
    if outside[0] != outside[1] != outside[2]:
        raise ValueError(f"{name} draws from a global generator. {_HOW_TO_DRAW}")
    if not all(map(_is_same, leaves(results[0]), leaves(results[1]))):
        raise ValueError(f"{name} gave other results from the same seed. {_HOW_TO_DRAW}")
    return results[0]


def _global_states() -> object:
    return random.getstate(), pickle_checksum(np.random.get_state(legacy=False))


def _attributes(env: TensorEnv, own: dict[str, Tensor]) -> dict[str, tuple[object, object]]:
    """Each one, also of the class, and unless it is among `own` its `_version`."""
    named = attributes_of(env).items()
    return {key: (value, None if key in own else _version(value)) for key, value in named}


def _version(value: object, depth: int = 4) -> object:
    """Differs after a change in place, also of what a container holds."""
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version
    kind = kinds.kind_of(value)
    if isinstance(kind, kinds.Generator | kinds.Array):
        return pickle_checksum(kind.read(value))
    if isinstance(value, dict | list | tuple | set | deque) and depth:
        parts = value.values() if isinstance(value, dict) else value
        return [_version(part, depth - 1) for part in parts]
    return repr(value) if isinstance(value, int | float | str) else id(value)


def _is_same(first: object, second: object) -> bool:
    """What is no tensor is left for the checks of forms to explain."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return True
    return first.shape == second.shape and torch.equal(first.nan_to_num(), second.nan_to_num())
