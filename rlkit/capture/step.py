"""`CapturedStep`: runs a PyTorch function natively where it can, and eagerly where it cannot."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.cuda.driver import CudaGraphs
from rlkit.capture.cuda.tape import Taping
from rlkit.capture.ir.graph import ArithmeticBound
from rlkit.capture.lower.lowering import Lowering
from rlkit.capture.program import CHECK_EVERY, FIRST_CHECKS, Mismatch, Program, map_tree, to_numpy
from rlkit.capture.routine import Routine
from rlkit.capture.settings import drawing_from, in_mode, torch_threads
from rlkit.capture.shortcut import Shortcut, make_shortcut
from rlkit.capture.trace.observer import Changes
from rlkit.capture.trace.places import Place
from rlkit.capture.trace.rehearsal import Rehearsal, Step
from rlkit.errors import CaptureWarning

# Traces kept for one layout of inputs. A step that outdates this many in a row, each within
# `SHORT_LIFE` calls, costs more to trace than to run eagerly.
MAX_TRACES = 8
SHORT_LIFE = 100
MAX_LAYOUTS = 64
NOT_RUN = "not run yet"
# Parameters times rows below which more threads make an eager step slower.
SINGLE_THREAD_WORK = 20_000_000

BACK_ENDS: dict[str, Callable[[torch.device], Any]] = {
    "cpu": lambda device: Lowering,
    "cuda": lambda device: partial(Taping, target=CudaGraphs(device)),
}

# Tracing and checking patch classes and borrow the global generator.
_TORCH_STATE = threading.RLock()


def _flatten(tree: dict[str, Any], layout: list[Any], arrays: list[np.ndarray]) -> None:
    for name, value in tree.items():
        if isinstance(value, dict):
            layout.append(name)
            _flatten(value, layout, arrays)
            layout.append(None)
        else:
            layout.append((name, value.shape, value.dtype))
            arrays.append(value)


def _for_torch(value: Any) -> np.ndarray:
    """PyTorch has few operations for wide unsigned integers, and capture none for float16."""
    array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"A step takes numeric arrays, not one of dtype {array.dtype}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype.kind == "u" and array.itemsize > 1:
        return array.astype(np.int64)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _read(inputs: Any) -> tuple[dict[str, Any], tuple[Any, ...], list[np.ndarray]]:
    """The inputs as plain dicts, their layout, and their arrays."""
    inputs = map_tree(_for_torch, inputs)
    layout: list[Any] = []
    arrays: list[np.ndarray] = []
    _flatten(inputs, layout, arrays)
    return inputs, tuple(layout), arrays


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
        threads: PyTorch's thread count while the step runs eagerly. By default one for a small
            network, and otherwise PyTorch's own setting.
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
        self._eager_reason = None if capture else "capture is off"
        self._programs: dict[tuple[Any, ...], list[Program]] = {}
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._varying: dict[tuple[int, object], Place] = {}
        self._last: Shortcut | None = None
        self._eager_threads: dict[tuple[Any, ...], int | None] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, inputs: Any, unchanged: bool = False) -> dict[str, Any]:
        """`unchanged` vouches that since the last call only floats and weights have changed."""
        with self._lock:
            for shortcut in self._shortcuts.values():
                outputs = shortcut(inputs, not (unchanged and shortcut is self._last))
                if outputs is not None:
                    self._last = shortcut
                    return outputs
            self._last = None
            inputs, key, arrays = _read(inputs)
            outputs = self._shortcuts[key](inputs, True) if key in self._shortcuts else None
            return self._call_with_care(key, inputs, arrays) if outputs is None else outputs

    def routine(self, inputs: Any) -> Routine | None:
        """The trace that has run natively on inputs laid out like these, if there is one."""
        key = _read(inputs)[1]
        if (shortcut := self._shortcuts.get(key)) is None:
            return None
        return Routine(
            self._programs[key][0], self._generator, lambda: self._shortcuts.get(key) is shortcut
        )

    def report(self) -> str:
        """How the step has run so far."""
        if self._eager_reason:
            return f"eager, because {self._eager_reason}"
        current = [programs[0] for programs in self._programs.values() if programs]
        for program in current:
            if program.declined:
                return f"eager, because {program.declined}"
        if not current:
            return NOT_RUN
        return current[0].executable.describe()

    @contextmanager
    def _torch_state(self, threads: int | None) -> Iterator[None]:
        with (
            _TORCH_STATE,
            torch_threads(threads),
            torch.inference_mode(False),
            torch.enable_grad(),
            drawing_from(self._generator),
            in_mode(self._owner, self._training),
        ):
            yield

    def _call_with_care(
        self, key: tuple[Any, ...], inputs: Any, arrays: list[np.ndarray]
    ) -> dict[str, Any]:
        if self._prepare:
            self._prepare()
        layout = map_tree(lambda _: None, inputs)

        first = next(chain(self._owner.parameters(), self._owner.buffers()), None)
        device = torch.device("cpu") if first is None else first.device

        def step(tensors: Sequence[Tensor]) -> dict[str, Any]:
            remaining = iter(tensors)
            return self._function(map_tree(lambda _: next(remaining).to(device), layout))

        if device.type not in BACK_ENDS:
            self._eager_reason = self._eager_reason or f"it is on {device}"
        elif self._eager_reason and self._eager_reason.startswith("it is on "):
            self._eager_reason = None
        latest = self._programs.get(key, [])[:1]
        threads = self._threads or self._suitable_threads(key, arrays)
        program = None if self._eager_reason else self._current_program(key)
        if program is None and not self._eager_reason:
            with self._torch_state(threads):
                rehearsal = Rehearsal(step, self._function, arrays)
                if not rehearsal.observer.objection:
                    rehearsal.undo()
            program = self._new_program(key, step, arrays, rehearsal, device)
            if rehearsal.observer.objection:
                self._shortcuts.pop(key, None)
                return to_numpy(rehearsal.outputs)
        if program is not None and isinstance(program.declined, Changes):
            self._warn(str(program.declined))
        if program is None or program.declined:
            self._shortcuts.pop(key, None)
        elif [program] != latest or key not in self._shortcuts:
            self._shortcuts[key] = make_shortcut(program, inputs, self._generator)
        if program is not None:
            program.calls += 1
        if program is None or program.declined:
            with self._torch_state(threads):
                tensors = [torch.from_numpy(np.array(a, order="C")) for a in arrays]
                return to_numpy(step(tensors))
        with self._torch_state(1):
            try:
                if program.calls <= FIRST_CHECKS or not program.calls % CHECK_EVERY:
                    return program.run_checked(arrays)
                return program.run(arrays)
            except Mismatch as mismatch:
                self._give_up(str(mismatch))
                return mismatch.outputs

    def _current_program(self, key: tuple[Any, ...]) -> Program | None:
        """A trace that is still right. If none is, the step may be given up as too restless."""
        if key not in self._programs and len(self._programs) >= MAX_LAYOUTS:
            self._give_up(f"its inputs have had more than {MAX_LAYOUTS} different shapes")
            return None
        programs = self._programs.setdefault(key, [])
        for position, program in enumerate(programs):
            if program.outdated() is None:
                programs.insert(0, programs.pop(position))
                return program
        if len(programs) == MAX_TRACES and all(old.calls < SHORT_LIFE for old in programs):
            restless = (
                f"{programs[0].outdated()} keeps changing, and each change needs a new trace. "
                "Floats may change freely, if only tensor arithmetic uses them"
            )
            self._give_up(str(programs[0].declined or restless))
        elif programs:
            self._varying.update({place.identity: place for place in programs[0].changed_floats()})
        return None

    def _new_program(
        self,
        key: tuple[Any, ...],
        step: Step,
        arrays: list[np.ndarray],
        rehearsal: Rehearsal,
        device: torch.device,
    ) -> Program:
        programs, sets_mode = self._programs[key], self._training is not None
        with self._torch_state(1):
            back_end = BACK_ENDS[device.type](device)
            program = Program(
                step, self._owner, arrays, rehearsal, self._varying, sets_mode, back_end
            )
        programs[:] = [program, *programs[: MAX_TRACES - 1]]
        # A first change may only have filled a cache.
        excused = (ArithmeticBound, Changes) if len(programs) == 1 else ArithmeticBound
        if program.declined and not isinstance(program.declined, excused):
            self._warn(str(program.declined))
        return program

    def _suitable_threads(self, key: tuple[Any, ...], arrays: list[np.ndarray]) -> int | None:
        if key not in self._eager_threads:
            rows = max((len(array) for array in arrays if array.ndim), default=1)
            weights = (p for p in self._owner.parameters() if not nn.parameter.is_lazy(p))
            work = rows * sum(parameter.numel() for parameter in weights)
            self._eager_threads[key] = 1 if work < SINGLE_THREAD_WORK else None
        return self._eager_threads[key]

    def _give_up(self, reason: str) -> None:
        self._eager_reason = reason
        self._programs.clear()
        self._shortcuts.clear()
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs in eager PyTorch, which is slower, because {reason}."
            warnings.warn(message, CaptureWarning, stacklevel=2)
