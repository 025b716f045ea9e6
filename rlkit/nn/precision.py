"""float64 for statistics and bounds, also beside a device that has none, such as Apple's."""

import torch
from torch import Tensor

_HAVE_FLOAT64 = ("cpu", "cuda")


def float64_device(device: torch.device) -> torch.device:
    """Where a network on `device` keeps its float64 values: there, or else on the CPU."""
    return device if device.type in _HAVE_FLOAT64 else torch.device("cpu")


def in_float64(x: Tensor) -> Tensor:
    """`x` as float64, on the device that `float64_device` gives."""
    return x.to(float64_device(x.device)).double()
