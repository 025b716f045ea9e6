"""The tensors that replace floats while a step is traced, so that those floats are inputs."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rlkit.capture.trace import purity
from rlkit.capture.trace.operations import Args, Function, Kwargs

_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "neg", "abs"}
_ARITHMETIC |= {f"__{name}__" for name in ("rsub", "rdiv", "rtruediv", "pow", "rpow")}


class OwnerFloat(Tensor):
    """For a float of the step's owner. If code asks for its type or hash, it stays a constant."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def _demand_value(self) -> None:
        module = str(sys._getframe(2).f_globals.get("__name__"))
        if not (purity.is_library(module) or purity.is_pure_for_libraries(module)):
            self.item()  # the tracer then knows that Python needs this float

    def __hash__(self) -> int:
        self._demand_value()
        return id(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this before it says no."""
        self._demand_value()
        return type(self)

    # A float is never changed in place.
    __iadd__: Any = Tensor.__add__
    __isub__: Any = Tensor.__sub__
    __imul__: Any = Tensor.__mul__
    __itruediv__: Any = Tensor.__truediv__
    __ipow__: Any = Tensor.__pow__


class OtherFloat(OwnerFloat):
    """For any other float. It rounds as a Python float does: only on meeting a true tensor.

    A step then gives the same bits whether the float is a constant of its trace or an input.
    """

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        arguments = args, kwargs or {}
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
            others = [tensor for tensor in tensors if type(tensor) is not cls]
            if not others and name in _ARITHMETIC:
                return func(*args, **arguments[1]).as_subclass(cls)
            if name != "__get__":
                floating = (other.dtype for other in others if other.is_floating_point())
                dtype = arguments[1].get("dtype") or next(floating, torch.get_default_dtype())
                arguments = tree_map_only(cls, lambda x: x.to(dtype, copy=True), arguments)
            return func(*arguments[0], **arguments[1])
