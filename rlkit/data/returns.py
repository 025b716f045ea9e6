"""Returns and advantages. `terminated` stops bootstrapping; an episode's end stops the walk."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlkit.checks import check_count, check_number
from rlkit.data.batch.conversion import to_numpy, to_torch, to_torch_as
from rlkit.data.batch.core import Batch
from rlkit.data.buffers import kernels
from rlkit.data.buffers.hindsight import HERReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.checks import check_indices
from rlkit.data.jit import kernel


def nstep_window(
    buffer: ReplayBuffer, slots: np.ndarray, gamma: float, n_step: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow each int64 slot for up to `n_step` steps.

    Returns the discounted sum of rewards, the discount of the value after them (0 if the episode
    terminated), and the last slot reached, each shaped like `slots`.
    """
    store = buffer._store
    rew, terminated, _, done = store.core()
    if n_step == 1 and slots.ndim == 1 and store.has("rew"):
        discount = np.array((gamma, 0.0)).take(terminated.take(slots).view(np.uint8))
        return store.table.columns["rew"].take(slots, 0), discount, slots
    count = slots.size
    total, discount = np.zeros(count * rew.shape[1]), np.empty(count)
    last = np.empty(count, np.int64)
    kernels.nstep(
        store.rings,
        rew,
        terminated,
        done,
        slots.ravel(),
        float(gamma),
        n_step,
        total,
        discount,
        last,
    )
    column, shape = store.table.columns.get("rew", done), slots.shape
    if slots.ndim == 1 and column.ndim == 1:
        return total, discount, last
    return total.reshape(shape + column.shape[1:]), discount.reshape(shape), last.reshape(shape)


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
        stops = np.logical_or(end, terminated)
        _accumulate(result.reshape(len(result), -1), stops, float(gamma * gae_lambda))
    return result


@kernel
def _accumulate(terms: np.ndarray, stops: np.ndarray, decay: float) -> None:
    for time in range(len(terms) - 2, -1, -1):
        if not stops[time]:
            for k in range(terms.shape[1]):
                terms[time, k] += decay * terms[time + 1, k]


def compute_episodic_return(
    batch: Batch,
    buffer: ReplayBuffer,
    indices: Any,
    v_s_: Any = None,
    v_s: Any = None,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> tuple[np.ndarray, np.ndarray | None]:
    """λ-returns and advantages of `batch`, the transitions at `indices`, in order of time.

    `v_s_` are the values of the next observations and `v_s` those of the present ones. With
    `v_s_` alone the advantages are unknown, and `None`. Without `v_s_` the returns are Monte
    Carlo sums, which needs `gae_lambda=1`.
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
    indices: Any,
    target_q_fn: Callable[[Any, np.ndarray], Any],
    gamma: float = 0.99,
    n_step: int = 1,
) -> Batch:
    """Set `batch.returns` to the n-step targets of the transitions at `indices`; return `batch`.

    `target_q_fn(buffer, last)` gives the value after the last slot of each window. The result
    is a tensor with the shape, dtype and device of that value. The buffer that it is given
    shows the true `obs_next` when indexed.
    """
    gamma, n_step = check_number("gamma", gamma, 0, 1), check_count("n_step", n_step)
    slots = _check_slots(buffer, indices)
    total, discount, last = nstep_window(buffer, slots, gamma, n_step)
    source: Any = buffer
    if isinstance(buffer, HERReplayBuffer):
        total, source = buffer.follow_goals(batch, slots, gamma, n_step)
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
    returns = to_torch_as((total.T + discount * value.T).T.copy(), target)
    batch.returns = returns
    if "weight" in batch:
        batch.weight = to_torch_as(batch.weight, target)
    return batch


def _check_slots(buffer: ReplayBuffer, indices: Any) -> np.ndarray:
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"buffer must be a whole replay buffer, not {type(buffer).__name__}.")
    slots = check_indices(indices, buffer.maxsize)
    if slots.ndim != 1:
        raise ValueError(f"indices must have one axis, not shape {slots.shape}.")
    empty = slots[~buffer._store.holds(slots)]
    if len(empty):
        raise IndexError(f"Slot {empty[0]} holds no transition, so it has no return.")
    return slots


def _like_rewards(name: str, values: Any, rew: np.ndarray) -> np.ndarray:
    array = np.asarray(to_numpy(values), float)
    if array.size != rew.size or array.shape[:1] != rew.shape[:1]:
        raise ValueError(f"{name} has shape {array.shape}, but the rewards have {rew.shape}.")
    return array.reshape(rew.shape)
