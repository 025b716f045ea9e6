"""Compile kernels with numba, with a disk cache wherever one can be written."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core import event
from numba.core.dispatcher import Dispatcher

from rlkit.data.kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function, **options: object) -> Function:
    """Compile `function` on its first call."""
    compiled = numba.njit(**options)(function)
    if compiled is function:  # NUMBA_DISABLE_JIT is set
        return function
    with contextlib.suppress(RuntimeError):  # A read-only install has nowhere to keep the cache.
        compiled._cache = KernelCache(compiled)
    return cast(Function, compiled)


def light_kernel(function: Function) -> Function:
    """A kernel that makes no arrays, and so is called without an allocation for each argument."""
    return kernel(function, _nrt=False)


@functools.cache
def address_of(kernel: Callable[[int], int]) -> int:
    """That of a kernel which takes and returns an int64, as a C function. It must not raise."""
    dispatcher, signature = cast(Dispatcher, kernel), (numba.types.int64,)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


class _Notice(event.Listener):
    """Explains the wait, once, to someone who is watching. Reading from the cache is no event."""

    given = False

    def on_start(self, started: event.Event) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""  # generated code may have none
        if self.given or not module.startswith("rlkit."):
            return
        self.given = True
        if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            tqdm.write("rlkit is compiling its kernels; later runs will reuse them.", sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        """Only the start matters."""


_NOTICE = _Notice()
event.register("numba:compile", _NOTICE)
