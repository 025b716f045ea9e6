"""Operations that PyTorch runs between native kernels, on the memory of those kernels."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from rlkit.capture.ir.expr import Buffer
from rlkit.capture.ir.graph import Call, Statement, View
from rlkit.capture.trace.operations import flattened

REDUCTION = "reduction"
"""The name of a call that reduces among learners."""


def _tensor(address: Callable[[Buffer], int], view: View) -> Tensor:
    if 0 in view.shape:
        return torch.empty(view.shape, dtype=view.dtype)
    size = view.buffer.size * view.buffer.dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address(view.buffer))
    flat = torch.frombuffer(memory, dtype=view.dtype, count=size // view.dtype.itemsize)
    tensor = flat.as_strided(view.shape, view.strides, view.offset)
    tensor = tensor.conj() if view.is_conj else tensor
    return torch._neg_view(tensor) if view.is_neg else tensor


def bind_call(call: Call, address: Callable[[Buffer], int], threads: int) -> Callable[[], None]:
    """A function that makes `call` on the buffers at these addresses, which must outlive it.

    A large call uses `threads` of PyTorch's, and any other one. PyTorch's own setting plays no
    part, since it differs while a step is checked, and can change how a sum is rounded.
    """
    args, kwargs = tree_map_only(View, partial(_tensor, address), call.arguments)
    # A call costs about as much as a small step, so all that can be decided is decided here.
    function = call.function._op if isinstance(call.function, OpOverload) else call.function
    compute: Callable[[], Any] = partial(function, *args, **kwargs)
    if torch._C._is_any_autocast_enabled():  # a change of that needs a new trace
        compute = partial(_without_autocast, compute)
    targets = [
        (position, _tensor(address, view), torch.Size(view.shape))
        for position, view in enumerate(call.results)
        if view
    ]
    count, present_count = threads if call.large else 1, torch.get_num_threads

    def run() -> None:
        if (before := present_count()) != count:
            torch.set_num_threads(count)
        try:
            returned = compute()
            results = (returned,) if type(returned) is Tensor else flattened(returned)
            for position, target, shape in targets:
                if results[position].shape != shape:
                    raise _other_shape(call.name, results[position].shape, shape)
                target.copy_(results[position])
        finally:
            if before != count:
                torch.set_num_threads(before)

    return run


def _without_autocast(compute: Callable[[], object]) -> object:
    """The trace holds the casts already."""
    with torch._C._DisableAutocast():
        return compute()


def _other_shape(name: str, shape: torch.Size, earlier: torch.Size) -> RuntimeError:
    return RuntimeError(
        f"In a captured step, `{name}` gave the shape {tuple(shape)}, and earlier "
        f"{tuple(earlier)}. Shapes that depend on data need capture=False."
    )


def describe(statements: Sequence[Statement], kernels: int) -> str:
    """What `capture_report` says of a step."""
    called = [each.name for each in statements if isinstance(each, Call)]
    names = dict.fromkeys(f"`{name}`" for name in called if name != REDUCTION)
    count = called.count(REDUCTION)
    work = f"{kernels} kernels" + f" around {count} reduction(s)" * bool(count)
    return f"partly native, {work}; PyTorch runs {', '.join(names)}" if names else f"native, {work}"
