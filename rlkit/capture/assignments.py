"""The tensors that a step gives new memory, as in `target.data = tau * p + (1 - tau) * target`.

Whoever refers to the old memory, say through a `state_dict`, must not see the new values. So a
trace reads copies of these tensors, and after each replay they get memory that is truly new.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.spans import Spans
from rlkit.capture.trace.operations import address_of, placement

_REMEDY = "write in place, with `copy_`"


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Assignments:
    """Of one trace. `tensors` are those whose `data` the step has assigned, in any of its calls."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self._layouts = [*map(_layout, self.tensors)]
        self._before = [tensor.detach().clone() for tensor in self.tensors]
        self._assigned: list[tuple[Tensor, Tensor]] = []
        """Those that this trace assigns to, each with the memory for its new values."""
        self._written = Spans(())

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within it, a run in Python finds the copies in the tensors."""
        originals = [tensor.data for tensor in self.tensors]
        for tensor, copy in zip(self.tensors, self._before, strict=True):
            tensor.data = copy
        try:
            yield
        finally:
            for tensor, original in zip(self.tensors, originals, strict=True):
                tensor.data = original

    def plan(self, external: Container[int]) -> None:
        """Note what the traced run has assigned. It did not make `external` memory."""
        made: set[int] = set()
        for tensor, copy in zip(self.tensors, self._before, strict=True):
            address = address_of(tensor)
            if placement(tensor) == placement(copy):
                continue
            if address in external or address in made or _layout(tensor) != _layout(copy):
                what = "that is shared, or has another shape or type"
                raise Unsupported(f"it assigns to `data` a tensor {what}; {_REMEDY}")
            made.add(address)
            self._assigned.append((tensor, torch.zeros_like(copy)))

    def store(self) -> None:
        """Copy the new values that a run in Python has left to the fixed memory."""
        for tensor, memory in self._assigned:
            memory.copy_(tensor.detach())

    def check_writes(self, written: list[Tensor]) -> None:
        """A write to the old memory of these tensors would not reach their copies, nor back."""
        self._written = Spans(written)
        if self._written.hold_any([*self._before, *self.tensors]):
            raise Unsupported(f"it assigns to `data` of a tensor that it also changes; {_REMEDY}")

    def begin(self) -> bool:
        """Get ready for a replay. False if the tensors do not suit this trace."""
        if [*map(_layout, self.tensors)] != self._layouts or self._written.hold_any(self.tensors):
            return False
        with torch.no_grad():
            torch._foreach_copy_(self._before, self.tensors)
        return True

    def end(self) -> None:
        """After a replay, make the assignments."""
        with torch.inference_mode(False):
            for tensor, memory in self._assigned:
                tensor.data = memory.clone()
