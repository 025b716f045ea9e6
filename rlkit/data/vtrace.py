"""V-trace: value targets and advantages from the actions of another, usually older, policy."""

import numpy as np

from rlkit.data.jit import kernel


def vtrace(
    rew: np.ndarray,
    value: np.ndarray,
    value_next: np.ndarray,
    terminated: np.ndarray,
    end: np.ndarray,
    log_ratio: np.ndarray,
    gamma: float,
    *,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
    trace_lambda: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Value targets (Espeholt et al. 2018, eq. 1) and policy-gradient advantages, as float64.

    All arrays are [time], oldest first. `end` is true where the next row does not continue the
    episode. `log_ratio` is the log-probability of each action under the learner's policy, less
    that under the policy that took it.
    """
    shapes = [np.shape(array) for array in (rew, value, value_next, terminated, end, log_ratio)]
    if len(shapes[0]) != 1 or len(set(shapes)) != 1:
        raise ValueError(
            f"rew, value, value_next, terminated, end and log_ratio must be [time], not {shapes}."
        )
    with np.errstate(over="ignore"):  # an infinite ratio is clipped like any other
        ratio = np.exp(np.asarray(log_ratio, float))
    rho, goes_on = np.minimum(ratio, rho_clip), ~np.logical_or(end, terminated)
    # A time limit is not part of the task, so a truncated episode still has a future.
    error = rew + gamma * np.where(terminated, 0, np.asarray(value_next, float)) - value
    correction = rho * error
    _accumulate(correction, gamma * trace_lambda * np.minimum(ratio, trace_clip) * goes_on)
    next_correction = np.append(correction[1:], 0) * goes_on
    return value + correction, rho * (error + gamma * trace_lambda * next_correction)


@kernel
def _accumulate(terms: np.ndarray, decays: np.ndarray) -> None:
    for time in range(len(terms) - 2, -1, -1):
        terms[time] += decays[time] * terms[time + 1]
