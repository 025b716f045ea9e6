"""`BoundStep`: a step joined to fixed arrays, so that a call is one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from threading import Lock
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from rlkit.capture.arrays import Arrays, as_input
from rlkit.capture.noise import add_numpy_draw
from rlkit.capture.program import Program
from rlkit.capture.table import Slot, Table
from rlkit.spaces import leaves, tree_map

RunInPython = Callable[[Arrays], tuple[Arrays, Program | None]]
"""Makes one call of a step. Gives fresh outputs, and the trace that later calls may use, if any."""


class Noise(NamedTuple):
    """An input that is drawn before each run, as by `rng.random` or `rng.standard_normal`."""

    rng: np.random.Generator
    kind: Literal["uniform", "normal"]
    array: ndarray


class BoundStep:
    """A step with arrays for its inputs and outputs. `CapturedStep.bind` makes one.

    Its table draws the noise, checks the trace's guards, reads its floats, copies the inputs in,
    runs the kernels and copies the outputs out. A call for which that will not do (a first one, a
    check against eager PyTorch, one after a change, any of an eager step) is made in Python.

    Attributes:
        inputs: The arrays that each run reads.
        outputs: The arrays that each run overwrites. Scalars have no dimensions.
        results: A function that gives copies of `outputs`, with scalars as Python numbers.
    """

    def __init__(
        self,
        run_in_python: RunInPython,
        lock: Lock,
        generator: torch.Generator | None,
        inputs: Arrays,
        outputs: Arrays,
        noise: Sequence[Noise],
        pad_to: int | None,
    ) -> None:
        self._run_in_python, self._lock, self._generator = run_in_python, lock, generator
        self.inputs, self._given = tree_map(_checked, inputs), tree_map(_checked, outputs)
        self.outputs: Arrays = {}
        self.results = _reader(self.outputs)
        self._rows: int | None = None
        if pad_to is not None:
            (rows,) = {len(array) for array in leaves(self.inputs)}
            if not 0 < rows <= pad_to:
                raise ValueError(f"Inputs of {rows} rows cannot be padded to {pad_to}.")
            self._rows, self._padding = None if rows == pad_to else rows, np.arange(pad_to) % rows
        self._noise = Table()
        for rng, kind, array in noise:
            if array.dtype != np.float32 or not array.flags.carray:
                raise ValueError("Noise needs a contiguous array of float32 that can be written.")
            add_numpy_draw(self._noise, rng, kind, array)
        self._slot: Slot | None = None
        self._revision = np.zeros((), np.int64)
        self._link(None)

    def run(self) -> Arrays:
        """Call the step on what `inputs` holds now, and return `outputs`.

        Raises:
            ValueError: If an array that was given for an output does not fit it.
        """
        if self._unlocked is None:
            with self._lock:
                self.run_locked()
        elif stopped := self._unlocked():
            with self._lock:
                self._unlocked_table.raise_error(stopped)
                self._finish_in_python()
        return self.outputs

    def run_locked(self) -> None:
        """`run`, for a caller that holds the step's lock."""
        if stopped := self._run():
            self._table.raise_error(stopped)
            self._finish_in_python()

    def run_natively(self) -> bool:
        """`run_locked`, unless that needs Python. Says whether it ran; noise is drawn anyway."""
        if stopped := self._run():
            self._table.raise_error(stopped)
        return not stopped

    @property
    def revision(self) -> int:
        """Counts the times that `outputs` got other arrays, as it does in the first run."""
        return self._revision.item()

    def add_to(self, table: Table) -> None:
        """A row that does all that `run` does, with no Python unless `run` would need it."""
        if self._slot is None:
            self._slot = Slot()
            self._fill_slot(self._slot)
        table.attempt(self._slot, self._finish_attempt)

    def add_output_check(self, table: Table) -> None:
        """A row that stops unless `outputs` has the arrays that it has now."""
        table.expect(self._revision, self.revision, self.revision)

    def _fill_slot(self, slot: Slot) -> None:
        self._attempted = self._table if self._unlocked is None else self._unlocked_table
        slot.use(self._attempted, self._lock if self._unlocked is None else None)

    def _finish_attempt(self) -> None:
        assert self._slot is not None
        with self._lock:
            self._attempted.raise_error(self._slot.stopped)
            self._finish_in_python()

    def _finish_in_python(self) -> None:
        rows, inputs = self._rows, tree_map(as_input, self.inputs)
        if rows:
            inputs = tree_map(lambda array: array[self._padding], inputs)
        outputs, program = self._run_in_python(inputs)
        earlier = self.outputs
        self.outputs = _stored(tree_map(self._unpadded, outputs), self._given, earlier)
        old, new = [*leaves(earlier)], [*leaves(self.outputs)]
        self._revision += len(old) != len(new) or not all(map(is_, old, new))
        self.results = _reader(self.outputs)
        if program or self._is_native:
            self._link(program)

    def _unpadded(self, array: ndarray) -> ndarray:
        return array[: self._rows] if array.ndim else array

    def _link(self, program: Program | None) -> None:
        checks, work, self._is_native = Table(), Table(), program is not None
        if program is None:
            checks.stop()
        else:
            program.add_checks(checks)
            for target, source in zip(program.inputs, leaves(self.inputs), strict=True):
                if self._rows is None:
                    work.copy(target, source)
                    continue
                for start in range(0, len(target), self._rows):
                    part = target[start : start + self._rows]
                    work.copy(part, source[: len(part)])
            program.add_replay(work, self._generator)
            for target, source in zip(leaves(self.outputs), leaves(program.outputs), strict=True):
                work.copy(target, self._unpadded(source))
        self._table = Table(self._noise, checks, work)
        self._run = self._table.runner()
        # Rows that keep the GIL need not take the lock, which can cost as much as a small step.
        # It is enough that nobody else is in the middle of using the trace.
        self._unlocked: Callable[[], int] | None = None
        if not (checks.calls_python or work.calls_python):
            checks.check(self._lock.locked, False)
            self._unlocked_table = Table(self._noise, checks, work)
            self._unlocked = self._unlocked_table.runner()
        if self._slot is not None:
            self._fill_slot(self._slot)


def _checked(array: object) -> ndarray:
    if not isinstance(array, ndarray):
        raise TypeError(f"A step is bound to NumPy arrays, not to a {type(array).__name__}.")
    return array


def _stored(outputs: Arrays, given: Arrays, earlier: Arrays) -> Arrays:
    """Fresh `outputs`, moved into the `given` arrays, or else into `earlier` ones that fit."""
    if missing := given.keys() - outputs.keys():
        raise ValueError(f"The step has no output {min(missing)!r}, only {list(outputs)}.")
    stored: Arrays = {}
    for key, value in outputs.items():
        target = given.get(key, earlier.get(key))
        if isinstance(value, dict):
            stored[key] = _stored(value, given.get(key, {}), target if type(target) is dict else {})
        elif (
            isinstance(target, ndarray)
            and target.shape == value.shape
            and (key in given or target.dtype == value.dtype)
        ):
            target[...], stored[key] = value, target
        elif key in given:
            raise ValueError(f"The output {key!r} has shape {value.shape}, unlike its array.")
        else:
            stored[key] = value
    return stored


def _reader(value: Arrays | ndarray) -> Callable[[], Any]:
    if not isinstance(value, dict):
        return value.copy if value.ndim else value.item
    readers = [(key, _reader(part)) for key, part in value.items()]
    return lambda: {key: read() for key, read in readers}
