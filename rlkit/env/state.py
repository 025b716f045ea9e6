"""Pieces of env snapshots: plain data, generator states and fingerprints of observations."""

import hashlib
from collections import deque
from typing import Any, Protocol, TypeGuard

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.spaces.columns import MAX_DEPTH

_SCALARS = (type(None), bool, int, float, str, np.number, np.bool_)


def is_plain(value: object, depth: int = 0) -> bool:
    """Whether a checkpoint can hold `value` without naming any class."""
    if depth > MAX_DEPTH:
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    if type(value) is dict:
        return all(type(k) in (str, int) and is_plain(v, depth + 1) for k, v in value.items())
    if type(value) is list or type(value) is tuple or type(value) is deque:
        return all(is_plain(item, depth + 1) for item in value)
    return isinstance(value, _SCALARS)


class SelfSaving(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: object, /) -> None: ...


def has_hooks(env: object) -> TypeGuard[SelfSaving]:
    """Whether this very layer saves its own state. Wrappers may forward lookups; classes do not."""
    return hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict")


def generator_state(owner: object) -> dict[str, Any] | None:
    """Of Gymnasium's `owner.np_random` only. Reading creates it, so unseeded envs have one."""
    generator = getattr(owner, "np_random", None)
    return dict(generator.bit_generator.state) if type(generator) is np.random.Generator else None


def set_generator_state(owner: gymnasium.Env | spaces.Space, state: dict[str, Any] | None) -> None:
    if state is not None:
        owner.np_random.bit_generator.state = state


def _nodes(space: object) -> list[spaces.Space]:
    """A space and all spaces inside it, each of which has its own generator."""
    if not isinstance(space, spaces.Space):
        return []
    parts = getattr(space, "spaces", ())
    parts = [parts[key] for key in sorted(parts, key=str)] if isinstance(parts, dict) else parts
    inner = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
    return [space, *(node for part in (*parts, *inner) for node in _nodes(part))]


def space_state(space: object) -> list[Any]:
    return [generator_state(node) for node in _nodes(space)]


def set_space_state(space: object, states: list[Any]) -> None:
    for node, state in zip(_nodes(space), states, strict=False):
        set_generator_state(node, state)


def fingerprint(value: object, opens_deques: bool = True) -> str:
    """A digest that is equal for equal observations, in any process.

    The digests in checkpoints are made without `opens_deques`, so all deques are equal in them.
    """
    digest = hashlib.sha256()

    def feed(value: object, depth: int) -> None:
        if depth > MAX_DEPTH:
            return
        if isinstance(value, dict):
            value = sorted(value.items(), key=lambda item: str(item[0]))
        elif hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype != object:
                return digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
            value = array.ravel().tolist()
        if isinstance(value, list | tuple) or (opens_deques and isinstance(value, deque)):
            for item in value:
                feed(item, depth + 1)
        elif isinstance(value, (*_SCALARS, bytes)):
            digest.update(repr(value).encode())
        else:
            # Private attributes may be caches, which differ between equal objects.
            fields = getattr(value, "__dict__", {})
            public = {key: item for key, item in fields.items() if key[0] != "_" and is_plain(item)}
            feed((type(value).__name__, public), depth + 1)

    feed(value, 0)
    return digest.hexdigest()
