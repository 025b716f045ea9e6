"""Compile kernels with numba, with a disk cache wherever one can be written."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` on its first call."""
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # A read-only install has nowhere to keep the cache.
        return cast(Function, numba.njit(**options)(function))


def light_kernel(function: Function) -> Function:
    """A kernel that makes no arrays, and so is called without an allocation for each argument."""
    return kernel(function, _nrt=False)
