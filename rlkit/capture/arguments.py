"""The arguments and results of a compiled function, as the inputs and outputs of a step."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, is_
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from rlkit.capture.cpu.runtime import runtime_function
from rlkit.capture.ir.expr import DTYPES, Unsupported
from rlkit.capture.requirements import active
from rlkit.capture.table import MEMMOVE, Table
from rlkit.capture.trace.arrays import ArrayStandIn, is_array
from rlkit.capture.trace.numbers import Formula, is_number, true_values
from rlkit.capture.trace.places import Entry, is_equal
from rlkit.capture.trees import Builder, Form, builder, form_of, tags_of, unpacker

_FLAGS = {bool, type(None), str, np.bool_}
CPU = torch.device("cpu")
_LAYOUT = attrgetter("shape", "dtype")


class Call:
    """The arguments of one call. Tensors and arrays are inputs; the rest is watched."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs, self.threads = args, kwargs, torch.get_num_threads()
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.objects: list[object] = []
        self.with_grad, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self.forms = form_of(args, self._leaf), form_of(kwargs, self._leaf)
        self.key = self.forms, self.with_grad

    def _leaf(self, value: Any) -> object:
        kind = type(value)
        if kind is Tensor:
            is_weight = value.requires_grad and (self.with_grad or value.is_leaf)
            dtype = value.dtype
            if not is_weight and dtype in DTYPES and value.layout is torch.strided:
                self.tensors.append(value)
                return "tensor", value.shape, dtype, value.device
        elif kind in _FLAGS:
            return "flag", value, kind
        elif is_array(value):
            self.arrays.append(value)
            return "array", value.shape, value.dtype
        self.objects.append(value)
        return "object", id(value) if isinstance(value, nn.Module) else None

    def is_unchanged(self) -> bool:
        """Whether its lists, dicts and records still hold what they held."""
        with torch.set_grad_enabled(self.with_grad):
            now = Call(self.args, self.kwargs)
        same_data = map(is_, [*self.tensors, *self.arrays], [*now.tensors, *now.arrays])
        same_objects = map(is_equal, self.objects, now.objects)
        return now.forms == self.forms and all(same_data) and all(same_objects)


class Site:
    """The memory for all calls whose arguments have one form.

    That on the CPU is the step's `inputs`. A trace reads any other as it does a module's buffers.
    """

    def __init__(self, call: Call, parameters: Sequence[str]) -> None:
        self.forms, self.with_grad = call.forms, call.with_grad
        with torch.inference_mode(False):
            self.tensors = [t.new_empty(t.shape) for t in call.tensors]
        self.arrays = [np.empty(array.shape, array.dtype) for array in call.arrays]
        self.inputs = [*(tensor.numpy() for tensor in self.tensors if tensor.is_cpu), *self.arrays]
        self._array_places: list[Entry] = []
        self.objects: dict[str, object] = {}
        """By what messages call them."""
        names = [*parameters, *(f"args[{n}]" for n in range(len(parameters), len(call.args)))]
        for name, value in (*zip(names, call.args, strict=False), *call.kwargs.items()):
            parts = Call((value,), {})
            for number, part in enumerate(parts.objects):
                self.objects[name if part is value else f"{name}[{number}]"] = part
            for array in self.arrays[len(self._array_places) :][: len(parts.arrays)]:
                self._array_places.append(Entry({name: array}, name, name))
        self._prepare_shortcut(call)

    def _prepare_shortcut(self, call: Call) -> None:
        self._unpack_args, self._unpack_kwargs = map(unpacker, self.forms)
        leaves: list[Any] = []
        self._unpack_args(call.args, leaves), self._unpack_kwargs(call.kwargs, leaves)
        tags = [*tags_of(self.forms[0]), *tags_of(self.forms[1])]
        self._kinds = [*map(type, leaves)]
        self._is_tensor, self._is_array, self._is_object = (
            [tag[0] == name for tag in tags] for name in ("tensor", "array", "object")
        )
        self._is_fixed = [
            tag[0] == "flag" or (tag[0] == "object" and isinstance(leaf, nn.Module | Tensor))
            for tag, leaf in zip(tags, leaves, strict=True)
        ]
        self._fixed = [*compress(leaves, self._is_fixed)]
        self._fit: Callable[..., bool] = lambda *_: False
        if all(tensor.is_cpu for tensor in self.tensors):
            # It compares types, dtypes, devices, shapes, strides and `requires_grad`.
            guards = TensorGuards(*self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._fit, self._copy_from = guards.check, _copier(self.tensors)

    def load_if_alike(self, args: object, kwargs: object) -> list[Tensor] | None:
        """If a call has this form, and dense tensors on the CPU, load it and give those."""
        leaves: list[Any] = []
        if not (
            self._unpack_args(args, leaves)
            and (not (kwargs or self.forms[1][1]) or self._unpack_kwargs(kwargs, leaves))
            and [*map(type, leaves)] == self._kinds
            and (
                not self._fixed or all(map(is_equal, compress(leaves, self._is_fixed), self._fixed))
            )
            and torch.is_grad_enabled() is self.with_grad
            and self._fit(*(tensors := [*compress(leaves, self._is_tensor)]))
        ):
            return None
        arrays = [*compress(leaves, self._is_array)] if self.arrays else ()
        if arrays and [*map(_LAYOUT, arrays)] != [*map(_LAYOUT, self.arrays)]:
            return None
        self._copy_from(tensors)
        if arrays or self.objects:
            self.load((), arrays, compress(leaves, self._is_object))
        return tensors

    def load(
        self, tensors: Sequence[Tensor], arrays: Sequence[np.ndarray], objects: Iterable[object]
    ) -> None:
        """Take the arguments of a call."""
        if tensors:
            torch._foreach_copy_(self.tensors, tensors)  # type: ignore[arg-type]
        if arrays:
            for target, array in zip(self.arrays, arrays, strict=True):
                target[...] = array
        for (name, old), new in zip(self.objects.items(), objects, strict=True):
            if old is not new and not is_equal(old, new):  # guards go by identity
                self.objects[name] = new

    def arguments(self, inputs: Iterable[Tensor]) -> tuple[list[Tensor], Any, Any]:
        """The tensors, `args` and `kwargs` of a trace or a check, made of the step's inputs."""
        remaining, formulas = iter(inputs), active.formulas
        tensors = [next(remaining) if t.is_cpu else t.detach() for t in self.tensors]
        arrays = [
            ArrayStandIn(place.value, tensor, Formula(place.read, (), place), formulas)
            if formulas
            else tensor.numpy()
            for place, tensor in zip(self._array_places, remaining, strict=True)
        ]
        objects = iter(self.objects.values())
        parts = {"tensor": iter(tensors), "array": iter(arrays), "object": objects}

        def leaf(tag: tuple[Any, ...]) -> Builder:
            return (lambda: tag[1]) if tag[0] == "flag" else parts[tag[0]].__next__

        return tensors, builder(self.forms[0], leaf)(), builder(self.forms[1], leaf)()


def _copier(targets: list[Tensor]) -> Callable[[list[Tensor]], None]:
    """What copies dense tensors into these, in one native call."""
    table, sources = Table(), np.zeros(len(targets), np.uint64)
    for n, target in enumerate(targets):
        # The first row puts the source's address among the arguments of the second.
        call = table.block([MEMMOVE, target.data_ptr(), 0, target.nbytes])
        table.add(MEMMOVE, call + 16, table.data(sources) + 8 * n, 8, expected=call + 16)
        table.add(runtime_function("evaluate"), table.block([0]), call)
    run, note = table.runner(), partial(Struct(f"{len(targets)}Q").pack_into, sources.data, 0)

    def copy(tensors: list[Tensor]) -> None:
        note(*map(Tensor.data_ptr, tensors))
        run()

    return copy


def result_form(result: object, outputs: list[Tensor]) -> Form:
    """The form of what a function has returned. Its tensors and floats go to `outputs`."""

    def leaf(value: Any) -> object:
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


def result_builder(form: Form, outputs: Sequence[np.ndarray]) -> Builder:
    remaining, from_numpy = iter(outputs), torch.from_numpy

    def leaf(tag: tuple[Any, ...]) -> Builder:
        if tag[0] == "constant":
            return lambda: tag[1]
        array = next(remaining)
        if tag[0] == "float":
            return array.item if tag[1] is float else lambda: tag[1](array.item())
        if tag[1] != CPU or tag[2] == torch.bfloat16:
            return lambda: from_numpy(array).to(tag[1], tag[2])
        return lambda: from_numpy(array.copy())

    return builder(form, leaf)
