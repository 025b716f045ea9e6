"""float64 for statistics and bounds, also beside a device that has none, such as Apple's."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from rlkit.capture.devices import HAVE_FLOAT64


def in_float64(x: Tensor) -> Tensor:
    """`x` as float64: on its own device, or else on the CPU."""
    return (x if x.device.type in HAVE_FLOAT64 else x.cpu()).double()


def beside(value: Tensor, x: Tensor) -> Tensor:
    """`value` on the device of `x`. If it is there, a trace or an exported graph shows nothing."""
    return value if value.device == x.device else value.to(x.device)


class KeepsFloat64(nn.Module):
    """Its float64 buffers stay on the CPU when it moves to a device that has no float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(torch.zeros(0, dtype=torch.float32)).device.type in HAVE_FLOAT64:
            return super()._apply(fn, recurse)
        return super()._apply(lambda x: x.cpu() if x.dtype == torch.float64 else fn(x), recurse)
