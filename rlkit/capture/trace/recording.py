"""`Tracer`: records an eager run of a step for a back end, and can undo that run.

Tensors are known by their storage, so views and in-place updates need no rules of their own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.settings import TORCH_STATE, drawing_from
from rlkit.capture.table import Table
from rlkit.capture.trace.backup import Backup
from rlkit.capture.trace.operations import (
    Args,
    Function,
    Kwargs,
    OperationLog,
    address_of,
    tensors_in,
)

# Stands for everything but the floats that are inputs, among the things that a value depends on.
DATA = frozenset([""])

_EXPORTS = ("numpy", "tolist", "__array__", "__repr__", "__dlpack__")
# Where these read a tensor on behalf of a constructor, the dispatcher is not told.
_NUMBERS = ("__bool__", "__float__", "__index__", "__int__", "item")
_CONSTRUCTORS = ("as_tensor", "asarray", "new_tensor", "tensor")
# These read sizes from a tensor of integers.
_SIZED = ("tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu")
_READS_DATA = "it branches on data or reads a tensor's value, as `.item()` does"


class NeedsValues(Unsupported):
    """Python asked for the value of some floats, so they cannot be inputs."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(f"it needs the value of {', '.join(sorted(names))}")
        self.names = names


def memory_of(tensor: Tensor) -> Tensor:
    """The whole storage under a tensor, as a flat tensor."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


class Replay(NamedTuple):
    """What repeats the operations of a trace, and how `capture_report` describes it."""

    table: Table
    description: str


class LentGenerator:
    """Gives the generator of a replay to the random operations in the middle of it."""

    def __init__(self) -> None:
        self._generator: torch.Generator | None = None

    def use(self, generator: torch.Generator | None) -> None:
        self._generator = generator

    def drawing(self, func: OpOverload) -> Function:
        """`func`, with its noise from that generator."""
        takes_one = any(argument.name == "generator" for argument in func._schema.arguments)
        return partial(self._pass if takes_one else self.call, func._op)

    def call(self, func: Function, /, *args: object, **kwargs: object) -> object:
        """Call `func` while that generator stands in for the global one."""
        with TORCH_STATE, drawing_from(self._generator):
            return func(*args, **kwargs)

    def _pass(self, func: Function, /, *args: object, **kwargs: object) -> object:
        return func(*args, **kwargs | {"generator": self._generator})


class Tracer(OperationLog):
    """A back end subclasses it, to turn the operations into something that can be run again."""

    def __init__(self, floats: dict[str, Tensor]) -> None:
        super().__init__()
        self.external: dict[int, Tensor] = {}
        """The tensors that the step did not make itself, by address."""
        self.draws: list[Callable[..., Any]] = []
        self.failure: Unsupported | None = None
        self._backup = Backup()
        self._sources = {address_of(cell): frozenset([name]) for name, cell in floats.items()}
        self._floats = dict(self._sources)

    def call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not self.paused:
            with self._noting_failure():
                self._check_reads(getattr(func, "__name__", ""), [*args, *kwargs.values()])
        return super().call(func, args, kwargs)

    def _check_reads(self, name: str, args: list[Any]) -> None:
        """Catch the calls that read a tensor's values without going through the dispatcher."""
        if name in _EXPORTS:
            self.take_values(args[:1], f"it calls `{name}` on a tensor")
            raise Unsupported(f"it calls `{name}` on a tensor")
        if name in _NUMBERS:
            self.take_values(args[:1])
        elif name in _SIZED:
            sizes = [x for x in args[1:] if isinstance(x, Tensor) and not x.is_floating_point()]
            self.take_values(sizes, f"the sizes that it gives to `{name}` are in a tensor")
        elif name in _CONSTRUCTORS:
            self.take_values(tensors_in([arg for arg in args if isinstance(arg, list | tuple)]))

    def undo(self) -> None:
        self._backup.restore()

    def _keep(self, tensor: Tensor) -> Tensor:
        """Note a tensor from outside, and its values for `undo`. Returns its whole memory."""
        self.external[address_of(tensor)] = tensor
        with self._pausing():
            self._backup.add(tensor)
            return memory_of(tensor)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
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
        with self._noting_failure():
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
