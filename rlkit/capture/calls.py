"""`CallStep`: a `CapturedStep` whose inputs and outputs are the arguments and result of a call."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.arguments import CPU, Call, Site, result_builder, result_form
from rlkit.capture.arrays import Arrays
from rlkit.capture.backend import Backend, backend_on
from rlkit.capture.bound import BoundStep
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.program import Program
from rlkit.capture.settings import torch_threads
from rlkit.capture.spans import Spans
from rlkit.capture.step import CapturedStep
from rlkit.capture.trace.arrays import taking_arrays
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.operations import address_of
from rlkit.capture.trace.places import MISSING
from rlkit.capture.trace.source import definition_of
from rlkit.capture.trees import form_of, kinds_in

_RECENT = 4
"""How many forms of arguments are tried before a call is taken apart."""


class _Route:
    """A step that is bound to a site's memory, and what makes a result of its outputs."""

    def __init__(self, step: BoundStep) -> None:
        self.step = step
        key: Any = next(iter(step.outputs))
        (form, written), arrays = key, list(step.outputs[key].values())
        self.changes = list(zip(written, map(torch.from_numpy, arrays), strict=False))
        """For each tensor among its arguments that the step writes to, its position and values."""
        self._build = result_builder(form, arrays[len(written) :])

    def result(self, tensors: list[Tensor]) -> object:
        """That of the last run. What it has written to its arguments goes to `tensors`."""
        for position, values in self.changes:
            tensors[position].copy_(values)
        return self._build()


class _Binding:
    """A site, and a route for each of its traces, since they may take turns, as in TD3."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.routes: dict[Program, _Route] = {}
        self.spare: BoundStep | None = None
        """For the calls that no route can make."""
        self.writes_to_arguments = False


class CallStep(CapturedStep):
    """Runs any function of tensors. Dry and eager runs are the user's own call, as it was made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        super().__init__(self._from_inputs, nn.Module(), name=name)
        self._plain, self._parameters = function, _positional_names(function)
        self._bindings: dict[Hashable, _Binding] = {}
        self._recent: list[_Binding] = []
        self._present: tuple[int, tuple[object, ...], dict[str, object]] | None = None
        """The thread and the arguments of the call that is being made."""
        self._result: Any = MISSING
        self._used_trace: Program | None = None
        """That of the last call that was made in Python."""
        self._used = self._written = Spans(())
        """The lasting memory of all its traces."""

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        thread, present = get_ident(), self._present
        if self._eager_reason or (present and present[0] == thread):  # it may call itself
            return self._plain(*args, **kwargs)
        with self._lock:
            for binding in self._recent:
                if (tensors := binding.site.load_if_alike(args, kwargs)) is not None:
                    break
            else:
                call = Call(args, kwargs)
                binding, tensors = self._binding_for(call), call.tensors
                binding.site.load(call.tensors, call.arrays, call.objects)
            self._present = thread, args, kwargs
            try:
                # A replay works on copies of the arguments, which share no memory with anything.
                if self._written.hold_any(tensors) or (
                    binding.writes_to_arguments and self._overlap(tensors)
                ):
                    return self._plain(*args, **kwargs)
                for route in binding.routes.values():
                    if route.step.run_natively():
                        return route.result(tensors)
                return self._call_in_python(binding, tensors)
            finally:
                self._present = None

    def _call_in_python(self, binding: _Binding, tensors: list[Tensor]) -> object:
        site = binding.site
        inputs: dict[Any, Arrays] = {site: {str(n): x for n, x in enumerate(site.inputs)}}
        step = binding.spare = binding.spare or self.bind(inputs)
        try:
            step.run_locked()
            if self._result is not MISSING:
                return self._result
        finally:
            self._result = MISSING
        route = _Route(step)
        binding.writes_to_arguments |= bool(route.changes)
        if (used := self._used_trace) is not None:
            live = {*chain(*self._programs.values())} - {used}
            others = {trace: each for trace, each in binding.routes.items() if trace in live}
            binding.routes, binding.spare = {used: route, **others}, None
        return route.result(tensors)

    def _overlap(self, tensors: list[Tensor]) -> bool:
        """Whether an argument shares its memory with another, or with what the function reads."""
        return len({*map(address_of, tensors)}) < len(tensors) or self._used.hold_any(tensors)

    def _binding_for(self, call: Call) -> _Binding:
        if (binding := self._bindings.get(call.key)) is None:
            binding = self._bindings[call.key] = _Binding(Site(call, self._parameters))
        if binding not in self._recent:
            self._recent = [binding, *self._recent[: _RECENT - 1]]
        return binding

    def _run_in_python(self, inputs: Arrays) -> tuple[Arrays, Program | None]:
        assert self._present is not None
        site: Any = next(iter(inputs))
        self._call, self._site = Call(*self._present[1:]), site
        try:
            outputs, self._used_trace = super()._run_in_python(inputs)
            return outputs, self._used_trace
        finally:
            del self._call

    def _from_inputs(self, inputs: dict[Any, Any]) -> dict[Any, Any]:
        """The step that is traced. The form of its result is the key of its outputs."""
        ((site, entries),) = inputs.items()
        tensors, args, kwargs = site.arguments(entries.values())
        versions = [tensor._version for tensor in tensors]
        converting = taking_arrays() if site.arrays else nullcontext()
        with torch.set_grad_enabled(site.with_grad), converting:
            result = self._plain(*args, **kwargs)
        written = tuple(n for n, tensor in enumerate(tensors) if tensor._version != versions[n])
        outputs = [tensors[n].detach() for n in written]
        return {(result_form(result, outputs), written): dict(enumerate(outputs))}

    def _run_eagerly(self, step: Step, arrays: Sequence[np.ndarray]) -> Arrays:
        return self._run_plainly(self._call.threads)

    def _run_plainly(self, threads: int) -> Arrays:
        call = self._call
        with (
            torch_threads(threads),
            torch.inference_mode(call.inference),
            torch.set_grad_enabled(call.with_grad),
        ):
            self._result = self._plain(*call.args, **call.kwargs)
        return {}

    def _dry_run(self, step: Step, arrays: Sequence[np.ndarray]) -> DryRun:
        call, site = self._call, self._site
        versions = [None if t.is_inference() else t._version for t in call.tensors]
        reached = self._plain, *kinds_in(site.forms[0]), *kinds_in(site.forms[1])
        # It counts as the call if it makes an optimiser's state, and must not round by the threads.
        dry_run = DryRun(lambda _: self._run_plainly(1), reached, [], site.objects)
        observer = dry_run.observer
        if not observer.refusal:
            try:
                self._check_arguments(call, site, dry_run, versions)
            except Unsupported as reason:
                line = observer.lines.that_seems_to_change(" ".join(self._parameters))
                if "requires_grad" in str(reason):
                    line = observer.lines.that_names("requires_grad", "requires_grad_") or line
                observer.refuse(reason, line)
            try:
                self._check_result(dry_run)
            except Unsupported as reason:
                observer.refuse(reason, observer.lines.last)
        if not observer.refusal:
            self._result = MISSING
        observer.line = observer.line or definition_of(self._plain)
        return dry_run

    def _devices(self, dry_run: DryRun) -> set[torch.device]:
        """Those that the call has used besides the CPU."""
        return (dry_run.devices | {tensor.device for tensor in self._call.tensors}) - {CPU}

    def _backend_for(self, dry_run: DryRun) -> Backend:
        return backend_on(next(iter(self._devices(dry_run)), CPU))

    def _check_arguments(
        self, call: Call, site: Site, dry_run: DryRun, versions: list[int | None]
    ) -> None:
        """A replay works on copies of the arguments, and can only copy their tensors back."""
        if len(devices := self._devices(dry_run)) > 1 or not self._backend_for(dry_run).compiles:
            raise Unsupported(f"it is on {' and '.join(sorted(map(str, devices)))}")
        for tensor, copy in zip(call.tensors, site.tensors, strict=True):
            if tensor.shape != copy.shape or (tensor.requires_grad and call.with_grad):
                raise Unsupported(
                    "it changes the shape or `requires_grad` of an argument; `clone` it first"
                )
        if not call.is_unchanged():
            raise Unsupported("it changes a container that it is given; return the value instead")
        if any(a.tobytes() != b.tobytes() for a, b in zip(call.arrays, site.arrays, strict=True)):
            raise Unsupported("it changes a NumPy array that it is given; pass a tensor")
        for name, value in site.objects.items():
            if type(value) is Tensor and not (value.is_leaf and value.requires_grad):
                kind = value.dtype if value.layout is torch.strided else value.layout
                what = "has a graph; detach it" if value.requires_grad else f"is of {kind}"
                raise Unsupported(f"its argument `{name}` {what}")
        uses = Counter(address_of(tensor) for tensor in call.tensors)
        uses.update(map(address_of, dry_run.tensors))
        for tensor, version in zip(call.tensors, versions, strict=True):
            unseen = not tensor.is_inference() and tensor._version == version
            if address_of(tensor) in dry_run.written and (unseen or uses[address_of(tensor)] > 1):
                raise Unsupported("it writes to an argument through `data`, or by another name")

    def _check_result(self, dry_run: DryRun) -> None:
        """A replay gives tensors that have no graph."""

        def leaf(value: object) -> None:
            if isinstance(value, Tensor) and dry_run.keeps_graph_of(value):
                raise Unsupported(
                    "it returns a tensor that needs gradients. Detach the tensor, call `backward` "
                    "on it inside, or make the call under `torch.no_grad()`"
                )

        form_of(self._result, leaf, all_records=True)
        result_form(self._result, [])

    def _keep(self, program: Program, programs: list[Program]) -> None:
        super()._keep(program, programs)
        memories = [each.memory() for each in chain(*self._programs.values())]
        self._used = Spans(tensor for used, _ in memories for tensor in used)
        self._written = Spans(tensor for _, written in memories for tensor in written)

    def _give_up(self, reason: str) -> None:
        super()._give_up(reason)
        self._bindings, self._recent = {}, []


def _positional_names(function: Callable[..., Any]) -> list[str]:
    with suppress(ValueError):  # a function written in C may have no signature
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []
