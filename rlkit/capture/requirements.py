"""`require`: how a step stops on a condition without a branch on data."""

import threading
from collections.abc import Callable

from torch import Tensor

active = threading.local()
"""Its `log` records the operations of the step that is being traced or checked in this thread.

Its `formulas` are those of that trace. Its `watched` is true in all those runs, and in the dry run.
"""


def require(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Inside a step, stop with `error()` unless the boolean scalar `condition` holds.

    A plain `if` would be a branch on data, which cannot be captured.

    Args:
        condition: What must hold. Where it does not, nothing after this call takes effect.
        error: Makes the exception to raise.
    """
    log = getattr(active, "log", None)
    if log is not None:
        log.require(condition, error)
    elif not condition:
        raise error()
