"""A word of memory that changes whenever a dict does, so that guards can skip one that has not."""

import ctypes
import functools
import sys

from rlkit.capture.cpu.runtime import DICT_COUNTERS, runtime_function

# Up to CPython 3.12, the word after a dict's length is such a word (PEP 509).
_VERSION = object.__basicsize__ + 8


@functools.cache
def _watcher() -> tuple[int, int]:
    """The number of our watcher of dicts, and the address of its counters."""
    callback = ctypes.c_void_p(runtime_function("count_change"))
    counters = ctypes.CFUNCTYPE(ctypes.c_void_p)(runtime_function("find_counters"))()
    return ctypes.pythonapi.PyDict_AddWatcher(callback), counters


def _address(watched: dict[str, object]) -> int:
    if sys.version_info < (3, 13):
        return id(watched) + _VERSION
    watcher, counters = _watcher()
    ctypes.pythonapi.PyDict_Watch(watcher, ctypes.py_object(watched))
    return counters + 8 * (id(watched) // 64 % DICT_COUNTERS)


@functools.cache
def _sees_changes() -> bool:
    """Whether the word is new after each kind of change."""
    if (3, 13) <= sys.version_info < (3, 13, 1):  # its watchers miss changes to attributes
        return False
    sample = type("Sample", (), {})()
    entries = vars(sample)
    word, seen = ctypes.c_uint64.from_address(_address(entries)), []
    for number in range(100):  # until the interpreter has specialised these lines
        sample.attribute = number
        seen.append(word.value)
        entries["key"] = number
        seen.append(word.value)
        del entries["key"]
        seen.append(word.value)
    return len(set(seen)) == len(seen)


def version_address(watched: dict[str, object]) -> int | None:
    """Where that word is, if there is one. It may also change for another dict's sake."""
    return _address(watched) if _sees_changes() else None
