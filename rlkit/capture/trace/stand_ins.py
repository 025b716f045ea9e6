"""`StandIns`: the numbers that are inputs of one trace, and what takes their places during it."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import BuiltinFunctionType

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.requirements import active
from rlkit.capture.table import Table
from rlkit.capture.trace.arrays import ArrayStandIn, is_array, taking_arrays
from rlkit.capture.trace.numbers import (
    DOUBLES,
    Formula,
    Formulas,
    Number,
    OwnerFloat,
    is_number,
    lifted,
)
from rlkit.capture.trace.places import Entry, Place


def is_optimizer_option(place: Place, name: str) -> bool:
    """Whether it is that entry of one of an optimiser's `param_groups`."""
    is_entry = isinstance(place, Entry) and type(place.key) is str and place.key == name
    return is_entry and "params" in place.holder


def can_be_input(value: object) -> bool:
    """Whether it is a number, an array, or a tuple with numbers in it, as Adam's `betas`."""
    return is_array(value) or _has_numbers(value)


def _has_numbers(value: object) -> bool:
    return is_number(value) or (isinstance(value, tuple) and any(map(is_number, value)))


def _name(place: Place) -> str:
    return f"{place.label}#{id(place)}"


class StandIns:
    """Makes inputs of the numbers in some places.

    Args:
        own: Places with floats of the step's owner, which are traced in float32.
        others: Places whose values `can_be_input`.
        read: All places that the step reads.
        casts: The globals `float` and `int`, where functions may take the types' places.
    """

    def __init__(
        self,
        own: Sequence[Place] = (),
        others: Sequence[Place] = (),
        read: Sequence[Place] = (),
        casts: Sequence[Place] = (),
    ) -> None:
        self.own, self.others = own, others
        self._cells = {place: np.array(place.value, np.float32) for place in own}
        self._cells |= {
            p: np.array(p.value, np.float64) for p in others if type(p.value) in DOUBLES
        }
        self.tensors = {_name(place): torch.from_numpy(cell) for place, cell in self._cells.items()}
        """The cells that native code fills, by the names that a tracer knows them by."""
        self.arrays = [place for place in others if is_array(place.value)]
        self._formulas, self._readers = Formulas(), {place: place.reader() for place in others}
        self._fixed: dict[Place, object] = {p: lifted(vars(builtins)[p.key]) for p in casts}
        for place in read:
            if type(place.value) is BuiltinFunctionType and place.value.__module__ == "math":
                self._fixed[place] = lifted(place.value)
            elif is_optimizer_option(place, "fused") and place.value:
                self._fixed[place] = False  # the same rule, in operations that can be compiled
        self._fixed |= {place: self.tensors[_name(place)].as_subclass(OwnerFloat) for place in own}

    def names(self, places: Sequence[Place]) -> frozenset[str]:
        """The names of those among `places` whose numbers are inputs."""
        return frozenset(_name(place) for place in places if place in (*self.own, *self.others))

    def without(self, names: frozenset[str]) -> tuple[list[Place], list[Place]]:
        """`own` and `others`, less those whose tensors have these names."""
        own, others = ([p for p in ps if _name(p) not in names] for ps in (self.own, self.others))
        return own, others

    def _number(self, value: object, formula: Formula, cell: Tensor | None = None) -> object:
        conditions, place = self._formulas.conditions, formula.place
        if not _has_numbers(value):
            conditions.setdefault(formula, value)
            return value
        if cell is None:
            conditions.setdefault(Formula(type, (formula,), place), type(value))
        if not isinstance(value, tuple):
            return Number(value, cell, formula, self._formulas)
        conditions.setdefault(Formula(len, (formula,), place), len(value))
        formulas = (Formula(tuple.__getitem__, (formula, n), place) for n in range(len(value)))
        return tuple.__new__(type(value), map(self._number, value, formulas))

    def converting(self) -> AbstractContextManager[None]:
        """Within it, PyTorch takes the stand-ins for arrays."""
        return taking_arrays() if self.arrays else nullcontext()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within it, the step finds the stand-ins where it reads those numbers."""
        stand_ins = dict(self._fixed)
        for place in self.others:
            formula, cell = Formula(self._readers[place], (), place), self.tensors.get(_name(place))
            if place in self.arrays:
                stand_ins[place] = array = ArrayStandIn(place.read(), None, formula, self._formulas)
                array.with_fixed_layout()
            else:
                stand_ins[place] = self._number(place.read(), formula, cell)
        values = [(place, place.read()) for place in stand_ins]
        for place, stand_in in stand_ins.items():
            place.write(stand_in)
            place.value = stand_in
        active.formulas = self._formulas
        try:
            yield
        finally:
            active.formulas = None
            for place, value in values:
                if place.read() is place.value:  # else another thread has given it a new value
                    place.write(value)
                place.value = value

    def refresh(self) -> Place | None:
        """Bring the inputs up to date. Gives a place whose value needs a new trace, if any."""
        for place, cell in self._cells.items():
            value = place.read()
            if not isinstance(value, float) and type(value) is not int:
                return place
            cell[()] = value
        return self._formulas.refresh()

    def add_refresh(self, table: Table) -> None:
        """Rows that do as `refresh` does, and stop where it gives a place."""
        for place, cell in self._cells.items():
            table.read_float(place.reader(), cell)
        if self._formulas.conditions or self._formulas.cells:
            table.check(self._formulas.refresh)
