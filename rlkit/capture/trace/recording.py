"""`Tracer`: records an eager run of a step for a back end, and can undo that run.

Tensors are known by their storage, so views and in-place updates need no rules of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.table import Table
from rlkit.capture.trace.operations import (
    Args,
    Function,
    Kwargs,
    OperationLog,
    Rewrites,
    address_of,
    tensors_in,
)

# Stands for everything but the floats that are inputs, among the things that a value depends on.
DATA = frozenset([""])

_EXPORTS = ("numpy", "tolist", "__array__", "__repr__", "__dlpack__")
_LASTING = ("register_hook", "register_post_accumulate_grad_hook", "resize_", "resize_as_", "set_")
# Where these read a tensor on behalf of a constructor, the dispatcher is not told.
_NUMBERS = ("__bool__", "__float__", "__index__", "__int__", "item")
_CONSTRUCTORS = ("as_tensor", "asarray", "new_tensor", "tensor")
_READS_DATA = "it branches on data or reads a tensor's value, as `.item()` does"


class NeedsValues(Unsupported):
    """Python asked for the value of some floats, so they cannot be inputs."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(f"it needs the value of {', '.join(sorted(names))}")
        self.names = names


def memory_of(tensor: Tensor) -> Tensor:
    """The whole storage under a tensor, as a flat tensor."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def name_of(func: Any) -> str:
    """Of a function of PyTorch's, or of the field of a tensor that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def lasting_effect(func: Function) -> str | None:
    """Why a call of this function of PyTorch's can be neither replayed nor undone, if so."""
    name = name_of(func)
    if name in ("data", "grad") and func.__name__ == "__set__":
        return f"it assigns to `{name}` of a tensor; write in place, with `copy_`"
    if name == "grad" and func.__name__ == "__get__":
        return "it reads `grad` of a tensor; use `torch.autograd.grad`"
    if name == "backward":
        return "it calls `backward`; give the loss to `rlkit.nn.Adam.minimize`"
    return f"it calls `{name}` on a tensor" if name in _LASTING else None


class _ValueReads(Rewrites):
    """Catches the calls that read a tensor's values without going through the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if not self._tracer.paused:
            with self._tracer.noting_failure():
                self._check(func, [*args, *(kwargs or {}).values()])
        return super().__torch_function__(func, types, args, kwargs)

    def _check(self, func: Function, args: list[Any]) -> None:
        name = getattr(func, "__name__", "")
        if name in _EXPORTS:
            self._tracer.take_values(args[:1], f"it calls `{name}` on a tensor")
            raise Unsupported(f"it calls `{name}` on a tensor")
        if name in _NUMBERS:
            self._tracer.take_values(args[:1])
        elif name in _CONSTRUCTORS:
            self._tracer.take_values(tensors_in([a for a in args if isinstance(a, list | tuple)]))


class Replay(NamedTuple):
    """What repeats the operations of a trace, and how `capture_report` describes it."""

    table: Table
    description: str


class Tracer(OperationLog):
    """A back end subclasses it, to turn the operations into something that can be run again."""

    def __init__(self, floats: dict[str, Tensor]) -> None:
        super().__init__()
        self._value_reads = _ValueReads(self)
        self.external: dict[int, Tensor] = {}
        """The tensors that the step did not make itself, by address."""
        self.draws: list[Callable[..., Any]] = []
        self.failure: Unsupported | None = None
        self._originals: list[tuple[Tensor, Tensor]] = []
        self._sources = {address_of(cell): frozenset([name]) for name, cell in floats.items()}
        self._floats = dict(self._sources)

    def calls(self) -> TorchFunctionMode:
        return self._value_reads

    def undo(self) -> None:
        for memory, original in self._originals:
            if not torch.equal(memory, original):
                memory.copy_(original)

    def _keep(self, tensor: Tensor) -> Tensor:
        """Note a tensor from outside, and its values for `undo`. Returns its whole memory."""
        paused, self.paused = self.paused, True
        memory = memory_of(tensor)
        self._originals.append((memory, memory.clone()))
        self.paused = paused
        self.external[address_of(tensor)] = tensor
        return memory

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Unsupported as failure:
            self.failure = self.failure or failure  # the step may catch it
            raise

    def _sources_of(self, tensors: list[Tensor]) -> frozenset[str]:
        return frozenset().union(*(self._sources.get(address_of(t), DATA) for t in tensors))

    def take_values(self, tensors: list[Tensor], reason: str = _READS_DATA) -> None:
        """Python reads these tensors, which it may do only if they are constant."""
        if sources := self._sources_of(tensors):
            raise Unsupported(reason) if sources & DATA else NeedsValues(sources)

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with self.noting_failure():
            return self._trace(func, args, kwargs)

    def _trace(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def deliver(self, tensor: Tensor, array: np.ndarray) -> None:
        """Have each replay copy a result of the step to a NumPy array."""
        raise NotImplementedError

    def written(self) -> set[int]:
        """The addresses, among `external`, that a replay may write to."""
        raise NotImplementedError

    def finish(self) -> Replay:
        raise NotImplementedError
