"""The eager run that comes before each trace, and shows whether the step may be repeated.

Tracing and checking run a step several times for one call, which is safe only if it has no effects
in Python. If this run had such effects, it counts as the call. If not, its writes to tensors are
undone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlkit.capture.trace.observer import Observer
from rlkit.capture.trace.operations import Args, Function, Kwargs, address_of, tensors_in
from rlkit.capture.trace.recording import lasting_effect, name_of

Step = Callable[[Sequence[Tensor]], dict[str, Any]]


class DryRun(TorchFunctionMode):
    """Runs `step`, which calls `function`, on `arrays`. See `observer` for what it found."""

    def __init__(
        self, step: Step, function: Callable[..., Any], arrays: Sequence[np.ndarray]
    ) -> None:
        super().__init__()
        self.observer = Observer(function, self._found)
        self.tensors: list[Tensor] = []
        """The tensors that the step could access through Python objects."""
        self.uses_gradients = False
        """Whether it matters to the step which tensors get gradients."""
        self._known: set[int] = set()
        self._originals: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._frozen: dict[int, tuple[Tensor, bool]] = {}
        self._random_state = torch.get_rng_state()
        inputs = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
        with self:
            self.outputs = self.observer.watch(lambda: step(inputs))
        if any(tensor.requires_grad != before for tensor, before in self._frozen.values()):
            self.observer.refuse("it changes `requires_grad` of a parameter")

    def undo(self) -> None:
        torch.set_rng_state(self._random_state)
        for storage, original in self._originals:
            now, before = (_as_bytes(each) for each in (storage, original))
            if not torch.equal(now, before):  # other processes may be reading it
                now.copy_(before)
        self._originals.clear()

    def _found(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._keep(tensor)

    def _keep(self, tensor: Tensor, made: bool = False) -> None:
        """Save the values of a tensor from outside, on first sight."""
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
                self.observer.refuse("it uses a tensor that is sparse, or not yet initialised")
            elif not torch._C._has_storage(tensor):
                return  # `vmap` has wrapped it around one that was seen
            elif (address := address_of(tensor)) not in self._known:
                self._known.add(address)
                if not made:
                    storage = tensor.untyped_storage()
                    self._originals.append((storage, storage.clone()))

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.observer.refusal:
            self._before(func, [*args, *kwargs.values()])
        result = func(*args, **kwargs)
        for tensor in () if self.observer.refusal else tensors_in(result):
            self._keep(tensor, made=True)
        return result

    def _before(self, func: Function, args: list[Any]) -> None:
        if reason := lasting_effect(func):
            self.observer.refuse(reason)
        asks = name_of(func).startswith("requires_grad") and isinstance(args[0], nn.Parameter)
        self.uses_gradients |= asks or func is torch.autograd.grad
        for tensor in tensors_in(args):
            self._keep(tensor)
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._frozen:
                self._frozen[id(tensor)] = tensor, tensor.requires_grad
                if tensor._backward_hooks:
                    self.observer.refuse("a parameter has a hook")


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
