"""The back end for a GPU: keeps a step's PyTorch operations, and replays them as graphs.

Operations on the CPU, such as drawing noise or arithmetic on the owner's floats, run again before
the graph that follows them, and their results are uploaded. Each `require` ends a graph, so that a
step which it stops has changed nothing after it, on either device. So does each reduction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from rlkit.capture.cuda.driver import CudaGraphs
from rlkit.capture.devices import with_numbers_on_device
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.requirements import Reduce, require
from rlkit.capture.table import Table
from rlkit.capture.trace import schemas
from rlkit.capture.trace.operations import Args, Kwargs, address_of, tensors_in
from rlkit.capture.trace.recording import (
    DATA,
    LentGenerator,
    NeedsValues,
    Replay,
    Tracer,
    memory_of,
)

Work = Callable[[], Any]


class _Memory:
    """Stands for a storage of the traced run. `tensor` has the present one."""

    def __init__(self, tensor: Tensor | None, on_host: bool) -> None:
        self.tensor, self.on_host = tensor, on_host
        self.upload: _Memory | None = None


class _View:
    def __init__(self, memory: _Memory, like: Tensor) -> None:
        self.memory, self.place = memory, (like.shape, like.stride(), like.storage_offset())

    def read(self) -> Tensor:
        assert self.memory.tensor is not None
        return self.memory.tensor.as_strided(*self.place)


def _call(func: OpOverload, arguments: object, results: list[_Memory]) -> None:
    args, kwargs = tree_map_only(_View, _View.read, arguments)
    for memory, tensor in zip(results, tensors_in(func(*args, **kwargs)), strict=False):
        memory.tensor = tensor


class _Segment:
    """The operations up to a `require` or a reduction, and the check or call that ends them."""

    def __init__(self) -> None:
        self.host: list[Work] = []
        self.device: list[Work] = []
        self.check: Work | None = None


def _in_turn(operations: list[Work]) -> None:
    with torch.no_grad():
        for operation in operations:
            operation()


class TapeRecorder(Tracer):
    def __init__(self, floats: dict[str, Tensor], target: CudaGraphs) -> None:
        super().__init__(floats)
        self._target = target
        self._memories: dict[int, _Memory] = {}
        self._noise, self._segments = LentGenerator(), [_Segment()]
        self.draws.append(self._noise.use)
        self._outputs: list[tuple[_View, Tensor, Tensor]] = []

    def _view(self, tensor: Tensor, on_device: bool = False) -> _View:
        address = address_of(tensor)
        if not tensor.numel():
            return _View(_Memory(tensor.detach(), False), tensor)
        if address not in self._memories:
            on_host = tensor.device != self._target.device
            self._memories[address] = _Memory(self._keep(tensor), on_host)
        memory = self._memories[address]
        if memory.on_host and on_device:
            memory = memory.upload = memory.upload or self._upload(memory, memory_of(tensor))
        return _View(memory, tensor)

    def _upload(self, memory: _Memory, like: Tensor) -> _Memory:
        source, pinned = _View(memory, like), self._target.pinned_like(like)
        mirror = torch.empty_like(like, device=self._target.device)
        segment = self._segments[-1]
        segment.host.append(lambda: mirror.copy_(pinned.copy_(source.read()), non_blocking=True))
        return _Memory(mirror, False)

    def _trace(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        views = [self._view(tensor) for tensor in inputs]
        if schemas.returns_numbers(func):
            self.take_values(inputs)
            return func(*args, **kwargs)
        if schemas.is_view(func):
            return func(*args, **kwargs)
        changed = self._check(func, args, kwargs)
        sources = self._sources_of(inputs)
        result = func(*with_numbers_on_device(func, args), **kwargs)
        outputs = [] if func._schema.is_mutable else tensors_in(result)
        on_host = all(view.memory.on_host for view in views) and all(t.is_cpu for t in outputs)
        is_random = schemas.is_random(func)
        if not on_host and any(t.device != self._target.device for t in (*outputs, *changed)):
            raise Unsupported("it moves a result to another device")
        if is_random and not on_host:
            raise Unsupported(f"`{func}` draws noise on the device; draw it on the CPU")
        arguments = tree_map_only(Tensor, lambda t: self._view(t, not on_host), (args, kwargs))
        for tensor in changed:
            memory = self._view(tensor, not on_host).memory
            self._memories[address_of(tensor)], memory.upload = memory, None
        made = [_Memory(None, on_host) for _ in outputs]
        self._memories.update(zip(map(address_of, outputs), made, strict=True))
        for tensor in (*outputs, *changed):
            self._sources[address_of(tensor)] = DATA if is_random else sources
        segment = self._segments[-1]
        (segment.host if on_host else segment.device).append(partial(_call, func, arguments, made))
        return result

    def _check(self, func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The tensors that an operation writes to, if a graph can hold it."""
        if schemas.shaping_tensors(func, args, kwargs):
            raise Unsupported(f"the shape that `{func}` gives depends on data")
        for address in map(address_of, changed := schemas.changed_tensors(func, args, kwargs)):
            if address in self._floats:
                raise NeedsValues(self._floats[address])
            if address in self.constants:
                raise Unsupported("it writes to a tensor made from Python values; `clone` it first")
        return changed

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        super().require(condition, error)
        with self._pausing():
            view = self._view(condition, True)
        self._segments[-1].check = lambda: require(view.read(), error)
        self._segments.append(_Segment())

    def reduce(self, now: Reduce, in_replay: Reduce, tensor: Tensor) -> None:
        super().reduce(now, in_replay, tensor)
        with self._pausing():
            view = self._view(tensor)
        view.memory.upload, self._sources[address_of(tensor)] = None, DATA
        self._segments[-1].check = lambda: in_replay(view.read())
        self._segments.append(_Segment())

    def deliver(self, tensor: Tensor, array: np.ndarray) -> None:
        pinned = self._target.pinned_like(tensor)
        self._outputs.append((self._view(tensor.detach()), pinned, torch.from_numpy(array)))

    def written(self) -> set[int]:
        return set(self.external)  # not every operation declares what it writes to

    def finish(self) -> Replay:
        table, graphs = Table(), 0
        for segment in self._segments:
            if segment.host:
                table.call(partial(self._noise.call, _in_turn, segment.host))
            if segment.device:
                table.call(self._target.record(partial(_in_turn, segment.device)))
                graphs += 1
            if segment.check:
                table.call(segment.check)
        table.call(partial(_download, self._target, self._outputs))
        table.keep(self._segments)  # graphs use the memory that operations hold
        return Replay(table, f"{graphs} CUDA graph(s)")


def _download(target: CudaGraphs, outputs: list[tuple[_View, Tensor, Tensor]]) -> None:
    for view, pinned, _ in outputs:
        pinned.copy_(view.read(), non_blocking=True)
    target.wait()
    for _, pinned, output in outputs:
        output.copy_(pinned)
