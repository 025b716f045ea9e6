"""The writes of one load, made so that all of them take effect or none."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from rlkit.checkpoint import classes
from rlkit.checkpoint.paths import Path, show
from rlkit.errors import CheckpointError

MAX_COPIED_BYTES = 16 * 2**20

Action = Callable[[], Any]
Change = Callable[[], Action]
"""Makes a change, and returns what undoes it."""


class Transaction:
    """Plain writes come first, and cannot fail. Then come the classes' own hooks, which can."""

    def __init__(self) -> None:
        self._writes: list[Change] = []
        self._last_writes: list[Change] = []
        self._hooks: list[tuple[Path, Action, Callable[[], Action] | None]] = []

    def write(self, change: Change, last: bool = False) -> None:
        """`last` wins over other writes to the same place."""
        (self._last_writes if last else self._writes).append(change)

    def replace(self, read: Action, assign: Callable[[Any], object], value: object) -> None:
        """Write `value` with `assign`, which undoes that when it is given what `read` returned."""

        def change() -> Action:
            undo = partial(assign, read())
            assign(value)
            return undo

        self.write(change)

    def hook(self, path: Path, run: Action, prepare_undo: Callable[[], Action] | None) -> None:
        """`prepare_undo` is called before any change. It is None if there is nothing to undo."""
        self._hooks.append((path, run, prepare_undo))

    def commit(self) -> None:
        # First, because one object's state may be read from another's.
        prepared = [None if prepare is None else _attempt(prepare) for _, _, prepare in self._hooks]
        undo_writes = [change() for change in (*self._writes, *self._last_writes)]
        undo_hooks: list[Action | None] = []
        # Parts come before their owner, and every hook sees all the plain state in place.
        for (path, run, prepare), undo in zip(self._hooks, prepared, strict=True):
            undo_hooks += [] if prepare is None else [undo]
            try:
                run()
            except BaseException as error:
                is_undone = _roll_back([*reversed(undo_writes), *undo_hooks])
                if isinstance(error, Warning) or not isinstance(error, Exception):
                    raise
                outcome = " Nothing was changed." if is_undone else " It is now partly loaded."
                raise CheckpointError(
                    f"{show(path)} refused its saved state ({type(error).__name__}: {error})."
                    + outcome * bool(undo_hooks)
                ) from error


def _attempt(prepare_undo: Callable[[], Action]) -> Action | None:
    """An object that cannot be saved as it is, such as one with dead workers, may still load."""
    with contextlib.suppress(Exception):
        return prepare_undo()
    return None


def _roll_back(actions: list[Action | None]) -> bool:
    is_undone = None not in actions
    with warnings.catch_warnings(action="ignore"):
        for action in filter(None, actions):
            try:
                action()
            except Exception:
                is_undone = False
    return is_undone


def keep_attributes(obj: object) -> Action:
    """What puts back an object's attributes, and a module's tables, as they are now."""
    attributes = classes.attributes_of(obj)
    is_module = isinstance(obj, torch.nn.Module)
    tables = {name: dict(vars(obj)[f"_{name}"]) for name in classes.MODULE_TABLES if is_module}

    def undo() -> None:
        classes.set_attributes(obj, attributes)
        for name, items in tables.items():
            vars(obj)[f"_{name}"].update(items)

    return undo


def keep_state(obj: Any) -> Action:
    """The same for an object with `_save_state` and `_load_state`."""
    tree = _copied(obj._save_state(), {})
    return lambda: obj._load_state(tree)


def _copied(tree: Any, seen: dict[int, Any]) -> Any:
    """A tree may hold the very arrays that `_load_state` fills. Bulk data is too large to copy."""
    if id(tree) in seen:
        return seen[id(tree)]
    if type(tree) is tuple:
        return tuple(_copied(item, seen) for item in tree)
    if type(tree) is list or isinstance(tree, dict):
        result = seen[id(tree)] = copy.copy(tree)
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            result[key] = _copied(item, seen)
        return result
    if isinstance(tree, np.ndarray):
        owner = tree.base if isinstance(tree.base, np.ndarray) else tree
        return tree.copy("K") if owner.nbytes <= MAX_COPIED_BYTES else tree
    if isinstance(tree, torch.Tensor) and tree.nbytes <= MAX_COPIED_BYTES:
        return tree.detach().clone()
    return copy.deepcopy(tree) if isinstance(tree, np.random.Generator) else tree
