"""A word of memory that changes whenever a dict does, so that guards can skip one that has not."""

import ctypes
import functools
import sys

from rlkit.capture.cpu.native import DICT_COUNTERS, runtime_address

# Up to CPython 3.12, the word after a dict's length is such a word (PEP 509).
_VERSION = object.__basicsize__ + 8


@functools.cache
def _watcher() -> tuple[int, int]:
    """The number of our watcher of dicts, and the address of its counters."""
    callback = ctypes.c_void_p(runtime_address("rlkit_count_change"))
    counters = ctypes.CFUNCTYPE(ctypes.c_void_p)(runtime_address("rlkit_dict_counters"))()
    return ctypes.pythonapi.PyDict_AddWatcher(callback), counters


def version_address(watched: dict[object, object]) -> int | None:
    """Where that word is, if there is one. It may also change for another dict's sake."""
    if sys.version_info < (3, 13):
        return id(watched) + _VERSION
    if sys.version_info < (3, 13, 1):  # its watchers miss changes to attributes
        return None
    watcher, counters = _watcher()
    ctypes.pythonapi.PyDict_Watch(watcher, ctypes.py_object(watched))
    return counters + 8 * (id(watched) // 64 % DICT_COUNTERS)
