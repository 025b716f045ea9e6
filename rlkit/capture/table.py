"""`Table`: a list of native calls that Python makes as one."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import isbuiltin
from itertools import chain
from threading import Lock

import numpy as np

from rlkit.capture.arrays import Arrays
from rlkit.capture.cpu.runtime import (
    function_address,
    python_function,
    runtime_function,
    table_runner,
)

MakeError = Callable[[], Exception]
MEMMOVE = function_address(ctypes.memmove)


class Table:
    """Each row calls a function with up to three words, and stops the run unless it gives another.

    Guards, copies, noise, kernels and calls back into Python are all rows. A table keeps alive
    whatever its rows point to.

    Attributes:
        calls_python: Whether a row does more in Python than ask a built-in for a value.
    """

    def __init__(self, *parts: Table) -> None:
        self._cells: list[int] = []
        self._errors: list[MakeError | None] = []
        self._kept: list[object] = []
        self.calls_python = False
        for part in parts:
            self.extend(part)

    def add(
        self, function: int, *arguments: int, expected: int = 0, error: MakeError | None = None
    ) -> None:
        """Add a row. `error` makes the exception for a run that it stops, if that is a failure."""
        self._cells += [function, *(*arguments, 0, 0, 0)[:3], expected]
        self._errors.append(error)

    def extend(self, other: Table) -> None:
        self._cells += other._cells
        self._errors += other._errors
        self._kept.append(other._kept)
        self.calls_python |= other.calls_python

    def keep(self, value: object) -> int:
        """The address of an object, which now lives as long as the table."""
        self._kept.append(value)
        return id(value)

    def block(self, words: Iterable[int]) -> int:
        """The address of these words, followed by 0."""
        self.keep(block := array.array("Q", [*words, 0]))
        return block.buffer_info()[0]

    def data(self, values: np.ndarray) -> int:
        """The address of an array's elements."""
        self.keep(values)
        return values.ctypes.data

    def call(self, function: Callable[[], object]) -> None:
        """Call back into Python. An exception ends the run, and reaches its caller."""
        self.add(runtime_function("call"), self.keep(function))
        self.calls_python = True

    def check(self, function: Callable[[], object], wanted: object = None) -> None:
        """Likewise, and stop unless the result is the object `wanted`."""
        row = runtime_function("ask" if isbuiltin(function) else "call")
        self.add(row, self.keep(function), self.keep(wanted))
        self.calls_python |= not isbuiltin(function)

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """`target[...] = source`, for arrays of one shape."""
        dense = target.flags.carray and source.flags.c_contiguous
        if dense and target.dtype == source.dtype:
            start = self.data(target)
            self.add(MEMMOVE, start, self.data(source), target.nbytes, expected=start)
        else:
            self.call(partial(target.__setitem__, ..., source))

    def load(self, targets: Arrays, source: Mapping[str, object]) -> None:
        """Copy what the dict `source` holds at each run into contiguous arrays under the same keys.

        It may hold nested dicts and Batches. Stop if their keys, in order, or their shapes or
        dtypes are not those of `targets`.
        """
        # A dict's cell holds its address, and then how far its entries have been read.
        cell, start = (self.block([self.keep(source), 0]) for _ in range(2))
        self.add(MEMMOVE, cell, start, 16, expected=cell)
        self._load_entries(targets, cell)

    def _load_entries(self, targets: Arrays, parent: int) -> None:
        for key, target in targets.items():
            cell, kind = self.block([0, 0]), dict if isinstance(target, dict) else np.ndarray
            place = self.block([parent, self.keep(key), id(kind), cell])
            if kind is dict:
                self.add(runtime_function("open_dict"), place, cell, id(dict), expected=len(target))
                self._load_entries(target, cell)
            else:
                form = [self.keep("dtype"), self.keep(target.dtype), target.ndim, *target.shape]
                self.add(runtime_function("look_up"), place)
                self.add(runtime_function("load_array"), cell, self.data(target), self.block(form))

    def read_float(self, read: Callable[[], object], cell: np.ndarray) -> None:
        """Store what `read` gives in a cell of float32 or float64. Stop if it is no number."""
        kinds = self.block([id(float), id(int), cell.itemsize])
        self.add(runtime_function("read_float"), self.keep(read), self.data(cell), kinds)

    def evaluate(self, cell: np.ndarray, function: int, *arguments: int) -> None:
        """Call a function, and keep its result in a cell. Cells here and below hold one int64."""
        row = self.block([function, *(*arguments, 0, 0, 0)[:3]])
        self.add(runtime_function("evaluate"), self.data(cell), row)

    def assign(self, cell: np.ndarray, value: int) -> None:
        self.add(runtime_function("assign"), self.data(cell), value)

    def count_up(self, cell: np.ndarray) -> None:
        self.add(runtime_function("count_up"), self.data(cell))

    def expect(self, cell: np.ndarray, low: int, high: int) -> None:
        """Stop unless a cell holds a number from `low` to `high`."""
        self.add(runtime_function("is_outside"), self.data(cell), low, high)

    def expect_entry(self, entries: dict[str, object], key: str) -> None:
        """Stop unless a dict has the very object under `key` that it has now, or still none."""
        place = self.keep(entries), self.keep(key)
        present = self.keep(entries[key]) if key in entries else 0
        self.add(python_function("PyDict_GetItem"), *place, expected=present)

    def increase(self, counts: dict[str, int], key: str, cell: np.ndarray) -> None:
        """`counts[key] += cell`, so that Python sees a true count wherever it is called back."""
        self.add(runtime_function("increase"), self.keep(counts), self.keep(key), self.data(cell))

    def repeat(self, left: np.ndarray, rows: Table) -> None:
        """Run `rows` and count a cell down, until it is 0. Stop if they do.

        Meanwhile signals are handled, and other threads get their turn.
        """
        self.add(runtime_function("repeat"), self.data(left), self.nest(rows), self.keep(_pause))
        self.calls_python = True

    def switch(self, cell: np.ndarray, tables: Sequence[Table]) -> None:
        """Run the table whose position a cell holds. Stop if that does."""
        self.add(runtime_function("switch"), self.data(cell), self.block(map(self.nest, tables)))

    def attempt(self, slot: Slot, finish: Callable[[], object]) -> None:
        """Run the rows that are in a slot then. If they stop, call `finish`, and go on."""
        self.keep(slot)
        self.add(runtime_function("attempt"), self.data(slot.words), self.keep(finish))
        self.calls_python = True

    def otherwise(self, rows: Table, function: Callable[[], object]) -> None:
        """`attempt` for rows that stay as they are."""
        (slot := Slot()).use(rows)
        self.attempt(slot, function)

    def nest(self, rows: Table) -> int:
        """The address of another table's rows, as they are now."""
        self.keep(rows)
        self.calls_python |= rows.calls_python
        return self.block(rows._cells + [0] * 4)

    def stop(self) -> None:
        self.add(runtime_function("call"), id(bool), id(None))  # `bool()` is not None

    def if_changed(self, groups: list[tuple[int, int, Table]]) -> None:
        """For each address, word and table, in order: run the table if another word is there.

        Once the table has passed, that word is the one to compare with.
        """
        starts = {rows: self.nest(rows) for rows in {rows for _, _, rows in groups}}
        triples = chain.from_iterable((at, word, starts[rows]) for at, word, rows in groups)
        self.add(runtime_function("run_if_changed"), self.block(triples))

    def after_python(self, rows: Table) -> None:
        """Run rows that look at Python's objects, unless none can have changed since they passed.

        In a table that repeats, that is so until something is called back.
        """
        self.add(runtime_function("run_after_python"), self.block([0]), self.nest(rows))

    def runner(self) -> Callable[[], int]:
        """A built-in that runs the rows, and gives 0 or the number, from 1, of one that stops."""
        return table_runner(array.array("Q", self._cells + [0] * 5).tobytes(), self._kept)

    def raise_error(self, stopped: int) -> None:
        """Raise the error of the row that has stopped a run, if it has one."""
        if stopped and (error := self._errors[stopped - 1]):
            raise error()


class Slot:
    """Rows that can be replaced while the tables that `attempt` them run."""

    def __init__(self) -> None:
        self.words = np.zeros(6, np.int64)
        self._rows: Table | None = None
        self._holder = Table()
        self.use(None)

    @property
    def stopped(self) -> int:
        """The number of the row at which the last attempt stopped."""
        return int(self.words[0])

    def use(self, rows: Table | None, lock: Lock | None = None) -> None:
        """From now on run these rows, under any `lock`. None always stops."""
        if rows is self._rows is not None:
            return
        self._rows, holder = rows, Table()
        if rows is None:
            (rows := Table()).stop()
        methods = map(holder.keep, (lock.acquire, lock.release, lock.locked)) if lock else (0, 0, 0)
        self.words[1:] = holder.nest(rows), *methods, id(False)
        self._holder = holder


def _pause() -> None:
    """The interpreter handles signals, and hands the GIL over, only while it runs Python code."""
