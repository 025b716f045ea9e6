"""The disk cache of numba's kernels, keyed on all that a kernel holds and checked when read.

Numba's own looks only at the file of the kernel, though the machine code has other kernels,
intrinsics and constants inside it, and it trusts whatever it reads.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import _Intrinsic

from rlkit.methods import names_in

_LIBRARIES = ("llvmlite", "numba", "numpy")


def _describe(value: object, names: list[str], seen: set[int]) -> Iterator[object]:
    """All that goes into a kernel by way of `value`, in code that uses these `names`."""
    parts: list[object] = []
    if isinstance(value, Dispatcher):
        parts = [value.py_func, sorted(value.targetoptions.items())]
    elif isinstance(value, _Intrinsic):
        parts = [value._defn]
    elif isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__.partition(".")[0] not in _LIBRARIES:
            members = (vars(value).get(name) for name in names)
            parts = [member for member in members if not isinstance(member, ModuleType)]
    elif isinstance(value, FunctionType):
        yield value.__qualname__
        if id(value) not in seen and value.__module__.partition(".")[0] not in _LIBRARIES:
            seen.add(id(value))
            names, cells = sorted(names_in(value.__code__)), value.__closure__ or ()
            parts = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in cells)]
            parts += [value.__globals__.get(name) for name in names]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable
        parts = [value.co_consts]
    elif isinstance(value, tuple | list):
        yield len(value)
        parts = list(value)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    else:
        yield getattr(value, "__qualname__", None) or str(value), type(value).__name__
    for part in parts:
        yield from _describe(part, names, seen)


class _Files:
    """One file for each signature of a kernel. A stale or damaged one is written anew."""

    def __init__(self, stem: Path, kernel: Dispatcher) -> None:
        self._stem, self._kernel = stem, kernel

    def _path(self, key: tuple[Any, ...]) -> Path:
        digest = hashlib.sha256(repr(key[:2]).encode()).hexdigest()  # signature and processor
        return Path(f"{self._stem}.{digest[:16]}.nbc")

    def _checksum(self, contents: bytes) -> bytes:
        versions = [sys.modules[name].__version__ for name in _LIBRARIES]
        sources = repr([versions, *_describe(self._kernel, [], set())])
        return hashlib.sha256(sources.encode() + contents).digest()

    def load(self, key: tuple[Any, ...]) -> Any:
        with contextlib.suppress(OSError):
            stored = self._path(key).read_bytes()
            if self._checksum(stored[32:]) == stored[:32]:
                stored_key, compiled = pickle.loads(stored[32:])
                return compiled if stored_key == key else None
        return None

    def save(self, key: tuple[Any, ...], compiled: object) -> None:
        contents, path = dumps((key, compiled)), self._path(key)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "new").write_bytes(self._checksum(contents) + contents)
            os.replace(Path(folder, "new"), path)


class KernelCache(FunctionCache):
    """Lies where numba's would. Making one raises `RuntimeError` if there is no such place."""

    def __init__(self, kernel: Dispatcher) -> None:
        super().__init__(kernel.py_func)
        self._cache_file = _Files(Path(self.cache_path, self._impl.filename_base), kernel)

    def load_overload(self, sig: object, target_context: BaseContext) -> object:
        """Numba's own first loads all that compiling would need, SciPy too, in half a second."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)
