"""`require`: how a step stops on a condition without a branch on data."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

Reduce = Callable[[Tensor], None]


class _Log(Protocol):
    """What a step's own code asks of an `OperationLog`."""

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None: ...
    def reduce(self, now: Reduce, in_replay: Reduce, tensor: Tensor) -> None: ...


class _Active(threading.local):
    log: _Log | None = None
    """Records the operations of the step that is being traced or checked in this thread."""
    formulas: Any = None
    """The `Formulas` of that trace, whose module imports this one."""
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
