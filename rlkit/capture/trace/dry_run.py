"""The eager run that comes before each trace, and shows whether the step may be repeated.

Tracing and checking run a step several times for one call, which is safe only if it has no effects
in Python. If this run had such effects, it counts as the call. If not, its writes to tensors are
undone.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from rlkit.capture.trace.backup import Backup
from rlkit.capture.trace.observer import Observer
from rlkit.capture.trace.operations import (
    SET_DATA,
    Args,
    Intercepting,
    Kwargs,
    address_of,
    placement,
    tensors_in,
)
from rlkit.capture.trace.places import GRAD, Field, Place

Step = Callable[[Sequence[Tensor]], dict[str, Any]]

# What can be neither replayed nor undone.
_LASTING = ("register_hook", "register_post_accumulate_grad_hook", "resize_", "resize_as_", "set_")


class DryRun:
    """Runs `step`, which calls `function`, on `arrays`. See `observer` for what it found."""

    def __init__(
        self,
        step: Step,
        function: object,
        arrays: Sequence[np.ndarray],
        arguments: dict[str, object] | None = None,
    ) -> None:
        self.observer = Observer(function, self._found, arguments)
        self.slots: list[Place] = []
        """Where the step may find or leave tensors that are not always the same ones."""
        self.written: set[int] = set()
        """The addresses of the memory that it has called a method in place on."""
        self._gradients: dict[int, Tensor | None] = {}
        self._first_node = torch._C._autograd._get_sequence_nr()
        self.tensors: list[Tensor] = []
        """The tensors that the step could access through Python objects."""
        self.uses_gradients = False
        """Whether it matters to the step which tensors get gradients."""
        self.devices: set[torch.device] = set()
        """Those of the tensors that it has computed with."""
        self.assigned: dict[int, Tensor] = {}
        """By id, the tensors whose `data` it has replaced."""
        self._old_data: dict[int, Tensor] = {}
        self._spent: set[Node] = set()
        self._known: set[int] = set()
        self._backup = Backup()
        self._frozen: dict[int, tuple[Tensor, bool]] = {}
        self._random_state = torch.get_rng_state()
        inputs = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
        with Intercepting(self._call):
            self.outputs = self.observer.watch(lambda: step(inputs))
        if any(tensor.requires_grad != before for tensor, before in self._frozen.values()):
            line = self.observer.lines.that_names("requires_grad", "requires_grad_")
            self.observer.refuse("it changes `requires_grad` of a parameter", line)
        found = {address_of(t) for t in self.tensors if _is_plain(t)}
        for old in self._gradients.values():
            if old is not None and _is_plain(old) and address_of(old) in found:
                line = self.observer.lines.that_names("grad", "backward")
                self.observer.refuse("it reaches a tensor's `grad` by another name too", line)
        lasting = {*map(id, self.tensors)}
        if self.assigned.keys() - lasting:
            reason = "it assigns to `data` of a gradient, an argument or a result of its own"
            line = self.observer.lines.that_seems_to_change("data")
            self.observer.refuse(f"{reason}; write in place, with `copy_`", line)
        self.slots += self.observer.weights.values()

    def keeps_graph_of(self, tensor: Tensor) -> bool:
        """Whether the caller could differentiate a result: no backward pass has freed its graph."""
        return tensor.requires_grad and self._spent.isdisjoint(_graph_of([tensor]))

    def accept(self) -> None:
        """Let the run count as the call."""
        self._old_data.clear()
        self._backup = Backup()
        self._gradients.clear()

    def undo(self) -> None:
        for place in self.slots:
            place.write(self._gradients.get(id(place.holder), place.value))
        for identity, data in self._old_data.items():
            self.assigned[identity].data = data
        torch.set_rng_state(self._random_state)
        self._backup.restore()
        self.accept()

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
                    self._backup.add(tensor)

    def _call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not self.observer.refusal:
            self._before(func, [*args, *kwargs.values()], kwargs)
        result = func(*args, **kwargs)
        for tensor in () if self.observer.refusal else tensors_in(result):
            self._keep(tensor, made=True)
        return result

    def _before(self, func: Any, args: list[Any], kwargs: Kwargs) -> None:
        action = getattr(func, "__name__", "")
        is_field = action in ("__get__", "__set__", "__delete__")
        name = getattr(func.__self__, "__name__", "") if is_field else action
        if action in _LASTING:
            self.observer.refuse(f"it calls `{action}` on a tensor")
        asks = name.startswith("requires_grad") and isinstance(args[0], nn.Parameter)
        differentiates = action == "backward" or func is torch.autograd.grad
        self.uses_gradients |= asks or differentiates
        if differentiates and not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            self._spent.update(filter(_frees_tensors, _graph_of(tensors_in(args[0]))))
        if name in ("grad", "_grad") and action.startswith("__") and args[0].is_leaf:
            self._note_gradient(args[0])
        elif func == SET_DATA:
            self._before_assigning(*args)
        elif action == "backward":
            self._before_backward(tensors_in(args[0]))
        elif action == "__setitem__" or (action.endswith("_") and not action.endswith("__")):
            self.written.update(address_of(t) for t in tensors_in(args[:1]) if _is_plain(t))
        for tensor in tensors_in(args):
            self._keep(tensor)
            self.devices.add(tensor.device)
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._frozen:
                self._frozen[id(tensor)] = tensor, tensor.requires_grad
                if tensor._backward_hooks:
                    self.observer.refuse("a parameter has a hook")

    def _note_gradient(self, leaf: Tensor) -> None:
        if id(leaf) not in self._gradients:
            self.slots.append(place := Field(leaf, GRAD, "grad"))
            place.value = None  # or the trace would seem to keep this gradient
            self._gradients[id(leaf)] = leaf.grad
            if leaf.grad is not None:
                self._keep(leaf.grad)

    def _before_assigning(self, tensor: Tensor, data: Tensor) -> None:
        """`p.data += 1` also assigns, but the very memory that is there."""
        is_plain = isinstance(data, Tensor) and _is_plain(data)
        is_same = is_plain and placement(data) == placement(tensor)
        if not is_same and id(tensor) not in self.assigned:
            self.assigned[id(tensor)], self._old_data[id(tensor)] = tensor, tensor.data

    def _before_backward(self, roots: list[Tensor]) -> None:
        """Find the tensors whose gradients it may add to."""
        for node in _graph_of(roots):
            if hasattr(node, "variable"):
                self._note_gradient(node.variable)
                if node.variable._backward_hooks or node.variable._post_accumulate_grad_hooks:
                    self.observer.refuse("a parameter has a hook")
            elif node._sequence_nr() < self._first_node:
                self.observer.refuse("it differentiates what was computed before it was called")


def _graph_of(roots: list[Tensor]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors would reach."""
    pending = [get_gradient_edge(root).node for root in roots if root.requires_grad]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


def _frees_tensors(node: Node) -> bool:
    """Whether a second backward pass through it is an error."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


def _is_plain(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and torch._C._has_storage(tensor)
        return is_dense and tensor.numel() > 0
