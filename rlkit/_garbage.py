"""Keeps Python's garbage collector from running where it would be slow or do harm."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def without_collection() -> Iterator[bool]:
    """Yields whether the collector was enabled, as it then is again after the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield was_enabled
    finally:
        if was_enabled:
            gc.enable()


def import_without_collection(module: str, for_good: bool = False) -> ModuleType:
    """A collection meanwhile would go through all of torch again and again.

    With `for_good`, no later one visits what exists by then. That is for a process's owner to ask.
    """
    with without_collection() as was_enabled:
        try:
            return importlib.import_module(module)
        finally:
            if for_good:
                gc.freeze()
            elif was_enabled and not gc.get_freeze_count():
                gc.freeze()  # This makes the new objects old, without a visit.
                gc.unfreeze()
