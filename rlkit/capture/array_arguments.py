"""What stands for a NumPy array among a compiled function's arguments while it is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.trace.operations import Args, Function, Intercepting, Kwargs

_CONVERSIONS = {"as_tensor": False, "asarray": False, "tensor": True}  # and whether they copy


class ArrayArgument:
    """It can become a tensor, or index one. NumPy's own operations cannot be traced."""

    def __init__(self, tensor: Tensor, dtype: np.dtype) -> None:
        self.tensor, self.dtype = tensor, dtype
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __len__(self) -> int:
        return len(self.tensor)

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise Unsupported("it computes with a NumPy array that it is given; pass a tensor")

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(np.ndarray, name) and not name.startswith("__"):
            self._refuse()
        raise AttributeError(name)

    __array__ = __array_ufunc__ = __getitem__ = __setitem__ = __iter__ = __bool__ = _refuse
    __eq__ = __ne__ = __hash__ = __repr__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def _unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwrapped, value))
    return value.tensor if type(value) is ArrayArgument else value


def _call(func: Function, args: Args, kwargs: Kwargs) -> Any:
    name = getattr(func, "__name__", "")
    if name in _CONVERSIONS and args and type(args[0]) is ArrayArgument:
        return args[0].tensor.to(**kwargs, copy=_CONVERSIONS[name])
    if name in ("__getitem__", "__setitem__"):
        return func(args[0], _unwrapped(args[1]), *args[2:])
    return func(*args, **kwargs)


@contextmanager
def taking_array_arguments() -> Iterator[None]:
    """Within it, PyTorch takes an `ArrayArgument` where it converts an array."""
    original = torch.from_numpy

    def from_numpy(array: Any) -> Tensor:
        return array.tensor if type(array) is ArrayArgument else original(array)

    vars(torch)["from_numpy"] = from_numpy
    try:
        with Intercepting(_call):
            yield
    finally:
        vars(torch)["from_numpy"] = original
