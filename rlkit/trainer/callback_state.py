"""What a run's callbacks remember, as plain values for its checkpoints."""

import copy
import random
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlkit.checkpoint.classes import opted_out
from rlkit.env.state import fingerprint, has_hooks, is_plain
from rlkit.env.statistics.attributes import DataWatch, data_in, with_value
from rlkit.errors import CheckpointError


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
        lost = [name for name in self._items() if name in self._first and name not in values]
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
            is_data = name in values or name not in items
            if is_data and not is_same and not callable(getattr(self._callback, name, None)):
                vars(self._callback)[name] = _filled(items.get(name), copy.deepcopy(value))

    def _items(self) -> dict[str, Any]:
        items = {} if has_hooks(self._callback) else vars(self._callback)
        return {n: item for n, item in items.items() if n not in opted_out(type(self._callback))}

    def _values(self) -> dict[str, Any]:
        """An object counts only if a new callback would have one too, to take its values."""
        items = {
            name: _as_data(item)
            for name, item in self._items().items()
            if is_plain(item) or type(item) is type(self._objects.get(name))
        }
        return data_in(items)


def _is_sound(saved: object) -> bool:
    if not (isinstance(saved, dict) and isinstance(saved.get("values"), dict)):
        return False
    return isinstance(saved.get("lost"), list) and all(type(n) is str for n in saved["values"])


def _as_data(item: object) -> Any:
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, random.Random):
        return item.getstate()
    return sorted(item, key=repr) if isinstance(item, set) else item


def _filled(item: object, value: Any) -> Any:
    """`item` with that value: in place where it can be, since the user may hold it too."""
    if isinstance(item, np.random.Generator):
        item.bit_generator.state = value
    elif isinstance(item, random.Random):
        item.setstate(value)
    elif isinstance(item, set) or (type(item) is type(value) is dict and is_plain(item)):
        item.clear()
        item.update(value)
    elif isinstance(item, list | deque) and type(item) is type(value) and is_plain(item):
        item.clear()
        item.extend(value)
    else:
        return with_value(item, value)
    return item
