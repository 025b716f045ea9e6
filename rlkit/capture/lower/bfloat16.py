"""bfloat16 as Muon uses it. Like PyTorch, kernels compute in float32 and round each result."""

import torch

from rlkit.capture.ir.expr import Expr, Load, where

OPERATIONS = {"_to_copy", "clone", "copy", "add", "sub", "mul", "div", "neg", "mm", "addmm"}
OPERATIONS |= {"clamp", "clamp_min", "linalg_vector_norm", "norm"}
"""Those for which that holds. Others round their scalars or their partial results too."""


def widen(bits: Load) -> Expr:
    """The float32 that these 16 bits stand for."""
    return (bits.to(torch.int32) << 16).bits(torch.float32)


def narrow(value: Expr) -> Expr:
    """The bits of the bfloat16 nearest to a float32. A tie goes to the even one."""
    bits = value.bits(torch.int32)
    nearest = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return where(value.ne(value), 0x7FC0, nearest).to(torch.int16)
