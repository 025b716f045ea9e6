"""Where a policy's tensors live, and in which precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

PLACEMENT = ("device", "capture")
"""The arguments that say where and how a policy runs: the loader's choice, not the file's."""


def available(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"PyTorch cannot use the device {device!r} here: {reason}") from error


def for_this_machine(arguments: dict[str, Any]) -> dict[str, Any]:
    """A saved policy's arguments, with the CPU in place of a GPU if there is none."""
    lacks_gpu = str(arguments.get("device")).startswith("cuda") and not torch.cuda.is_available()
    return {**arguments, "device": "cpu"} if lacks_gpu else arguments


@contextmanager
def in_float32() -> Iterator[None]:
    """Make new tensors float32, whatever default the user has set."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def keeping_dtypes(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A conversion such as `to` or `float` that spares statistics and bounds held in float64."""
    dtype = convert(torch.zeros(0, dtype=torch.float32)).dtype
    if dtype != torch.float32:
        raise TypeError(f"A policy with an Actor computes in float32, and cannot become {dtype}.")

    def move(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move
