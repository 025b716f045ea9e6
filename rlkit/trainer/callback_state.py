"""What a run's callbacks remember, as plain values for its checkpoints."""

import copy
import inspect
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch

from rlkit.checkpoint.classes import opted_out
from rlkit.env.state import fingerprint, has_hooks, is_plain
from rlkit.env.statistics.attributes import DataWatch, data_in, with_value
from rlkit.errors import CheckpointError
from rlkit.spaces import tree_map

# Objects whose state is not in their attributes: how to read it as data, and to put it back.
# These forms are what checkpoints hold for callbacks. An env's objects have others, in `kinds`.
_STATEFUL: dict[type, tuple[Callable[[Any], object], Callable[[Any, Any], object]]] = {
    np.random.Generator: (
        lambda item: item.bit_generator.state,
        lambda item, state: setattr(item.bit_generator, "state", state),
    ),
    np.random.RandomState: (lambda item: item.get_state(False), np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, lambda item, x: item.set_state(_tensors(x))),
    **dict.fromkeys(
        (torch.nn.Module, torch.optim.Optimizer),
        (lambda item: dict(item.state_dict()), lambda item, x: item.load_state_dict(_tensors(x))),
    ),
}


class CallbackStates:
    """A saved state goes to the callback of the same class name; several of one class, in order."""

    def __init__(self, callbacks: Iterable[object]) -> None:
        self._states: dict[str, _State] = {}
        counts: Counter[str] = Counter()
        for callback in callbacks:
            counts[name := type(callback).__name__] += 1
            self._states[f"{name} {counts[name]}"] = _State(callback)

    def read(self) -> dict[str, Any]:
        return {key: state.read() for key, state in self._states.items()}

    def write(self, saved: object) -> list[str]:
        """Returns the reasons why the resume is inexact."""
        if not isinstance(saved, dict) or not all(map(_is_sound, saved.values())):
            raise CheckpointError("The checkpoint's description of its callbacks is malformed.")
        reasons = []
        for key, state in self._states.items():
            if key in saved:
                state.write(saved[key])
                reasons += [
                    f"{key.split()[0]}.{name} was not plain data. Give that callback state_dict "
                    "and load_state_dict, or name the attribute in its _unsaved"
                    for name in saved[key]["lost"]
                ]
        return reasons


class _State:
    """Only what has changed since the run got the callback, so a resume may bring new settings."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._objects = {name: item for name, item in self._items().items() if not is_plain(item)}
        self._first = self._values()
        self._watch = DataWatch(self._first)

    def read(self) -> dict[str, Any]:
        if has_hooks(self._callback):
            return {"own": self._callback.state_dict(), "values": {}, "lost": []}
        values = self._values()
        # An object that the callback came with and that was never data, such as a file, is a tool.
        tools = self._objects.keys() - self._first.keys()
        lost = [name for name in self._items() if name not in values and name not in tools]
        return {"values": self._watch.changed(values), "lost": lost}

    def write(self, saved: dict[str, Any]) -> None:
        if has_hooks(self._callback):
            if "own" in saved:
                self._callback.load_state_dict(saved["own"])
            return
        self._watch.loaded = set(saved["values"])
        items, values = self._items(), self._values()
        for name, value in (self._first | saved["values"]).items():
            is_same = name in values and fingerprint(value) == fingerprint(values[name])
            # A file must not hide a method, nor replace what is no data here.
            member = inspect.getattr_static(self._callback, name, None)
            is_new = name not in items and isinstance(member, MemberDescriptorType | None)
            if (name in values or is_new) and not is_same:
                filled = _filled(items.get(name), copy.deepcopy(value))
                object.__setattr__(self._callback, name, filled)

    def _items(self) -> dict[str, Any]:
        """Its attributes, with those of its class and its slots, but no methods or properties."""
        callback, skipped = self._callback, opted_out(type(self._callback))
        return {
            name: getattr(callback, name)
            for name, item in (() if has_hooks(callback) else inspect.getmembers_static(callback))
            if not name.startswith(("__", "_abc_")) and name not in skipped
            if isinstance(item, MemberDescriptorType) or not hasattr(type(item), "__get__")
            if hasattr(callback, name)
        }

    def _values(self) -> dict[str, Any]:
        """An object counts only if a new callback would have one too, to take its values."""
        items, first = self._items(), self._objects
        names = (n for n, x in items.items() if is_plain(x) or type(x) is type(first.get(n)))
        return data_in({name: _as_data(items[name]) for name in names})


def _is_sound(saved: object) -> bool:
    if not (isinstance(saved, dict) and isinstance(saved.get("values"), dict)):
        return False
    return isinstance(saved.get("lost"), list) and all(type(n) is str for n in saved["values"])


def _as_data(item: object) -> object:
    for kind, (read, _) in _STATEFUL.items():
        if isinstance(item, kind):
            return read(item)
    return sorted(item, key=repr) if isinstance(item, set) else item


def _filled(item: object, value: Any) -> object:
    """`item` with that value: in place where it can be, since the user may hold it too."""
    if writers := [write for kind, (_, write) in _STATEFUL.items() if isinstance(item, kind)]:
        writers[0](item, value)
    elif isinstance(item, set) or (type(item) is type(value) is dict and is_plain(item)):
        item.clear()
        item.update(value)
    elif isinstance(item, list | deque) and type(item) is type(value) and is_plain(item):
        item.clear()
        item.extend(value)
    else:
        return with_value(item, value)
    return item


def _tensors(state: object) -> object:
    arrays = np.ndarray | np.generic
    return tree_map(lambda leaf: torch.tensor(leaf) if isinstance(leaf, arrays) else leaf, state)
