"""What a step needs where its owner is not on the CPU: inputs, numbers and noise of that device."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

HAVE_FLOAT64 = {"cpu", "cuda"}


def as_input_on(device: torch.device, tensor: Tensor) -> Tensor:
    """A step's input on its device. float64 becomes float32 on one that has none."""
    if tensor.dtype == torch.float64 and device.type not in HAVE_FLOAT64:
        tensor = tensor.float()
    return tensor.to(device)


def with_numbers_on_device(func: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """Move scalars of the CPU to the device of the first argument, if that has another.

    A traced float is such a scalar, and some kernels, such as CUDA's `clamp`, refuse it.
    """
    if not args or not isinstance(args[0], Tensor) or args[0].is_cpu or func.is_view:
        return args
    device = args[0].device
    return [x.to(device) if isinstance(x, Tensor) and x.is_cpu and not x.ndim else x for x in args]


@contextmanager
def seeding(device: torch.device) -> Iterator[Callable[[], None]]:
    """Have noise that is drawn on `device`, as by dropout, follow from the CPU's generator.

    If any is drawn, that generator moves on, so it stays the only state to save. The block gets a
    function that takes back what it has drawn on the device.
    """
    if device.type == "cpu":
        yield lambda: None
        return
    module = torch.get_device_module(device)
    outer = module.get_rng_state(device)
    with torch.accelerator.device_index(device.index):
        module.manual_seed(zlib.crc32(torch.get_rng_state().numpy().tobytes()))
    start = module.get_rng_state(device)
    try:
        yield lambda: module.set_rng_state(start, device)
    finally:
        if not module.get_rng_state(device).equal(start):
            torch.rand(())
        module.set_rng_state(outer, device)
