"""`require`: how a step stops on a condition without a branch on data."""

import threading
from collections.abc import Callable

from torch import Tensor

active = threading.local()
"""Its `watcher` is whatever watches the step that runs in this thread."""


def require(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Inside a step, stop with `error()` unless the boolean scalar `condition` holds.

    A plain `if` would be a branch on data, which cannot be captured.
    """
    watcher = getattr(active, "watcher", None)
    if watcher is not None:
        watcher.require(condition, error)
    elif not condition:
        raise error()
