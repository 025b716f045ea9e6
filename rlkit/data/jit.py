"""Compile kernels with numba, with a disk cache wherever one can be written."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile `function` on its first call."""
    try:
        return cast(Function, numba.njit(cache=True)(function))
    except RuntimeError:  # A read-only install has nowhere to keep the cache.
        return cast(Function, numba.njit(function))
