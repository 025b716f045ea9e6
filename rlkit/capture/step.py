"""`CapturedStep`: runs a PyTorch function natively where it can, and eagerly where it cannot."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture import across
from rlkit.capture.arrays import Arrays, as_input, layout_of, to_numpy
from rlkit.capture.backend import Backend, backend_of, lacks_optimizer_state
from rlkit.capture.bound import BoundStep, Noise
from rlkit.capture.devices import as_input_on, seeding
from rlkit.capture.exchanges import ReductionCounter, counting_reductions
from rlkit.capture.guards.checks import MEMORY
from rlkit.capture.program import Mismatch, Program
from rlkit.capture.requirements import active
from rlkit.capture.settings import TORCH_STATE, drawing_from, in_mode, torch_threads
from rlkit.capture.table import Table
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.observer import SideEffect
from rlkit.capture.trace.places import Place
from rlkit.capture.trace.source import located
from rlkit.errors import CaptureWarning
from rlkit.spaces import leaves, tree_map

# Traces kept for one layout of inputs. A step that outdates this many in a row, each within
# `SHORT_LIFE` calls, costs more to trace than to run eagerly.
MAX_TRACES = 8
SHORT_LIFE = 100
MAX_LAYOUTS = 64
NOT_RUN = "not run yet"
_OFF = "capture is off"


class CapturedStep:
    """Calls `function` on a nested dict of arrays, and returns its outputs as arrays.

    `function` takes the same dict with tensors and returns a dict of tensors. It may read and
    update the parameters and buffers of `owner`, in place. Scalar outputs come back as numbers.

    Args:
        function: The step, in plain PyTorch.
        owner: The module whose state the step uses. Its float attributes are inputs of the step,
            as is any other float once it has changed. Any other change to what the step reads
            forces a new trace.
        name: What warnings and the report call the step.
        capture: If false, always run eagerly.
        generator: The source of any noise that the step draws itself, as dropout does.
        threads: The most that a large step uses, natively or eagerly. By default PyTorch's own
            setting, within the cores that this process may use.
        training: The mode in which the owner's modules run the step. By default, their own.
        prepare: Called before each trace and each eager run, to bring state that is derived from
            the modules up to date.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any]], dict[str, Any]],
        owner: nn.Module,
        *,
        name: str = "step",
        capture: bool = True,
        generator: torch.Generator | None = None,
        threads: int | None = None,
        training: bool | None = None,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self._function, self._owner, self.name = function, owner, name
        self._generator, self._threads, self._prepare = generator, threads, prepare
        self._training = training
        self._eager_reason = None if capture else _OFF
        self._programs: dict[Hashable, list[Program]] = {}
        # For each layout that runs natively: what loads `_argument`, or stops; and the binding.
        self._bound: dict[Hashable, tuple[Callable[[], int], BoundStep]] = {}
        self._argument: dict[str, object] = {}
        self._varying: dict[tuple[int, object], Place] = {}
        self._changed_once: dict[tuple[int, object], Place] = {}
        self._assigned: dict[int, Tensor] = {}
        self._eager_threads: dict[Hashable, int | None] = {}
        self._warned: set[str] = set()
        self._has_had_dry_run = False
        self._lock = threading.Lock()

    def __call__(self, inputs: object) -> dict[str, Any]:
        """Run the step on a nested dict or Batch of arrays, and return fresh outputs.

        Raises:
            TypeError: If an input is not numeric.
        """
        with self._lock:
            self._argument["inputs"] = inputs
            for load, bound in self._bound.values():
                if not load():
                    bound.run_locked()
                    return bound.results()
            self._argument.clear()
            arrays = tree_map(as_input, inputs)
            if (key := layout_of(arrays)) not in self._bound:
                outputs, program = self._run_in_python(arrays)
                if program:
                    bound, table = self.bind(tree_map(np.ndarray.copy, arrays)), Table()
                    table.load({"inputs": bound.inputs}, self._argument)
                    self._bound[key] = table.runner(), bound
                return tree_map(lambda array: array if array.ndim else array.item(), outputs)
        return self(arrays)  # once converted, they fit

    def bind(
        self,
        inputs: Arrays,
        outputs: Arrays | None = None,
        *,
        noise: Sequence[Noise] = (),
        pad_to: int | None = None,
    ) -> BoundStep:
        """Join the step to arrays of the caller's, for many calls at the least cost.

        Bindings share the step's traces, so a new one is cheap.

        Args:
            inputs: A nested dict of arrays, which each run reads and none changes.
            outputs: Arrays for some or all outputs, under their keys. They may be among `inputs`.
            noise: The inputs to draw before each run, in order.
            pad_to: Repeat the rows of the inputs up to this many, and drop those of the outputs.

        Raises:
            TypeError: If a leaf is no NumPy array.
            ValueError: If an array does not suit its noise or `pad_to`.
        """
        return BoundStep(
            self._run_in_python, self._lock, self._generator, inputs, outputs or {}, noise, pad_to
        )

    def report(self) -> str:
        """How the step has run so far."""
        current = [programs[0] for programs in self._programs.values() if programs]
        for reason in (self._eager_reason, *(program.reason for program in current)):
            if reason:
                return f"eager, because {reason}"
        return current[0].description if current else NOT_RUN

    @contextmanager
    def _torch_state(self, threads: int | None) -> Iterator[None]:
        with (
            TORCH_STATE,
            torch_threads(threads),
            torch.inference_mode(False),
            torch.enable_grad(),
            drawing_from(self._generator),
            in_mode(self._owner, self._training),
        ):
            yield

    @contextmanager
    def _watching(self, threads: int | None) -> Iterator[None]:
        """For the runs that trace or check the step. Compiled functions are then part of it."""
        outer, active.watched = active.watched, True
        try:
            with self._torch_state(threads):
                yield
        finally:
            active.watched = outer

    def _dry_run(self, step: Step, arrays: Sequence[np.ndarray]) -> DryRun:
        return DryRun(step, self._function, arrays)

    def _backend_for(self, dry_run: DryRun) -> Backend | None:
        """Where the owner does not decide it."""
        return None

    def _run_eagerly(self, step: Step, arrays: Sequence[np.ndarray]) -> Arrays:
        return to_numpy(step([torch.from_numpy(array.copy()) for array in arrays]))

    def _run_in_python(self, inputs: Arrays) -> tuple[Arrays, Program | None]:
        """One call, with any tracing or checking. Also gives the trace that can serve the next."""
        if self._prepare:
            self._prepare()
        key, arrays = layout_of(inputs), [*leaves(inputs)]
        backend = backend_of(self._owner, self._threads)
        layout, device = tree_map(lambda _: None, inputs), backend.device

        def step(tensors: Sequence[Tensor]) -> dict[str, Any]:
            remaining = iter(tensors)
            return self._function(tree_map(lambda _: as_input_on(device, next(remaining)), layout))

        if not backend.compiles:
            self._eager_reason = self._eager_reason or f"it is on {device}"
        elif self._eager_reason and self._eager_reason.startswith("it is on "):
            self._eager_reason = None
        threads = self._threads_for_eager(backend, key, arrays)
        # With no generator of its own, a step draws from the global ones, as its caller would.
        seeded = torch.device("cpu") if self._generator is None else device
        program = None if self._eager_reason else self._current_program(key)
        if program is None and not self._eager_reason and not self._is_sure_to_be_refused():
            with self._watching(threads), seeding(seeded) as undo_noise:
                # Only the first dry run is sure to be one for all learners at once.
                with counting_reductions(rehearse=self._has_had_dry_run) as counter:
                    self._has_had_dry_run = True
                    dry_run = self._dry_run(step, arrays)
                if counter.reductions:
                    self._settle_with_peers(dry_run, counter)
                if dry_run.observer.refusal or self._eager_reason:
                    dry_run.accept()
                else:
                    dry_run.undo()
                    undo_noise()
            if self._eager_reason:
                return to_numpy(dry_run.outputs), None
            backend = self._backend_for(dry_run) or backend
            self._assigned |= dry_run.assigned
            options = self._varying, self._training is not None, self._assigned
            with self._watching(backend.trace_threads):
                program = Program(step, self._owner, arrays, dry_run, backend, *options)
            self._keep(program, self._programs[key])
            if dry_run.observer.refusal:
                return to_numpy(dry_run.outputs), None
        if program is not None and not program.declined:
            with self._watching(backend.trace_threads):
                try:
                    return program.call(arrays), program
                except Mismatch as mismatch:
                    self._give_up(located(mismatch, program.line))
                    return mismatch.outputs, None
        if program is not None:
            program.calls += 1
            if isinstance(program.declined, SideEffect):
                self._warn(str(program.reason))
        with self._torch_state(threads), seeding(seeded):
            return self._run_eagerly(step, arrays), None

    def _is_sure_to_be_refused(self) -> bool:
        """Among learners, a call that makes an optimiser's state must not be a rehearsal."""
        return across.count() > 1 and bool(self._training) and lacks_optimizer_state(self._owner)

    def _settle_with_peers(self, dry_run: DryRun, counter: ReductionCounter) -> None:
        """A dry run with effects in Python counts as the call, for all learners or for none."""
        observer = dry_run.observer
        reason = located(observer.refusal, observer.line) if observer.refusal else None
        if not counter.is_rehearsal:
            if reason := next(filter(None, across.gather(reason)), None):
                self._give_up(reason)
        elif reason:
            raise RuntimeError(
                f"{self.name} can no longer be captured, because {reason}. Several learners "
                "cannot change to eager PyTorch in mid-step. Pass capture=False."
            )

    def _threads_for_eager(
        self, backend: Backend, key: Hashable, arrays: Sequence[np.ndarray]
    ) -> int | None:
        if key not in self._eager_threads:
            rows = max((len(array) for array in arrays if array.ndim), default=1)
            self._eager_threads[key] = backend.eager_threads(self._owner, rows)
        threads = self._eager_threads[key]
        if threads == 1 or self._training is False or self._eager_reason == _OFF:
            return threads
        # The call that makes an optimiser's state is eager, and its rounding would be all that
        # depends on the threads. Saved state decides, so that a resumed run does the same.
        return 1 if lacks_optimizer_state(self._owner) else threads

    def _current_program(self, key: Hashable) -> Program | None:
        """A trace that is still right. A step that changes too often is given up."""
        if key not in self._programs and len(self._programs) >= MAX_LAYOUTS:
            reason = f"its inputs have had more than {MAX_LAYOUTS} different shapes"
            for program in next(reversed(self._programs.values()))[:1]:
                reason = program.reason or located(reason, program.line)
            self._give_up(reason)
            return None
        programs = self._programs.setdefault(key, [])
        for position, program in enumerate(programs):
            if program.outdated() is None:
                programs.insert(0, programs.pop(position))
                return program
        if programs:
            self._note_varying(programs[0])
        wasted = [old for old in programs if old.calls < SHORT_LIFE and not old.is_outgrown]
        if len(wasted) == MAX_TRACES:
            change = programs[0].outdated()
            advice = (
                "Between calls, write in place, with `copy_`, and do not assign to `data`"
                if change == MEMORY
                else "Numbers may change freely, unless they decide a shape, an index or an "
                "option of an operation"
            )
            unstable = f"{change} keeps changing, and each change needs a new trace. {advice}"
            line = programs[0].line_that_reads(change)
            self._give_up(programs[0].reason or located(unstable, line))
        return None

    def _note_varying(self, program: Program) -> None:
        """A float becomes an input at its first change. An int, often a setting, at its second."""
        for place in program.changed_numbers():
            is_int = isinstance(place.read(), int | np.integer)
            if is_int and place.identity not in self._changed_once:
                self._changed_once[place.identity] = place
            elif place.identity not in self._varying:
                self._varying[place.identity] = place
                program.is_outgrown = not program.declined

    def _keep(self, program: Program, programs: list[Program]) -> None:
        """Put a new trace first among those of its layout."""
        is_again = bool(programs) and programs[0].reason == program.reason
        programs.insert(0, program)
        if len(programs) > MAX_TRACES:
            programs.pop().retire()
        # A change may only have filled a cache, or made an optimiser's state.
        declined = program.declined
        if declined and not (isinstance(declined, SideEffect) and (declined.fills or not is_again)):
            self._warn(str(program.reason))

    def _give_up(self, reason: str) -> None:
        self._eager_reason = reason
        for program in chain.from_iterable(self._programs.values()):
            program.retire()
        self._programs.clear()
        self._bound.clear()
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs in eager PyTorch, which is slower, because {reason}."
            warnings.warn(message, CaptureWarning, stacklevel=2)
