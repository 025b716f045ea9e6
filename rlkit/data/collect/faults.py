"""Stopping what no policy can learn from, with the env, step and field that it came from."""

import numpy as np

from rlkit.errors import NonFiniteError
from rlkit.spaces import Fault

_CHECK_ENV = "Run `rlkit check-env` on the env to find the cause."


def reward_fault(rew: np.ndarray) -> Fault:
    """The first reward that is not finite; there must be one."""
    where = tuple(int(axis) for axis in np.argwhere(~np.isfinite(rew))[0])
    position = str(list(where[1:])) if rew.ndim > 1 else ""
    return Fault(where[0], f"reward{position} {rew[where]}", non_finite=True)


def mask_fault(row: int) -> Fault:
    return Fault(row, "an action mask that allows no action while the episode goes on")


def fault_error(fault: Fault, env: int, step: int) -> ValueError:
    """`step` counts from 1; 0 is the reset."""
    when = f"at step {step} of its episode" + ("" if step else ", on reset")
    kind = NonFiniteError if fault.non_finite else ValueError
    return kind(
        f"env {env} returned {fault.message} {when}. That step was not stored and no weights were "
        f"changed; the next collect restarts the open episodes.\n{_CHECK_ENV}"
    )
