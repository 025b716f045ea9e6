"""The eager run that comes before each trace, and shows whether the step may be repeated.

Tracing and checking run a step several times for one call, which is safe only if it has no effects
in Python. If this run had such effects, it counts as the call. If not, its writes to tensors are
undone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.trace.observer import Observer
from rlkit.capture.trace.operations import Args, Intercepting, Kwargs, address_of, tensors_in

Step = Callable[[Sequence[Tensor]], dict[str, Any]]

_LASTING = ("register_hook", "register_post_accumulate_grad_hook", "resize_", "resize_as_", "set_")
# What can be neither replayed nor undone, by the function or field and by what is done with it.
_REFUSALS = {
    **{(name, name): f"it calls `{name}` on a tensor" for name in _LASTING},
    ("backward", "backward"): "it calls `backward`; give the loss to `rlkit.nn.Adam.minimize`",
    ("data", "__set__"): "it assigns to `data` of a tensor; write in place, with `copy_`",
    ("grad", "__set__"): "it assigns to `grad` of a tensor; write in place, with `copy_`",
    ("grad", "__get__"): "it reads `grad` of a tensor; use `torch.autograd.grad`",
}


class DryRun:
    """Runs `step`, which calls `function`, on `arrays`. See `observer` for what it found."""

    def __init__(self, step: Step, function: object, arrays: Sequence[np.ndarray]) -> None:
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
        with Intercepting(self._call):
            self.outputs = self.observer.watch(lambda: step(inputs))
        if any(tensor.requires_grad != before for tensor, before in self._frozen.values()):
            self.observer.refuse("it changes `requires_grad` of a parameter")

    def undo(self) -> None:
        torch.set_rng_state(self._random_state)
        for storage, original in self._originals:
            now, before = _as_bytes(storage), _as_bytes(original)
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

    def _call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not self.observer.refusal:
            self._before(func, [*args, *kwargs.values()])
        result = func(*args, **kwargs)
        for tensor in () if self.observer.refusal else tensors_in(result):
            self._keep(tensor, made=True)
        return result

    def _before(self, func: Any, args: list[Any]) -> None:
        action = getattr(func, "__name__", "")
        is_field = action in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_field else action
        if reason := _REFUSALS.get((name, action)):
            self.observer.refuse(reason)
        asks = name.startswith("requires_grad") and isinstance(args[0], nn.Parameter)
        self.uses_gradients |= asks or func is torch.autograd.grad
        for tensor in tensors_in(args):
            self._keep(tensor)
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._frozen:
                self._frozen[id(tensor)] = tensor, tensor.requires_grad
                if tensor._backward_hooks:
                    self.observer.refuse("a parameter has a hook")


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
