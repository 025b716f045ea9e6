"""Off-policy data: a buffer that suits the policy, and n-step samples from it."""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.transitions import reader_for
from rlkit.data.returns import nstep_window
from rlkit.policy import units, views
from rlkit.policy.acting.padding import bucket

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

# Not their subclasses, which may sample or read in ways of their own.
_PLAIN = (VectorReplayBuffer, PrioritizedVectorReplayBuffer, ReplayBuffer, PrioritizedReplayBuffer)


def make_replay_buffer(policy: BasePolicy, num_envs: int, seed: Any) -> VectorReplayBuffer:
    size = getattr(policy, "buffer_size", 100_000)
    options: dict[str, Any] = {"seed": seed, "stack_num": getattr(policy, "frame_stack", 1)}
    if single_frames := getattr(policy, "single_frames", False):
        shape = policy.observation_space.shape
        if options["stack_num"] > 1 or len(shape or ()) < 2:
            raise ValueError(
                "single_frames is for envs that stack frames themselves, on the first axis of a "
                "Box. With frame_stack, frames are stored singly already."
            )
        options.update(stack_num=shape[0], save_only_last_obs=shape[0] > 1, ignore_obs_next=True)
    if getattr(policy, "prioritized", False):
        options.update(alpha=policy.priority_alpha, beta=policy.priority_beta)
    cls = PrioritizedVectorReplayBuffer if "alpha" in options else VectorReplayBuffer
    buffer = cls(size, num_envs, **options)
    if single_frames:
        buffer._check_rows = _check_stacks
    return buffer


def _check_stacks(rows: dict[str, Any]) -> None:
    """Were the first axis colours or rows of pixels, replay would show what the env never did."""
    moved = rows["obs_next"][:, :-1] == rows["obs"][:, 1:]
    # An env may blank its final observation.
    if not moved.all() and not moved[~(rows["terminated"] | rows["truncated"])].all():
        raise ValueError(
            "single_frames takes an observation's first axis for frames that move up by one in "
            f"each step, but in these of shape {rows['obs'].shape[1:]} they do not. Set "
            "single_frames=False; frame_stack can stack frames and store each once."
        )


def draws_per_batch(policy: BasePolicy) -> int:
    """Rows or, with memory, sequences."""
    size = policy.batch_size
    return size // min(policy.sequence_length, size) if policy.memory else size


def sample_transitions(
    policy: BasePolicy, buffer: Any, draws: int | None = None, uniform: bool = False
) -> tuple[Batch, np.ndarray]:
    """A view with `act`, and its slots. The target is `rew + discount * value(next)`.

    `rew` sums up to `n_step` rewards, and `next` is the view after them. `weight`, where there is
    one, must multiply each row's loss. A policy with no `n_step` gets no targets. `uniform` says
    that the buffer is meant to have no priorities.
    """
    weighted = isinstance(buffer, PrioritizedReplayBuffer)
    if not uniform and vars(policy).get("prioritized"):
        if not weighted:
            raise TypeError(
                f"The policy has prioritized=True, but a {type(buffer).__name__} has no "
                "priorities. Use policy.make_buffer(num_envs)."
            )
        buffer.set_beta(policy.priority_beta)
    if policy.memory:
        return _sample_sequences(policy, buffer, draws or draws_per_batch(policy), weighted)
    if sample := _sample_natively(policy, buffer, draws or policy.batch_size, weighted):
        return sample
    slots = buffer.sample_indices(draws or policy.batch_size)
    data = _hindsight(policy, buffer, slots) if buffer.relabels else _rows(policy, buffer, slots)[0]
    if weighted:
        data["weight"] = buffer.importance_weights(slots)
    return wrap(data), slots


def _sample_natively(
    policy: BasePolicy, buffer: Any, count: int, weighted: bool
) -> tuple[Batch, np.ndarray] | None:
    """The sample that `_rows` would give, if it has only observations, actions and targets."""
    own = vars(policy)
    if type(buffer) not in _PLAIN or own["reads_previous"] or "n_step" not in own:
        return None
    if own.get("central_critic") or (reader := reader_for(buffer._store, count)) is None:
        return None
    gamma, n_step = own["gamma"], own["n_step"]
    if weighted:
        read = reader.read(buffer.sample_indices(count), gamma, n_step)
    else:
        read = reader.draw(buffer._rng, buffer._ring_count, gamma, n_step)
    slots, obs, act, obs_next, rew, discount = read
    batch, following = object.__new__(Batch), object.__new__(Batch)  # `wrap`, without its loop
    vars(following)["obs"] = obs_next
    vars(batch).update(obs=obs, act=act, rew=rew, discount=discount, next=following)
    if weighted:
        vars(batch)["weight"] = buffer.importance_weights(slots)
    return batch, slots


def priorities(policy: BasePolicy, buffer: Any, slots: np.ndarray) -> np.ndarray:
    """The priority that a gradient step would give each of those slots. No weight changes.

    The policy defines `td_error(batch)`, `[sample, any]`. Memory starts from the stored state.
    """
    if not hasattr(policy, "td_error"):
        raise TypeError(f"{type(policy).__name__} defines no td_error to take priorities from.")
    if not len(slots):
        return np.zeros(0, np.float32)
    padded = np.resize(slots, bucket(len(slots)))
    data, last = _rows(policy, buffer, padded)
    units.scale_rewards(policy, data, observe=False)
    if policy.memory:
        data["state"] = views.stored_state(policy, buffer, padded, ["memory"])
        history = views.present(policy, buffer, last)
        history["state"] = views.stored_state(policy, buffer, last, ["memory"])
        data["next"].update(history=history, position=np.arange(len(last)))
    step = policy.captured(MethodType(_priority, policy), training=False)
    return step(data)["priority"][: len(slots)]


@torch.no_grad()
def _priority(policy: BasePolicy, batch: Batch) -> dict[str, torch.Tensor]:
    return {"priority": policy.td_error(batch).abs().mean(1)}


def _rows(policy: BasePolicy, buffer: Any, slots: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    data = views.present(policy, buffer, slots)
    data["act"] = buffer.gather(slots, "act")
    if "n_step" not in vars(policy):
        return data, slots
    rew, discount, last = nstep_window(buffer, slots, policy.gamma, policy.n_step)
    data["rew"] = rew if rew.ndim == 1 else views.scalar_rewards(rew)
    data["discount"] = discount
    data["next"] = views.following(policy, buffer, last)
    return data, last


def _hindsight(policy: BasePolicy, buffer: Any, slots: np.ndarray) -> dict[str, Any]:
    relabelled = buffer.relabel(slots)
    _, discount, last = nstep_window(buffer, slots, policy.gamma, policy.n_step)
    rew, obs_next = relabelled["rew"], relabelled["obs_next"]
    if policy.n_step > 1:
        rew, seen = buffer.follow_goals(wrap(relabelled), slots, policy.gamma, policy.n_step)
        obs_next = seen.gather_next_obs(last)
    return {
        **views.present(policy, buffer, slots, relabelled["obs"]),
        "act": buffer.gather(slots, "act"),
        "rew": views.scalar_rewards(rew),
        "discount": discount,
        "next": views.following(policy, buffer, last, obs_next),
    }


def _sample_sequences(
    policy: BasePolicy, buffer: Any, count: int, weighted: bool
) -> tuple[Batch, np.ndarray]:
    """Sequences around sampled slots, after a burn-in from the stored state (Kapturowski 2019)."""
    if buffer.relabels:
        raise ValueError("Hindsight replay gives each row its own goal, so it cannot train memory.")
    length, burn_in = min(policy.sequence_length, policy.batch_size), policy.burn_in
    centres, lead, n_step = buffer.sample_indices(count), length // 2, vars(policy).get("n_step", 1)
    before, after = burn_in + lead, length - lead + n_step - 2
    reach = max(before, after, length - 1)
    around, exists = buffer.windows(centres, reach, reach)
    used = slice(reach - before, reach + after + 1)
    window, valid = around[used], exists[used]
    # Before an episode's start the window repeats its first slot; each repeat starts afresh.
    restart = np.ones_like(valid)
    restart[1:] = window[1:] == window[:-1]

    def sequence(part: slice, view: dict[str, Any] | None = None) -> dict[str, Any]:
        slots = window[part].ravel()
        view = views.present(policy, buffer, slots) if view is None else view
        state = views.stored_state(policy, buffer, slots, ["memory"])
        return {**view, "state": state, "restart": restart[part]}

    trained = slice(burn_in, burn_in + length)
    slots = window[trained].ravel()
    data = sequence(trained, _rows(policy, buffer, slots)[0])
    count = len(centres)
    columns = np.arange(count)
    if burn_in:
        data.update(history=sequence(slice(burn_in)), position=(burn_in - 1) * count + columns)
    if "next" in data:
        # Where in the window each row's n steps end: n - 1 further on, or at the episode's end.
        final = len(valid) - 1 - valid[::-1].argmax(axis=0)
        ends = np.minimum(np.arange(burn_in, burn_in + length)[:, None] + n_step - 1, final)
        position = (ends * count + columns).ravel()
        data["next"].update(history=sequence(slice(None)), position=position)
    # Fewer sequences hold a row near its episode's edge. Were that not made up for, steps that
    # end an episode would count for less than steps that go on, and values would be biased.
    known = exists[reach - length + 1 : reach + length].cumsum(axis=0)
    holders = known[length - 1 :].copy()
    holders[1:] -= known[: length - 1]
    weight = valid[trained] * length / holders
    data["weight"] = (weight * (buffer.importance_weights(centres) if weighted else 1)).ravel()
    # Repeated rows have no weight, and no say in priorities.
    return wrap(data, AlignedBatch), np.where(valid[trained].ravel(), slots, -1)
