"""`Memory`: which buffer holds each tensor of a trace."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlkit.capture.ir.expr import DTYPES, Buffer, Load, Operand, Unsupported, const, dense
from rlkit.capture.ir.graph import Graph, View, covers
from rlkit.capture.lower import bfloat16
from rlkit.capture.trace.operations import address_of

# Memory of a type that kernels lack is, to them, integers of its size.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def _buffer_for(tensor: Tensor, address: int | None = None) -> Buffer:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise Unsupported(f"it uses a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    if tensor._is_zerotensor():
        raise Unsupported("it uses a tensor that has no memory")
    dtype = tensor.dtype if tensor.dtype in DTYPES else _INTEGERS[tensor.dtype.itemsize]
    return Buffer(tensor.untyped_storage().nbytes() // dtype.itemsize, dtype, address)


class Memory:
    """Tensors are known by their storage. `keep` is told of each that the step did not make."""

    def __init__(self, graph: Graph, keep: Callable[[Tensor], object]) -> None:
        self._graph, self._keep = graph, keep
        self._buffers: dict[int, Buffer] = {}

    def holds(self, tensor: Tensor) -> bool:
        return address_of(tensor) in self._buffers

    def buffer(self, tensor: Tensor) -> Buffer:
        if not tensor.numel():
            return Buffer(0, _buffer_for(tensor).dtype)
        if (address := address_of(tensor)) not in self._buffers:
            self._buffers[address] = _buffer_for(tensor, address)
            self._keep(tensor)
        while self._buffers[address] in self._graph.renamed:
            self._buffers[address] = self._graph.renamed[self._buffers[address]]
        return self._buffers[address]

    def adopt(self, tensor: Tensor) -> Buffer:
        """Note memory that outlives the step, and that the trace itself does not touch."""
        buffer = self._buffers[address_of(tensor)] = _buffer_for(tensor, address_of(tensor))
        return buffer

    def allocate(self, tensor: Tensor) -> None:
        """Give a tensor's storage a new scratch buffer."""
        if tensor.numel():
            self._buffers[address_of(tensor)] = _buffer_for(tensor)

    def move_to_scratch(self, tensor: Tensor) -> None:
        """From now on, work on a copy of a tensor's storage."""
        old = self.buffer(tensor)
        self.allocate(tensor)
        self._graph.assign(dense(self.buffer(tensor), [old.size]), dense(old, [old.size]))

    def view(self, tensor: Tensor) -> View:
        """A tensor as an argument or a result of a call of PyTorch."""
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(self.buffer(tensor), tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def _elements(self, tensor: Tensor) -> Load:
        buffer = self.buffer(tensor)
        stored = torch.int16 if tensor.dtype == torch.bfloat16 else tensor.dtype
        if buffer.dtype != stored or tensor.is_neg():
            raise Unsupported(f"kernels cannot read this tensor of {tensor.dtype}")
        return Load(buffer, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def load(self, tensor: Tensor) -> Load:
        """A tensor as an operand of kernels. One of bfloat16 is a copy in float32."""
        load = self._elements(tensor)
        if tensor.dtype != torch.bfloat16:
            return load
        order = sorted(range(load.rank), key=lambda axis: -load.strides[axis])
        copy = self._graph.copy(bfloat16.widen(load.permute(*order)))
        return copy.permute(*map(order.index, range(load.rank)))

    def store(self, tensor: Tensor, value: Operand, is_new: bool) -> None:
        """Append the statement that gives a tensor its value."""
        # Memory that is wholly overwritten gets a new name, so most buffers are written only once.
        if is_new or (self.buffer(tensor).address is None and covers(self._elements(tensor))):
            self.allocate(tensor)
        target = self._elements(tensor)
        if tensor.dtype == torch.bfloat16:
            value = bfloat16.narrow(const(value, torch.float32))
        value = const(value, target.dtype)
        if len(value.shape) > target.rank:
            value = value.rewrite(lambda load: load.strided((), ()))
        self._graph.assign(target, value)
