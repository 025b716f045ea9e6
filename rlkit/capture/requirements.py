"""`require`: how a step stops on a condition without a branch on data."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from rlkit.capture.trace.numbers import Formulas
    from rlkit.capture.trace.operations import OperationLog


class _Active(threading.local):
    log: OperationLog | None = None
    """Records the operations of the step that is being traced or checked in this thread."""
    formulas: Formulas | None = None
    """Those of that trace."""
    watched = False
    """True in all those runs, and in the dry run."""


active = _Active()


def require(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Inside a step, stop with `error()` unless the boolean scalar `condition` holds.

    A plain `if` would be a branch on data, which cannot be captured.

    Args:
        condition: What must hold. Where it does not, nothing after this call takes effect.
        error: Makes the exception to raise.
    """
    if active.log is not None:
        active.log.require(condition, error)
    elif not condition:
        raise error()
