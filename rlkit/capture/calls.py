"""`CallStep`: a `CapturedStep` whose inputs and outputs are the arguments and result of a call."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.array_arguments import ArrayArgument, taking_array_arguments
from rlkit.capture.arrays import Arrays
from rlkit.capture.bound import BoundStep
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.requirements import active
from rlkit.capture.settings import torch_threads
from rlkit.capture.step import CapturedStep
from rlkit.capture.trace.dry_run import DryRun, Step
from rlkit.capture.trace.numbers import is_number, true_values
from rlkit.capture.trace.operations import address_of
from rlkit.capture.trace.places import MISSING, is_equal
from rlkit.capture.trees import Builder, Form, builder, form_of

_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float32, torch.float64}
_ARRAY_DTYPES = {torch.empty(0, dtype=dtype).numpy().dtype for dtype in _DTYPES}
_FLAGS = {bool, type(None), str, np.bool_}
_CPU = torch.device("cpu")


class _Call:
    """The arguments of one call. Tensors and arrays are inputs; the rest is watched."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs, self.threads = args, kwargs, torch.get_num_threads()
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.objects: list[object] = []
        self.with_grad, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self.forms = form_of(args, self._leaf), form_of(kwargs, self._leaf)

    def _leaf(self, value: Any) -> Hashable:
        kind = type(value)
        if kind is Tensor:
            is_weight = value.requires_grad and (self.with_grad or value.is_leaf)
            dtype = value.dtype
            if not is_weight and dtype in _DTYPES and value.layout is torch.strided:
                self.tensors.append(value)
                return "tensor", value.shape, dtype, value.device
        elif kind in _FLAGS:
            return "flag", value, kind
        elif kind is np.ndarray and value.dtype in _ARRAY_DTYPES:
            self.arrays.append(value)
            return "array", value.shape, value.dtype
        self.objects.append(value)
        return "object", id(value) if isinstance(value, nn.Module) else None

    def is_unchanged(self) -> bool:
        """Whether its lists, dicts and records still hold what they held."""
        with torch.set_grad_enabled(self.with_grad):
            now = _Call(self.args, self.kwargs)
        same_data = map(is_, [*self.tensors, *self.arrays], [*now.tensors, *now.arrays])
        same_objects = map(is_equal, self.objects, now.objects)
        return now.forms == self.forms and all(same_data) and all(same_objects)


class _Site:
    """The memory for all calls whose arguments have one form."""

    bound: BoundStep

    def __init__(self, call: _Call, parameters: Sequence[str]) -> None:
        self.forms, self.with_grad = call.forms, call.with_grad
        with torch.inference_mode(False):
            self.tensors = [torch.empty(t.shape, dtype=t.dtype, device=_CPU) for t in call.tensors]
        self.arrays = [np.empty(array.shape, array.dtype) for array in call.arrays]
        self.devices = {tensor.device for tensor in call.tensors}
        self.objects: dict[str, object] = {}
        """By what messages call them."""
        names = [*parameters, *(f"args[{n}]" for n in range(len(parameters), len(call.args)))]
        for name, value in (*zip(names, call.args, strict=False), *call.kwargs.items()):
            for number, part in enumerate(_Call((value,), {}).objects):
                self.objects[name if part is value else f"{name}[{number}]"] = part

    def load(self, call: _Call) -> None:
        if self.tensors:
            torch._foreach_copy_(self.tensors, call.tensors)
        if self.arrays:
            for target, array in zip(self.arrays, call.arrays, strict=True):
                target[...] = array
        if objects := self.objects:
            for (name, old), new in zip(objects.items(), call.objects, strict=True):
                if not is_equal(old, new):  # guards go by identity
                    objects[name] = new

    def arguments(self, inputs: list[Tensor]) -> list[Any]:
        """The positional and the keyword arguments, made of the inputs of a trace or a check."""
        tensors, arrays = iter(inputs), iter(inputs[len(self.tensors) :])
        objects = iter(self.objects.values())

        def leaf(tag: tuple[Any, ...]) -> Builder:
            if tag[0] == "tensor":
                return tensors.__next__
            if tag[0] != "array":
                return objects.__next__ if tag[0] == "object" else lambda: tag[1]
            if getattr(active, "log", None) is None:
                return lambda: next(arrays).cpu().numpy()
            return lambda: ArrayArgument(next(arrays), tag[2])

        return [builder(form, leaf)() for form in self.forms]


def _result_form(result: object, outputs: list[Tensor]) -> Form:
    """The form of what a function has returned. Its tensors and floats go to `outputs`."""

    def leaf(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            outputs.append(value.detach())
            return "tensor", value.device, value.dtype
        if isinstance(value, float | np.floating):
            outputs.append(torch.tensor(value, dtype=torch.float64))
            return "float", value.__class__
        if type(value := true_values(value)) in _FLAGS or is_number(value):
            return "constant", value
        raise Unsupported(f"it returns a {type(value).__name__}; return tensors and numbers")

    return form_of(result, leaf, all_records=True)


def _result_builder(form: Form, outputs: Sequence[np.ndarray]) -> Builder:
    remaining, from_numpy = iter(outputs), torch.from_numpy

    def leaf(tag: tuple[Any, ...]) -> Builder:
        if tag[0] == "constant":
            return lambda: tag[1]
        array = next(remaining)
        if tag[0] == "float":
            return array.item if tag[1] is float else lambda: tag[1](array.item())
        if tag[1] != _CPU or tag[2] == torch.bfloat16:
            return lambda: from_numpy(array).to(tag[1], tag[2])
        return lambda: from_numpy(array.copy())

    return builder(form, leaf)


class CallStep(CapturedStep):
    """Runs any function of tensors. Dry and eager runs are the user's own call, as it was made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        super().__init__(self._from_inputs, nn.Module(), name=name, prepare=self._choose_device)
        self._plain, self._parameters = function, _positional_names(function)
        self._sites: dict[Hashable, _Site] = {}
        self._caller: int | None = None
        self._present: tuple[_Call, _Site] | None = None
        self._result: Any = MISSING
        self._readers: dict[_Site, tuple[Arrays, Builder, list[tuple[int, Tensor]]]] = {}

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        thread = threading.get_ident()
        if self._eager_reason or self._caller == thread:  # it may call itself
            return self._plain(*args, **kwargs)
        call = _Call(args, kwargs)
        with self._lock:
            key = call.forms, call.with_grad
            site = self._sites.get(key) or self._new_site(key, call)
            self._caller, self._present = thread, (call, site)
            try:
                site.load(call)
                site.bound.run_locked()
                return self._native_result(call, site) if self._result is MISSING else self._result
            finally:
                self._caller, self._present, self._result = None, None, MISSING

    def _new_site(self, key: Hashable, call: _Call) -> _Site:
        site = self._sites[key] = _Site(call, self._parameters)
        arrays = [*(tensor.numpy() for tensor in site.tensors), *site.arrays]
        site.bound = self.bind({site: dict(enumerate(arrays))})  # type: ignore[dict-item]
        return site

    def _native_result(self, call: _Call, site: _Site) -> object:
        outputs, reader = site.bound.outputs, self._readers.get(site)
        if reader is None or reader[0] is not outputs:
            key: Any = next(iter(outputs))
            (form, written), arrays = key, list(outputs[key].values())
            changes = zip(written, map(torch.from_numpy, arrays), strict=False)
            build = _result_builder(form, arrays[len(written) :])
            reader = self._readers[site] = outputs, build, list(changes)
        for position, values in reader[2]:
            call.tensors[position].copy_(values)
        return reader[1]()

    def _choose_device(self) -> None:
        assert self._present is not None
        device = next(iter(self._present[1].devices), _CPU)
        self._owner.register_buffer("device_marker", torch.empty(0, device=device))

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
        return {(_result_form(result, outputs), written): dict(enumerate(outputs))}

    def _run_eagerly(self, step: Step, arrays: Sequence[np.ndarray]) -> Arrays:
        assert self._present is not None
        call = self._present[0]
        with (
            torch_threads(call.threads),
            torch.inference_mode(call.inference),
            torch.set_grad_enabled(call.with_grad),
        ):
            self._result = self._plain(*call.args, **call.kwargs)
        return {}

    def _dry_run(self, step: Step, arrays: Sequence[np.ndarray]) -> DryRun:
        assert self._present is not None
        call, site = self._present
        versions = [None if t.is_inference() else t._version for t in call.tensors]
        reached = self._plain, *_classes_in(site.forms[0]), *_classes_in(site.forms[1])
        dry_run = DryRun(partial(self._run_eagerly, step), reached, [], site.objects)  # type: ignore[arg-type]
        observer = dry_run.observer
        if not observer.refusal:
            try:
                self._check_arguments(call, site, dry_run, versions)
            except Unsupported as reason:
                observer.refuse(reason, observer.line_that_changes(" ".join(self._parameters)))
            try:
                self._check_result(dry_run)
            except Unsupported as reason:
                observer.refuse(reason, observer.last_line)
        if not observer.refusal:
            self._result = MISSING
        return dry_run

    def _check_arguments(
        self, call: _Call, site: _Site, dry_run: DryRun, versions: list[int | None]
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
                what = "has a graph; detach it" if value.requires_grad else f"is of {value.dtype}"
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
        _result_form(self._result, [])

    def _give_up(self, reason: str) -> None:
        super()._give_up(reason)
        self._sites.clear()
        self._readers.clear()


def _classes_in(form: Form) -> list[type]:
    """Those of the containers, whose methods the step may call."""
    if form[0] is None:
        return []
    return [form[0], *(kind for part in form[2] for kind in _classes_in(part))]


def _positional_names(function: Callable[..., Any]) -> list[str]:
    with suppress(ValueError):  # a function written in C may have no signature
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []
