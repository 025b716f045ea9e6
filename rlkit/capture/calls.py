"""`CallStep`: a `CapturedStep` whose inputs and outputs are the arguments and result of a call."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.arguments import CPU, Call, Site, result_builder, result_form
from rlkit.capture.array_arguments import taking_array_arguments
from rlkit.capture.arrays import Arrays
from rlkit.capture.bound import BoundStep
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.program import Program
from rlkit.capture.settings import torch_threads
from rlkit.capture.step import CapturedStep
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.operations import address_of
from rlkit.capture.trace.places import MISSING
from rlkit.capture.trees import form_of, kinds_in

_RECENT = 4
"""How many forms of arguments are tried before a call is taken apart."""


class _Binding:
    """A site, and the step that is bound to its memory."""

    def __init__(self, site: Site, step: BoundStep) -> None:
        self.site, self.step = site, step
        self._outputs: Arrays | None = None
        self.changes: list[tuple[int, Tensor]] = []
        """For each tensor among its arguments that the step writes to, its position and values."""

    def result(self, tensors: list[Tensor]) -> object:
        """That of the last run. What it has written to its arguments goes to `tensors`."""
        if self._outputs is not self.step.outputs:
            self._outputs = self.step.outputs
            key: Any = next(iter(self._outputs))
            (form, written), arrays = key, list(self._outputs[key].values())
            self.changes = list(zip(written, map(torch.from_numpy, arrays), strict=False))
            self._build = result_builder(form, arrays[len(written) :])
        for position, values in self.changes:
            tensors[position].copy_(values)
        return self._build()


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
                if binding.changes and len({*map(address_of, tensors)}) < len(tensors):
                    return self._plain(*args, **kwargs)  # copies would not see each other's writes
                binding.step.run_locked()
                return binding.result(tensors) if self._result is MISSING else self._result
            finally:
                self._present, self._result = None, MISSING

    def _binding_for(self, call: Call) -> _Binding:
        if (binding := self._bindings.get(call.key)) is None:
            site = Site(call, self._parameters)
            arrays = [*(tensor.numpy() for tensor in site.tensors), *site.arrays]
            inputs: dict[Any, Arrays] = {site: {str(n): x for n, x in enumerate(arrays)}}
            binding = self._bindings[call.key] = _Binding(site, self.bind(inputs))
        if binding not in self._recent:
            self._recent = [binding, *self._recent[: _RECENT - 1]]
        return binding

    def _run_in_python(self, inputs: Arrays) -> tuple[Arrays, Program | None]:
        assert self._present is not None
        site: Any = next(iter(inputs))
        self._call, self._site = Call(*self._present[1:]), site
        device = next(iter(site.devices), CPU)
        self._owner.register_buffer("device_marker", torch.empty(0, device=device))
        try:
            return super()._run_in_python(inputs)
        finally:
            del self._call

    def _from_inputs(self, inputs: dict[Any, Any]) -> dict[Any, Any]:
        """The step that is traced. The form of its result is the key of its outputs."""
        ((site, entries),) = inputs.items()
        tensors = list(entries.values())
        versions, (args, kwargs) = [t._version for t in tensors], site.arguments(tensors)
        converting = taking_array_arguments() if site.arrays else nullcontext()
        with torch.set_grad_enabled(site.with_grad), converting:
            result = self._plain(*args, **kwargs)
        written = tuple(n for n, tensor in enumerate(tensors) if tensor._version != versions[n])
        for n in written:
            if n >= len(site.tensors) or tensors[n].shape != site.tensors[n].shape:
                raise Unsupported("it changes an array that it is given, or the shape of a tensor")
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
                observer.refuse(
                    reason, observer.lines.that_seems_to_change(" ".join(self._parameters))
                )
            try:
                self._check_result(dry_run)
            except Unsupported as reason:
                observer.refuse(reason, observer.lines.last)
        if not observer.refusal:
            self._result = MISSING
        return dry_run

    def _check_arguments(
        self, call: Call, site: Site, dry_run: DryRun, versions: list[int | None]
    ) -> None:
        """A replay works on copies of the arguments, and can only copy their tensors back."""
        if len(site.devices) > 1:
            raise Unsupported("its arguments are on several devices")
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
            if isinstance(value, Tensor) and value.requires_grad and not dry_run.differentiates:
                raise Unsupported(
                    "it returns a tensor that needs gradients. Call `backward` inside it, detach "
                    "the tensor, or call it under `torch.no_grad()`"
                )

        form_of(self._result, leaf, all_records=True)
        result_form(self._result, [])

    def _give_up(self, reason: str) -> None:
        super()._give_up(reason)
        self._bindings, self._recent = {}, []


def _positional_names(function: Callable[..., Any]) -> list[str]:
    with suppress(ValueError):  # a function written in C may have no signature
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []
