"""One trace of a step, for one layout of inputs: its native code, and its check against eager."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.agreement import Memory, OtherRounding, Outcome, agree, nearby
from rlkit.capture.arrays import Arrays, to_numpy
from rlkit.capture.backend import Backend
from rlkit.capture.cpu.runtime import runtime_function
from rlkit.capture.exchanges import counting_reductions
from rlkit.capture.guards.checks import Guards
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.noise import add_torch_draw
from rlkit.capture.slots import Slots
from rlkit.capture.table import Table
from rlkit.capture.trace.arrays import is_array
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.numbers import call_with_numbers, holds_numbers
from rlkit.capture.trace.observer import Observer, SideEffect
from rlkit.capture.trace.operations import Intercepting, OperationLog, address_of, tensors_in
from rlkit.capture.trace.places import Elements, Place
from rlkit.capture.trace.recording import NeedsValues, memory_of
from rlkit.capture.trace.source import SourceLine, line_of, located
from rlkit.capture.trace.stand_ins import StandIns, can_be_input, is_optimizer_option
from rlkit.spaces import tree_map

FIRST_CHECKS = 3
CHECK_EVERY = 5000
_ROUNDINGS = 12
"""A single noisy weight shows itself in every other run with other rounding."""


class Mismatch(Unsupported):
    """The check failed. The step has run eagerly in its place, with these outputs."""

    def __init__(self, reason: str, outputs: Arrays) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Program:
    """Traces `step` without changing anything. If that fails, `declined` says why.

    Args:
        dry_run: Of this call. If its observer refuses the step, nothing is traced.
        varying: The places whose numbers have been seen to change.
        sets_mode: Whether the caller puts all modules in one mode for each run.
        assigned: The ids of the tensors whose `data` the step has been seen to replace.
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
        assigned: Container[int] = (),
    ) -> None:
        observer = dry_run.observer
        self._step, self._backend = step, backend
        self.calls = np.zeros((), np.int64)
        """A cell, since native calls count themselves."""
        self.declined = observer.refusal
        self.line = observer.line or observer.lines.definition
        """Of the user's code: the cause of `declined`, or else where the step begins."""
        self.is_outgrown = False
        """Whether later traces take more numbers as inputs."""
        self.inputs = [np.array(array, order="C") for array in arrays]
        self._places, self._stand_ins, self._slots = observer.places(), StandIns(), Slots()
        self._external: list[Tensor] = []
        self._memory: dict[int, Tensor] = {}
        self._state = Memory([], [], [])
        moving = [*{id(t): t for t in dry_run.tensors if id(t) in assigned}.values()]
        if not self.declined:
            with counting_reductions(rehearse=True):
                self._trace_with(owner, varying, observer, partial(Slots, dry_run.slots, moving))
        free = {place.identity for place in (*self._stand_ins.own, *self._stand_ins.others)}
        self._reads_arrays = any(isinstance(place, Elements) for place in self._places)
        self._forget_elements(free, observer)
        if sets_mode:
            free |= {(id(vars(module)), "training") for module in owner.modules()}
        self.guards = Guards(
            [place for place in self._places if place.identity not in free],
            observer.no_hooks,
            [] if observer.refusal else [*dry_run.tensors, *self._external],
            dry_run.uses_gradients,
            moving,
        )

    def _forget_elements(self, free: Container[object], observer: Observer) -> None:
        """Those of an array may change if the step can reach it only through stand-ins."""
        arrays = [place.value for place in self._stand_ins.arrays]
        replaced = {id(array) for array in arrays if not observer.is_enclosed(array)}
        replaced -= {id(place.value) for place in self._places if place.identity not in free}
        self._places = [
            p for p in self._places if not (isinstance(p, Elements) and id(p.holder) in replaced)
        ]

    def memory(self) -> tuple[list[Tensor], list[Tensor]]:
        """The lasting memory that a replay uses, and that which it may write to."""
        return [*self._memory.values()], [*chain(*self._state)]

    @property
    def reason(self) -> str | None:
        """Why the step runs eagerly, and where in the user's code."""
        return located(self.declined, self.line) if self.declined else None

    def _trace_with(
        self,
        owner: nn.Module,
        varying: Container[tuple[int, object]],
        observer: Observer,
        new_slots: Callable[[], Slots],
    ) -> None:
        """Trace with the owner's floats and the varying numbers as inputs, as far as may be."""
        places = self._places
        own = [p for p in places if type(p.value) is float and p.holder is vars(owner)]
        others = [p for p in places if p.identity in varying or is_optimizer_option(p, "lr")]
        others = [place for place in others if can_be_input(place.value)]
        while True:
            rest = [place for place in others if place not in own]
            self._stand_ins = StandIns(own, rest, places, observer.casts())
            try:
                self._slots = new_slots()
                return self._trace()
            except NeedsValues as needed:
                # An owner's float that varies gets a second chance, among the others.
                own, kept = self._stand_ins.without(needed.names)
                others = [place for place in others if place in kept or place not in rest]
            except Exception as error:
                if self._stand_ins.arrays:  # as constants, they may serve
                    others = [place for place in others if not is_array(place.value)]
                    continue
                if not isinstance(error, Unsupported) and (own or others):
                    # The step may only work with true numbers. The owner's are the last to go.
                    own, others = own if rest else [], []
                    continue
                assigns = "assigns to `data`" in str(error)
                guess = observer.lines.that_seems_to_change("data") if assigns else None
                self.line, self._slots = line_of(error) or guess or self.line, Slots()
                if not isinstance(error, Unsupported):
                    error = Unsupported(f"tracing it fails with {error!r:.200}")
                error.__context__ = error.__cause__ = None  # they would keep the trace alive
                self.declined = error.with_traceback(None)
                return None

    def _run_with_stand_ins(self, log: OperationLog) -> tuple[Arrays, list[Place]]:
        """The step's outputs, and the places that hold other values after it."""
        tensors, outputs = self._tensors(), None
        with self._stand_ins.in_place():
            try:
                with log.watching(), Intercepting(call_with_numbers), self._stand_ins.converting():
                    outputs = tree_map(_without_numbers, self._step(tensors))
            finally:
                # A step that is cut short has not yet put back what it changes for a while, and
                # any step may have stored a stand-in. Other changes are other threads'.
                changed = [place for place in self._places if place.changed()]
                for place in changed:
                    if outputs is None or tensors_in(place.read()) or holds_numbers(place.read()):
                        place.write(place.value)
        return outputs, changed

    def _trace(self) -> None:
        tracer, random_state = self._backend.tracer(self._stand_ins.tensors), torch.get_rng_state()
        try:
            with self._slots.borrowed() as found:
                outputs, changed = self._run_with_stand_ins(tracer)
                if names := self._stand_ins.names(changed):
                    raise NeedsValues(names)
                if changed:
                    raise SideEffect(changed[0].label)
                self._fingerprint = list(tracer.fingerprint)
                self._slots.plan(found, tracer.external)
                with tracer.watching():
                    self._slots.store()
        finally:
            tracer.undo()
            torch.set_rng_state(random_state)
        self._external = [t if t._base is None else t._base for t in tracer.external.values()]
        if tracer.failure:
            raise tracer.failure

        def output(value: object) -> np.ndarray:
            tensor = torch.as_tensor(value)
            dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
            array = torch.empty(tensor.shape, dtype=dtype).numpy()
            tracer.deliver(tensor, array)
            return array

        self.outputs, self._draws = tree_map(output, outputs), tracer.draws
        self._memory = {address: memory_of(tensor) for address, tensor in tracer.external.items()}
        changing = tracer.written() - {array.ctypes.data for array in self.inputs}
        weights, gradients = ({*map(address_of, each)} for each in self._slots.tensors())
        groups = changing & weights, changing & gradients, changing - weights - gradients
        self._state = Memory(
            *([self._memory[at] for at in self._memory if at in g] for g in groups)
        )
        self._slots.assignments.check_writes([*chain(*self._state)])
        self._replay, self.description = tracer.finish()

    def _tensors(self) -> list[Tensor]:
        """New for each run, since a step may change their shapes or ask for their gradients."""
        return [torch.from_numpy(array) for array in self.inputs]

    def outdated(self) -> str | None:
        """What has changed since the trace, if anything. Brings its other inputs up to date."""
        if place := self._stand_ins.refresh():
            return f"`{place.label}`"
        return self.guards.broken() or (None if self._slots.begin() else "a `grad` or a `data`")

    def line_that_reads(self, label: str | None) -> SourceLine | None:
        """Where the step uses what `outdated` has named."""
        lines = (place.line for place in self._places if f"`{place.label}`" == label)
        return next(filter(None, lines), self.line)

    def changed_numbers(self) -> list[Place]:
        """The guarded places that held numbers or arrays at the trace, and now hold others."""
        places = self.guards.places
        arrays = {id(p.holder) for p in places if isinstance(p, Elements) and p.changed()}
        return [
            place
            for place in places
            if place.is_variable and can_be_input(place.value) and can_be_input(place.read())
            if place.changed() or id(place.value) in arrays
        ]

    def add_checks(self, table: Table) -> None:
        """Rows that count a call, unless it needs a new trace or a check against eager PyTorch."""
        table.keep(self)
        self._stand_ins.add_refresh(watching := Table(self.guards.table))
        if self._reads_arrays:
            table.extend(watching)  # native code too may write to an array
        else:
            table.after_python(watching)
        if self._slots:
            table.check(self._slots.begin, True)
        table.add(runtime_function("count_call"), table.data(self.calls), FIRST_CHECKS, CHECK_EVERY)

    def add_replay(self, table: Table, generator: torch.Generator | None) -> None:
        """Rows that draw the step's noise, turn `inputs` into `outputs`, and set gradients."""
        self._add_work(table, generator)
        if self._slots:
            table.call(self._slots.end)

    def _add_work(self, table: Table, generator: torch.Generator | None) -> None:
        for draw in self._draws:
            add_torch_draw(table, draw, generator)
        table.extend(self._replay)

    def retire(self) -> None:
        """Stop the tables that hold this trace: each takes its next call for a first one."""
        self.calls[()] = 0

    def call(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Count a call and make it, with a check if one is due."""
        self.calls += 1
        is_due = self.calls <= FIRST_CHECKS or not self.calls % CHECK_EVERY
        self._slots.begin()
        try:
            outputs = self.run_checked(arrays) if is_due else self.run(arrays)
        except Mismatch:
            self._slots.end()
            raise
        self._slots.end()
        return outputs

    def run(self, arrays: Sequence[np.ndarray]) -> Arrays:
        self._fill(arrays)
        table = Table()
        self._add_work(table, None)
        table.raise_error(table.runner()())
        return tree_map(np.copy, self.outputs)

    def _fill(self, arrays: Sequence[np.ndarray]) -> None:
        for destination, array in zip(self.inputs, arrays, strict=True):
            destination[...] = array

    def _save(self, outputs: Arrays) -> Outcome:
        copies = Memory(*([memory.clone() for memory in group] for group in self._state))
        return Outcome(outputs, copies, torch.get_rng_state())

    def _restore(self, saved: Outcome) -> None:
        for memory, values in zip(chain(*self._state), chain(*saved.memory), strict=True):
            memory.copy_(values)
        torch.set_rng_state(saved.random_state)

    def run_checked(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """The same results and effects as `run`, if eager PyTorch agrees with them."""
        before = self._save({})
        try:
            with counting_reductions(rehearse=True) as rehearsed:
                outputs = self._check(arrays, before)
        except Mismatch as mismatch:
            if rehearsed.reductions:
                mismatch.outputs = self._eagerly(arrays, before).outputs
            raise
        return self._natively(arrays, before).outputs if rehearsed.reductions else outputs

    def _check(self, arrays: Sequence[np.ndarray], before: Outcome) -> Arrays:
        native = self._natively(arrays, before)
        # The first check runs the step as `capture=False` does. Later ones compare operations too.
        eager = self._as_traced(arrays, before) if self.calls > 1 else self._eagerly(arrays, before)
        agrees = agree(before, native, eager) or self._is_rounding(arrays, before, native, eager)
        self._restore(native if agrees else eager)
        if not agrees:
            raise Mismatch("its captured results differ from eager PyTorch's", eager.outputs)
        return native.outputs

    def _is_rounding(
        self, arrays: Sequence[np.ndarray], before: Outcome, native: Outcome, eager: Outcome
    ) -> bool:
        """Whether the step itself magnifies rounding errors as much as these two runs differ."""
        # Rounding can tip a tie, at a maximum or a clip, either way. Nearby inputs cannot.
        for near in (nearby(arrays, seed) for seed in range(3)):
            if agree(before, self._natively(near, before), self._eagerly(near, before)):
                return True
        others = []
        for seed in range(_ROUNDINGS):
            with suppress(Exception):  # a value may have left the range that the step allows
                others.append(self._eagerly(arrays, before, OtherRounding(seed)))
            if agree(before, native, eager, others):
                return True
        return False

    def _natively(self, arrays: Sequence[np.ndarray], before: Outcome) -> Outcome:
        self._restore(before)
        return self._save(self.run(arrays))

    def _eagerly(
        self,
        arrays: Sequence[np.ndarray],
        before: Outcome,
        mode: AbstractContextManager[object] | None = None,
    ) -> Outcome:
        self._restore(before)
        self._fill(arrays)
        with self._slots.borrowed():
            with mode or nullcontext():
                outputs = self._step(self._tensors())
            outputs = to_numpy(outputs)
            self._slots.store()
        return self._save(outputs)

    def _as_traced(self, arrays: Sequence[np.ndarray], before: Outcome) -> Outcome:
        self._restore(before)
        self._fill(arrays)
        log = OperationLog()
        with self._slots.borrowed():
            outputs = to_numpy(self._run_with_stand_ins(log)[0])
            self._slots.store()
        if log.fingerprint != self._fingerprint:
            raise Mismatch(
                "it runs other operations than at its trace, though nothing that it reads was seen "
                "to change. Calls since the last check may have used old values. This is a fault "
                "in rlkit; please report it",
                outputs,
            )
        return self._save(outputs)


def _without_numbers(output: object) -> object:
    return torch.as_tensor(output) if holds_numbers(output) else output
