"""Nested columns of one length, which appear and widen to suit what is written to them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import numpy as np

from rlkit.data.batch.leaves import NUMERIC_KINDS, object_leaf
from rlkit.data.buffers.memory import check_fits
from rlkit.env.rows import flatten
from rlkit.spaces import Columns, allocate, blank, leaves, stack, tree_map
from rlkit.spaces.columns import has_leaves, holds_objects, leaves_with_paths
from rlkit.spaces.rows import is_padded, widened

# The columns of transitions. `done` is derived; the others are required. None is any dtype.
FIXED: dict[str, type | None] = {"obs": None, "act": None, "rew": float}
FIXED.update(terminated=bool, truncated=bool, done=bool)

Append = Callable[[dict[str, Columns], np.ndarray], np.ndarray | None]
"""Takes rows and ring ids, and returns the slots; None, with no effect, unless they suit it."""

Pairs = list[tuple[np.ndarray, np.ndarray | None]]
"""Each column with the array of rows that goes in it, or with None if the rows lack one."""

_MAX_PLANS = 256
# Widening rows this large is costly enough to look at the values first.
_LARGE_ROW_BYTES = 1024


@dataclass(slots=True)
class Plan:
    """Where the arrays of one layout of rows go."""

    columns: dict[str, Columns]  # The table's columns once this is written.
    targets: list[np.ndarray]
    blanks: list[int | None]  # What goes in the trailing targets, which the rows lack.
    is_reused: bool = False
    appenders: dict[int, Append | None] = field(default_factory=dict)
    """By the number of rows. They are kept here for the store, which makes them."""


class Table:
    """Columns of `size` rows. Writing is split in two, so that a refusal changes nothing."""

    def __init__(self, size: int, fixed: dict[str, type | None] | None = None) -> None:
        self.size = size
        self.fixed = fixed or {}  # Required keys, whose dtypes never change.
        self.columns: dict[str, Columns] = {}
        self.appenders: dict[int, Append] = {}  # Those of the latest plans.
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._latest: tuple[list[object], Plan] | None = None  # Comparing is cheaper than hashing.

    def __getstate__(self) -> dict[str, object]:
        return {"size": self.size, "fixed": self.fixed, "columns": self.columns}  # no addresses

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.size, self.fixed = state["size"], state["fixed"]
        self.replace(state["columns"])

    def replace(self, columns: dict[str, Columns]) -> None:
        """Whoever is bound to the arrays notices that `columns` is another dict."""
        self.columns, self._plans, self._latest, self.appenders = columns, {}, None, {}

    def prepare(
        self, rows: dict[str, Columns], count: int, used: Callable[[], np.ndarray], lenient: bool
    ) -> tuple[Plan, list[np.ndarray]]:
        """Check `count` rows and find their columns, without changing the table.

        `used` gives the rows to keep if a column has to be replaced. With `lenient`, an `info`
        key that changes shape becomes an object column and is not an error.
        """
        layout: list[object] = []
        values: list[np.ndarray] = []
        flatten(rows, count, layout, values)
        if self._latest is not None and layout == self._latest[0]:
            return self._latest[1], values
        if (plan := self._plans.get(tuple(layout))) is not None:
            self._latest, plan.is_reused = (layout, plan), True
        else:
            planner = _Planner(self, count, lenient)
            plan, values = planner.plan(rows, used), planner.values
            if planner.reusable and plan.columns is self.columns:
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                self._plans[tuple(layout)] = plan
        return plan, values

    def commit(self, plan: Plan, values: list[np.ndarray], slots: np.ndarray) -> None:
        """Write prepared rows."""
        if plan.columns is not self.columns:
            self.replace(plan.columns)
        for target, value in zip(plan.targets, [*values, *plan.blanks]):  # noqa: B905 (slow)
            target[slots] = value

    def match(self, rows: dict[str, Columns]) -> Pairs | None:
        """None unless the columns, as they are, hold any values in arrays like these."""
        given, columns = dict(leaves_with_paths(rows)), leaves_with_paths(self.columns)
        pairs = [(column, given.pop(path, None)) for path, column in columns]
        fits = all(
            array.shape[1:] == column.shape[1:] and np.can_cast(array.dtype, column.dtype)
            for column, array in pairs
            if array is not None
        )
        return pairs if fits and not given else None

    def erase(self, index: np.ndarray | slice) -> None:
        for column in leaves(self.columns):
            column[index] = blank(column)

    def resized(self, size: int, source: np.ndarray, destination: np.ndarray) -> dict[str, Columns]:
        """New columns of `size` rows, with the rows `source` at `destination`."""
        check_fits(sum(a.nbytes for a in leaves(self.columns)) // self.size * size, size)

        def move(column: np.ndarray) -> np.ndarray:
            result = allocate((size, *column.shape[1:]), column.dtype)
            result[destination] = column[source]
            return result

        return tree_map(move, self.columns)


class _Planner:
    """Works out one Plan, on a copy of the table's dicts."""

    def __init__(self, table: Table, count: int, lenient: bool) -> None:
        self.table, self.count, self.lenient = table, count, lenient
        self.places: list[tuple[dict[str, Columns], str]] = []
        self.values: list[np.ndarray] = []
        self.new: list[tuple[dict[str, Columns], str, tuple[int, ...], np.dtype]] = []
        """The owner, key, shape of a row and dtype of each column to allocate."""
        self.changed = False
        self.reusable = True  # False once a decision rests on the values, not just the layout.

    def plan(self, rows: dict[str, Columns], used: Callable[[], np.ndarray]) -> Plan:
        table = self.table
        if missing := [key for key in table.fixed if key not in rows and key != "done"]:
            raise ValueError(f"A transition needs the keys {missing}; this has {list(rows)}.")
        columns = tree_map(lambda column: column, table.columns)
        self._visit(rows, columns, "")
        if "done" in table.fixed and "done" not in columns and "done" not in rows:
            self.new.append((columns, "done", (), np.dtype(bool)))
        if self.new:
            self._allocate(columns, used())
        targets = [owner[key] for owner, key in self.places]
        written = {id(target) for target in targets} | {id(columns.get("done"))}
        absent = [column for column in leaves(columns) if id(column) not in written]
        columns = columns if self.changed or self.new else table.columns
        return Plan(columns, targets + absent, [blank(column) for column in absent])

    def _visit(
        self, rows: dict[str, Columns], owner: dict[str, Columns], path: str, padded: bool = False
    ) -> None:
        padded = padded or is_padded(rows)
        for key, value in rows.items():
            name, column = path + key, owner.get(key)
            if name.partition(".")[0] in ("obs", "obs_next") and _must_stack(value, column):
                self.reusable, value = False, stack(list(value))
            if type(value) is dict and self.table.fixed.get(name) is not None:
                raise TypeError(f"{name!r} must be numeric, not a dict.")
            if type(value) is not dict:
                if padded and type(column) is np.ndarray and column.shape[1:] != value.shape[1:]:
                    self._place_padded(value, owner, key)
                else:
                    self._place(value, owner, key, name)
            elif column is None or type(column) is dict:
                self.changed |= column is None
                self._visit(value, owner.setdefault(key, {}), name + ".", padded)
            elif has_leaves(value):
                self._place_objects(value, owner, key, name)

    def _place(self, value: np.ndarray, owner: dict[str, Columns], key: str, name: str) -> None:
        shape, column = value.shape[1:], owner.get(key, {})
        dtype = value.dtype if value.dtype.kind in NUMERIC_KINDS else np.dtype(object)
        fixed = self.table.fixed.get(name)
        if fixed is not None:
            if dtype.kind not in "biuf":
                raise TypeError(f"{name!r} must be real numbers or flags, not {value!r:.200}.")
            if fixed is bool and shape:
                raise ValueError(f"{name!r} must be one flag per transition, not shape {shape}.")
            dtype = np.dtype(fixed)
        if not has_leaves(column):
            self.new.append((owner, key, shape, dtype))
        elif type(column) is dict or column.shape[1:] != shape:
            self._place_objects(value, owner, key, name)
            return
        elif not np.can_cast(dtype, column.dtype) and not self._holds(column, value):
            self.new.append((owner, key, shape, np.result_type(dtype, column.dtype)))
        self.places.append((owner, key))
        self.values.append(value)

    def _place_padded(self, value: np.ndarray, owner: dict[str, Columns], key: str) -> None:
        """The narrower of the rows and their column gets more padding."""
        self.reusable, column = False, owner[key]
        shape = tuple(map(max, zip(value.shape[1:], column.shape[1:], strict=True)))
        dtype = np.result_type(value, column)
        if (shape, dtype) != (column.shape[1:], column.dtype):
            self.new.append((owner, key, shape, dtype))
        self.places.append((owner, key))
        self.values.append(widened(value, shape))

    def _holds(self, column: np.ndarray, value: np.ndarray) -> bool:
        if column[:1].nbytes < _LARGE_ROW_BYTES or value.dtype.kind not in "biuf":
            return False
        self.reusable = False
        with np.errstate(invalid="ignore", over="ignore"):
            return bool((value.astype(column.dtype) == value).all())

    def _place_objects(
        self, value: Columns, owner: dict[str, Columns], key: str, name: str
    ) -> None:
        """Rows that do not have their column's form fit only if it holds, or may hold, objects."""
        self.reusable = False
        column = owner[key]
        optional = name.partition(".")[0] in ("info", "policy")
        if optional and holds_objects(value) and all(item is None for item in value):
            return
        if not holds_objects(column):
            if not (name.startswith("info.") and (self.lenient or holds_objects(value))):
                raise ValueError(
                    f"{name!r} has {_form(value)}, but the buffer stores it with {_form(column)}. "
                    "Nothing was written. Keep the shape, or pass object arrays from the start."
                )
            self.new.append((owner, key, (), np.dtype(object)))
        self.places.append((owner, key))
        self.values.append(_boxed(value, range(self.count)))

    def _allocate(self, columns: dict[str, Columns], used: np.ndarray) -> None:
        size = self.table.size
        needed = sum(column.nbytes for column in leaves(columns))
        for owner, key, shape, dtype in self.new:
            needed += size * math.prod(shape) * dtype.itemsize
            needed -= sum(old.nbytes for old in leaves(owner.get(key, {})))
        check_fits(needed, size)
        for owner, key, shape, dtype in self.new:
            old = owner.get(key)
            owner[key] = column = allocate((size, *shape), dtype)
            if isinstance(old, np.ndarray) and old.ndim == column.ndim:
                part: tuple[Any, ...] = (used, *map(slice, old.shape[1:]))
                column[part] = old[used]
            elif has_leaves(old):
                column[used] = _boxed(old, used)


def _must_stack(value: Columns, column: Columns) -> bool:
    """Whether objects are to go where arrays are, as sets do in a buffer of an earlier release."""
    has_arrays = has_leaves(column) and not holds_objects(column)
    return has_arrays and holds_objects(value) and len(value) > 0


def _form(columns: Columns) -> str:
    return f"the keys {list(columns)}" if type(columns) is dict else f"shape {columns.shape[1:]}"


def _boxed(columns: Columns, rows: Iterable[int]) -> np.ndarray:
    """An object for each of those rows, with copies of its arrays."""
    return object_leaf([tree_map(methodcaller("take", row, 0), columns) for row in rows])
