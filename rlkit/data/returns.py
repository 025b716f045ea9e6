"""Returns and advantages. `terminated` stops bootstrapping; an episode's end stops the walk."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from rlkit.checks import check_count, check_number
from rlkit.data.batch.conversion import to_numpy, to_torch, to_torch_as
from rlkit.data.batch.core import Batch
from rlkit.data.buffers import kernels
from rlkit.data.buffers.hindsight import HERReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.jit import kernel


def nstep_window(
    buffer: ReplayBuffer, slots: ArrayLike, gamma: float, n_step: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow each slot for up to `n_step` steps.

    Returns the discounted sum of rewards, the discount of the value after them (0 if the episode
    terminated), and the last slot reached.
    """
    gamma, n_step = check_number("gamma", gamma, 0, 1), check_count("n_step", n_step)
    slots, store = _check_slots(buffer, slots), buffer._store
    rew, terminated, _, done = store.core()
    count, shape = len(slots), store.table.columns.get("rew", done).shape[1:]
    sums, discount, last = np.zeros(count * rew.shape[1]), np.empty(count), np.empty(count, int)
    arguments = store.rings, rew, terminated, done, slots, gamma, n_step
    kernels.nstep(*arguments, sums, discount, last)
    return sums.reshape(count, *shape), discount, last


def gae(
    rew: np.ndarray,
    value: np.ndarray,
    value_next: np.ndarray,
    terminated: np.ndarray,
    end: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016), as float64.

    All arrays are [time], oldest first; rewards and values may be [time, k]. `end` is true where
    the next row does not continue the episode.
    """
    shapes = [np.shape(array) for array in (rew, value, value_next, terminated, end)]
    if not shapes[0] or shapes[1:] != [shapes[0]] * 2 + [shapes[0][:1]] * 2:
        raise ValueError(f"rew, value, value_next, terminated and end do not match: {shapes}.")
    terminated = np.asarray(terminated, bool)
    # A time limit is not part of the task, so a truncated episode still has a future.
    result = np.array(value_next, float, order="C")
    result[terminated] = 0
    result *= gamma
    result += rew
    result -= value
    if result.size:
        decays = np.where(np.logical_or(end, terminated), 0, float(gamma * gae_lambda))
        _accumulate(result.reshape(len(result), -1), decays)
    return result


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
    _accumulate(correction[:, None], gamma * trace_lambda * np.minimum(ratio, trace_clip) * goes_on)
    next_correction = np.append(correction[1:], 0) * goes_on
    return value + correction, rho * (error + gamma * trace_lambda * next_correction)


@kernel
def _accumulate(terms: np.ndarray, decays: np.ndarray) -> None:
    """Add to each row of `[time, k]` the next, times its own decay."""
    for time in range(len(terms) - 2, -1, -1):
        if decays[time]:
            for k in range(terms.shape[1]):
                terms[time, k] += decays[time] * terms[time + 1, k]


def compute_episodic_return(
    batch: Batch,
    buffer: ReplayBuffer,
    indices: ArrayLike,
    v_s_: ArrayLike | None = None,
    v_s: ArrayLike | None = None,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> tuple[np.ndarray, np.ndarray | None]:
    """λ-returns and advantages of `batch`, the transitions at `indices`, in order of time.

    Args:
        v_s_: The next observations' values. Without them the returns are Monte Carlo sums, which
            needs `gae_lambda=1`.
        v_s: The present observations' values. With `v_s_` alone the advantages are `None`.

    Raises:
        ValueError: If the indices are out of order, or a shape differs from the rewards'.
    """
    gamma = check_number("gamma", gamma, 0, 1)
    gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
    slots = _check_slots(buffer, indices)
    rew = np.asarray(to_numpy(batch.rew), float)
    if rew.shape[:1] != slots.shape:
        raise ValueError(f"batch.rew has shape {rew.shape}, but there are {len(slots)} indices.")
    if not len(slots):
        return rew, (None if v_s is None and v_s_ is not None else rew.copy())
    terminated, following = buffer.gather(slots, "terminated"), buffer.next(slots)
    end = np.append(following[:-1] != slots[1:], True) | (following == slots)
    broken = following[end & (following != slots)]
    if len(broken) and (v_s_ is None or np.isin(broken, slots).any()):
        raise ValueError(
            "indices must follow episodes in order of time, as buffer.sample_indices(0) does, "
            f"but slot {broken[0]} does not come right after the one before it."
        )
    value = None if v_s is None else _like_rewards("v_s", v_s, rew)
    if v_s_ is None:
        if gae_lambda != 1:
            raise ValueError("Without the next values v_s_, gae_lambda must be 1.")
        zeros = np.zeros_like(rew)
        returns = gae(rew, zeros, zeros, terminated, end, gamma, 1)
        return returns, returns - (zeros if value is None else value)
    value_next = _like_rewards("v_s_", v_s_, rew)
    if value is not None:
        advantages = gae(rew, value, value_next, terminated, end, gamma, gae_lambda)
        return advantages + value, advantages
    # Within an episode each value is the previous next value, and the first one cancels.
    value = np.roll(value_next, 1, 0)
    value[np.roll(end, 1)] = 0
    return gae(rew, value, value_next, terminated, end, gamma, gae_lambda) + value, None


def compute_nstep_return(
    batch: Batch,
    buffer: ReplayBuffer,
    indices: ArrayLike,
    target_q_fn: Callable[[Any, np.ndarray], Any],
    gamma: float = 0.99,
    n_step: int = 1,
) -> Batch:
    """Set `batch.returns` to the n-step targets of the transitions at `indices`; return `batch`.

    Args:
        target_q_fn: `target_q_fn(buffer, last)` gives the value after each window's last slot, and
            the targets get its shape, dtype and device. That buffer shows the true `obs_next`.
    """
    total, discount, last = nstep_window(buffer, indices, gamma, n_step)
    source: Any = buffer
    if isinstance(buffer, HERReplayBuffer):
        total, source = buffer.follow_goals(batch, buffer._slots(indices), gamma, int(n_step))
    elif buffer.ignore_obs_next or buffer.stack_num > 1:
        source = buffer.for_targets()
    with torch.no_grad():
        target = target_q_fn(source, last)
    target = target if isinstance(target, torch.Tensor) else to_torch(target)
    if tuple(target.shape[: total.ndim]) != total.shape:
        raise ValueError(
            f"target_q_fn returned shape {tuple(target.shape)}, but must start with {total.shape}."
        )
    if not target.is_floating_point():
        target = target.to(torch.get_default_dtype())
    value = np.array(to_numpy(target), float)
    value[discount == 0] = 0  # Whatever was estimated past a terminal state, NaN included.
    batch.returns = to_torch_as((total.T + discount * value.T).T.copy(), target)
    if "weight" in batch:
        batch.weight = to_torch_as(batch.weight, target)
    return batch


def _check_slots(buffer: ReplayBuffer, indices: ArrayLike) -> np.ndarray:
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"buffer must be a whole replay buffer, not {type(buffer).__name__}.")
    return buffer._held_slots(indices)


def _like_rewards(name: str, values: ArrayLike, rew: np.ndarray) -> np.ndarray:
    array = np.asarray(to_numpy(values), float)
    if array.size != rew.size or array.shape[:1] != rew.shape[:1]:
        raise ValueError(f"{name} has shape {array.shape}, but the rewards have {rew.shape}.")
    return array.reshape(rew.shape)
