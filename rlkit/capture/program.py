"""One trace of a step, for one layout of inputs: its native code, and its check against eager."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.arrays import Arrays, to_numpy
from rlkit.capture.backend import Backend
from rlkit.capture.cpu.runtime import runtime_function
from rlkit.capture.guards.checks import Guards
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.table import Table
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.numbers import OtherFloat, OwnerFloat
from rlkit.capture.trace.observer import SideEffect
from rlkit.capture.trace.operations import OperationLog, tensors_in
from rlkit.capture.trace.places import Place
from rlkit.capture.trace.recording import NeedsValues, memory_of
from rlkit.spaces import leaves, tree_map

FIRST_CHECKS = 3
CHECK_EVERY = 5000

State = list[Tensor]
"""Copies of the memory that a step may write to, and last the global generator's state."""
Outcome = tuple[Arrays, State]


class Mismatch(Unsupported):
    """The check failed. The step has run eagerly in its place, with these outputs."""

    def __init__(self, reason: str, outputs: Arrays) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Program:
    """Traces `step` without changing anything. If that fails, `declined` says why.

    Args:
        dry_run: Of this call. If its observer refuses the step, nothing is traced.
        varying: The places outside the owner whose floats have been seen to change.
        sets_mode: Whether the caller puts all modules in one mode for each run.
    """

    def __init__(
        self,
        step: Step,
        owner: nn.Module,
        arrays: Sequence[np.ndarray],
        dry_run: DryRun,
        backend: Backend,
        varying: Container[tuple[int, object]] = (),
        sets_mode: bool = False,
    ) -> None:
        observer = dry_run.observer
        self._step, self._backend = step, backend
        self.calls = np.zeros((), np.int64)
        """A cell, since native calls count themselves."""
        self.declined = observer.refusal
        self.inputs = [np.array(array, order="C") for array in arrays]
        self.floats: list[tuple[Place, np.ndarray]] = []
        """The floats that are inputs, so that a schedule needs no new trace, and their cells."""
        self._owner, self._places = owner, observer.places()
        self._stand_ins: dict[Place, Tensor] = {}
        self._external: list[Tensor] = []
        if not self.declined:
            self._trace_with(varying)
        free = {place.identity for place, _ in self.floats}
        if sets_mode:
            free |= {(id(vars(module)), "training") for module in owner.modules()}
        self.guards = Guards(
            [place for place in self._places if place.identity not in free],
            observer.no_hooks,
            [] if observer.refusal else [*dry_run.tensors, *self._external],
            dry_run.uses_gradients,
        )

    def _trace_with(self, varying: Container[tuple[int, object]]) -> None:
        """Trace with as many of the owner's and the varying floats as inputs as the step allows."""
        floats = [
            place
            for place in self._places
            if (type(place.value) is float and place.holder is vars(self._owner))
            or (isinstance(place.value, float) and place.identity in varying)
        ]
        names = {f"{place.label}#{number}": place for number, place in enumerate(floats)}
        while True:
            try:
                self._trace(names)
                return
            except NeedsValues as needed:
                names = {name: place for name, place in names.items() if name not in needed.names}
            except Unsupported as reason:
                self.declined = reason.with_traceback(None)
                return
            except Exception:
                if not names:
                    raise
                # The step may only work with true floats. The owner's are the last to go.
                own = {n: place for n, place in names.items() if place.holder is vars(self._owner)}
                names = own if len(own) < len(names) else {}

    def _trace(self, floats: dict[str, Place]) -> None:
        cells, self._stand_ins = {}, {}
        for name, place in floats.items():
            own = place.holder is vars(self._owner)
            cells[name] = torch.tensor(place.value, dtype=torch.float32 if own else torch.float64)
            self._stand_ins[place] = cells[name].as_subclass(OwnerFloat if own else OtherFloat)
        self.floats = [(place, cells[name].numpy()) for name, place in floats.items()]
        tracer, random_state = self._backend.tracer(cells), torch.get_rng_state()
        try:
            with self._floats_as_tensors():
                tensors, outputs = self._tensors(), None
                try:
                    with tracer.watching():
                        outputs = self._step(tensors)
                finally:
                    # A step that is cut short has not yet put back what it changes for a while, and
                    # any step may have stored a stand-in. Other changes are other threads'.
                    changed = [place for place in self._places if place.changed()]
                    for place in changed:
                        if outputs is None or tensors_in(place.read()):
                            place.write(place.value)
        finally:
            tracer.undo()
            torch.set_rng_state(random_state)
        self._external = [t if t._base is None else t._base for t in tracer.external.values()]
        if tracer.failure:
            raise tracer.failure
        if changed:
            raise SideEffect(changed[0].label)

        def output(value: object) -> np.ndarray:
            tensor = torch.as_tensor(value)
            array = torch.empty(tensor.shape, dtype=tensor.dtype).numpy()
            tracer.deliver(tensor, array)
            return array

        self.outputs = tree_map(output, outputs)
        self._fingerprint, self._draws = tracer.fingerprint, tracer.draws
        self._memory = {address: memory_of(tensor) for address, tensor in tracer.external.items()}
        changing = tracer.written() - {array.ctypes.data for array in self.inputs}
        self._state = [memory for address, memory in self._memory.items() if address in changing]
        self._replay, self.description = tracer.finish()

    def _tensors(self) -> list[Tensor]:
        """New for each run, since a step may change their shapes or ask for their gradients."""
        return [torch.from_numpy(array) for array in self.inputs]

    @contextmanager
    def _floats_as_tensors(self) -> Iterator[None]:
        values = [(place, place.read()) for place in self._stand_ins]
        for place, stand_in in self._stand_ins.items():
            place.write(stand_in)
            place.value = stand_in
        try:
            yield
        finally:
            for place, value in values:
                if not place.changed():  # else another thread has given it a new value
                    place.write(value)
                place.value = value

    def outdated(self) -> str | None:
        """What has changed since the trace, if anything. Brings its floats up to date."""
        for place, cell in self.floats:
            value = place.read()
            if not isinstance(value, float) and type(value) is not int:
                return f"`{place.label}`"
            cell[()] = value
        return self.guards.broken()

    def changed_floats(self) -> list[Place]:
        """The places that hold another number than at the trace, and now a float."""
        return [
            place
            for place in self.guards.places
            if isinstance(place.value, float | int)
            and isinstance(place.read(), float)
            and place.changed()
        ]

    def add_checks(self, table: Table) -> None:
        """Rows that count a call, unless it needs a new trace or a check against eager PyTorch."""
        table.keep(self)
        table.extend(self.guards.table)
        for place, cell in self.floats:
            table.read_float(place.reader(), cell)
        table.add(runtime_function("count_call"), table.data(self.calls), FIRST_CHECKS, CHECK_EVERY)

    def add_replay(self, table: Table, generator: torch.Generator | None) -> None:
        """Rows that draw the step's noise and turn `inputs` into `outputs`."""
        for draw in self._draws:
            table.call(partial(draw, generator=generator))
        table.extend(self._replay)

    def retire(self) -> None:
        """Stop the tables that hold this trace: each takes its next call for a first one."""
        self.calls[()] = 0

    def call(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Count a call and make it, with a check if one is due."""
        self.calls += 1
        is_due = self.calls <= FIRST_CHECKS or not self.calls % CHECK_EVERY
        return self.run_checked(arrays) if is_due else self.run(arrays)

    def run(self, arrays: Sequence[np.ndarray]) -> Arrays:
        self._fill(arrays)
        table = Table()
        self.add_replay(table, None)
        table.raise_error(table.runner()())
        return tree_map(np.copy, self.outputs)

    def _fill(self, arrays: Sequence[np.ndarray]) -> None:
        for destination, array in zip(self.inputs, arrays, strict=True):
            destination[...] = array

    def _save(self) -> State:
        return [*(memory.clone() for memory in self._state), torch.get_rng_state()]

    def _restore(self, saved: State) -> None:
        for memory, values in zip(self._state, saved[:-1], strict=True):
            memory.copy_(values)
        torch.set_rng_state(saved[-1])

    def run_checked(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """The same results and effects as `run`, if eager PyTorch agrees with them."""
        before = self._save()
        # The first check runs the step as `capture=False` does. Later ones compare operations too.
        native, eager = self._run_both(arrays, before, as_traced=int(self.calls) > 1)
        # Rounding can tip a tie, at a maximum or a clip, either way. Nearby inputs cannot.
        retries = (self._run_both(_nearby(arrays, seed), before) for seed in range(3))
        agrees = _agree(before, native, eager) or any(_agree(before, *pair) for pair in retries)
        outputs, after = native if agrees else eager
        self._restore(after)
        if not agrees:
            raise Mismatch("its captured results differ from eager PyTorch's", outputs)
        return outputs

    def _run_both(
        self, arrays: Sequence[np.ndarray], before: State, as_traced: bool = False
    ) -> tuple[Outcome, Outcome]:
        """What a native and an eager run each make of the state `before`."""
        self._restore(before)
        native = self.run(arrays), self._save()
        self._restore(before)
        self._fill(arrays)
        outputs = self._eager_as_traced() if as_traced else to_numpy(self._step(self._tensors()))
        return native, (outputs, self._save())

    def _eager_as_traced(self) -> Arrays:
        log, tensors = OperationLog(), self._tensors()
        with self._floats_as_tensors(), log.watching():
            outputs = self._step(tensors)
        if log.fingerprint != self._fingerprint:
            raise Mismatch(
                "it runs other operations than at its trace, though nothing that it reads was seen "
                "to change. Calls since the last check may have used old values. This is a fault "
                "in rlkit; please report it",
                to_numpy(outputs),
            )
        return to_numpy(outputs)


def _nearby(arrays: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [a * rng.uniform(0.99, 1.01, a.shape) if a.dtype.kind == "f" else a for a in arrays]


def _agree(before: State, native: Outcome, eager: Outcome) -> bool:
    (outputs, after), (expected, expected_after) = native, eager
    if outputs.keys() != expected.keys():
        return False
    for got, want in zip(leaves(outputs), leaves(expected), strict=True):
        if np.array_equal(got, want):
            continue
        size = np.abs(np.nan_to_num(np.asarray(want, float), posinf=0, neginf=0))
        slack = 1e-4 * (1 + np.median(size)) if size.size else 0
        if np.shape(got) != size.shape or not np.allclose(got, want, 1e-3, slack, equal_nan=True):
            return False
    # Adam turns the rounding noise of a zero gradient into a real step, so weights are compared as
    # a whole, against the size of the update.
    floating = [tensor.is_floating_point() for tensor in after]
    for is_float, got, want in zip(floating, after, expected_after, strict=True):
        if not is_float and not torch.equal(got, want):
            return False
    if not any(floating):
        return True
    old, got, want = (
        torch.cat([t.cpu() for t in compress(tensors, floating)])
        .double()
        .nan_to_num(0, 1e30, -1e30)
        for tensors in (before, after, expected_after)
    )
    return bool((got - want).norm() <= 0.02 * (want - old).norm() + 1e-6 * want.norm())
