"""Where NumPy's types meet PyTorch's. Env workers import this package, so it imports no torch."""

import sys
from typing import Any

import numpy as np


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def array_of(tensor: Any) -> np.ndarray:
    """In the same memory where possible. A float that NumPy lacks, as bfloat16, becomes float32."""
    dtype = tensor.dtype
    is_lacking = dtype.is_floating_point and dtype.itemsize < 4 and str(dtype) != "torch.float16"
    return (tensor.float() if is_lacking else tensor).numpy(force=True)


def is_wide_unsigned(dtype: np.dtype) -> bool:
    """PyTorch has few operations for these, so tensors hold them as int64."""
    return dtype.kind == "u" and dtype.itemsize > 1


def torch_dtype(dtype: np.dtype) -> Any:
    """That of the tensors for arrays of this dtype. Only for a caller that has imported torch."""
    held = np.int64 if is_wide_unsigned(dtype) else dtype
    return sys.modules["torch"].from_numpy(np.empty(0, held)).dtype
