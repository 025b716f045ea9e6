"""Finds and undoes what a step changes in Python while it is traced."""

import json
import types
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from rlkit.capture.guards import MAX_ARRAY_SIZE, MAX_DEPTH, MAX_ITEMS, MISSING, is_equal


def _state(value: Any) -> dict[Any, Any] | None:
    """What Python may change in place in a value."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | deque | set):
        return dict(enumerate(value))
    if isinstance(value, np.random.Generator):
        return {0: json.dumps(value.bit_generator.state, default=np.ndarray.tolist)}
    if isinstance(value, np.ndarray) and value.size <= MAX_ARRAY_SIZE and not value.dtype.hasobject:
        return {0: value.tobytes()}
    return None


class Snapshot:
    """The attributes of a module tree, as deep as guards look."""

    def __init__(self, root: nn.Module) -> None:
        self._saved: list[tuple[tuple[int, str] | None, str, Any, dict[Any, Any]]] = []
        for prefix, module in root.named_modules():
            path = f"{prefix}." if prefix else ""
            self._save(None, path, vars(module), 0)
            for name, value in list(vars(module).items()):
                if name in ("_parameters", "_buffers", "_modules"):
                    self._save(None, path, value, 0)
                else:
                    self._save((id(module), name), f"{path}{name}.", value, MAX_DEPTH)

    def _save(self, read: tuple[int, str] | None, path: str, value: Any, depth: int) -> None:
        if isinstance(value, types.SimpleNamespace):
            value = vars(value)
        if (state := _state(value)) is not None:
            self._saved.append((read, path, value, state))
            for key, item in islice(state.items(), MAX_ITEMS if depth > 1 else 0):
                self._save(read, f"{path}{key}.", item, depth - 1)

    def undo(self, reads: dict[tuple[int, str], nn.Module]) -> str | None:
        """Put back all that the step could reach. Returns the name of something that changed."""
        changed = None
        for read, path, live, old in self._saved:
            new = (_state(live) or {}) if read is None or read in reads else old
            for key in new.keys() | old.keys():
                if not is_equal(new.get(key, MISSING), old.get(key, MISSING)):
                    changed = f"{path}{key}" if isinstance(live, dict) else path.rstrip(".")
                    _put_back(live, old)
                    break
        return changed


def _put_back(live: Any, state: dict[Any, Any]) -> None:
    if isinstance(live, np.random.Generator):
        live.bit_generator.state = json.loads(state[0])
    elif isinstance(live, np.ndarray):
        live[...] = np.frombuffer(state[0], live.dtype).reshape(live.shape)
    elif isinstance(live, dict):
        for key in live.keys() - state.keys():
            del live[key]
        for key, value in state.items():
            live[key] = value
    else:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(state.values())
