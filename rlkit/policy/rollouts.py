"""On-policy data: a whole rollout, its values, and its minibatches."""

from __future__ import annotations

from collections.abc import Iterator
from operator import methodcaller
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.policy import views
from rlkit.policy.acting.padding import bucket, call_padded
from rlkit.spaces import Columns, take, tree_map

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

_VIEW = ("obs", "mask", "prev_act", "prev_rew", "state", "global_state")
# Rows evaluated at once. Two sizes keep both the padding and the number of traces small.
_SMALL, _LARGE = 16, 256
# Rows of small minibatches that are gathered in one call.
_GATHERED = 1024


def read_rollout(policy: BasePolicy, buffer: Any) -> tuple[Batch, np.ndarray]:
    """Every transition, oldest first, and its slot.

    `next` is the view one step after each row. `end` marks the rows that the next row does not
    continue. `log_prob` is there if acting stored it.
    """
    if buffer.stack_num > 1:
        buffer = _unstacked(policy, buffer)
    slots = buffer.sample_indices(0)
    data = views.present(policy, buffer, slots)
    if layout := policy.actor.trunk.state_layout:
        if not buffer.has("state") and (buffer.prev(slots) != slots).any():
            raise ValueError(
                "This policy has memory or stacks frames, but the rollout has no column `state`. "
                "Fill the buffer with a Collector that acts with this policy, and not at random."
            )
        data["state"] = views.stored_state(policy, buffer, slots, layout)
    data.update({key: buffer.gather(slots, key) for key in ("act", "terminated")})
    data.update(rew=views.scalar_rewards(buffer.gather(slots, "rew")), end=buffer.ends(slots))
    if buffer.has("policy") and "sampled" in (stored := buffer.gather(slots, "policy")):
        if not stored["sampled"].all():
            raise ValueError(
                "Some actions of this rollout were random or deterministic, so their probability "
                "is unknown. Empty the buffer, and collect with the policy in training mode."
            )
        data["log_prob"] = stored["log_prob"]
    data["next"] = views.following(policy, buffer, slots)
    if layout:
        data["next"]["state"] = _next_state(policy, data)
    return wrap(data, AlignedBatch), slots


def _next_state(policy: BasePolicy, data: dict[str, Any]) -> dict[str, np.ndarray]:
    """The state that the next row stored or, where none follows, the one that it would have."""
    ends = np.flatnonzero(data["end"])
    view = take({key: data[key] for key in _VIEW if key in data}, ends)
    after_ends = in_chunks(policy, MethodType(state_after, policy), view, len(ends))
    state = {name: np.roll(column, -1, 0) for name, column in data["state"].items()}
    for name, column in state.items():
        column[ends] = after_ends[name]
    return state


@torch.no_grad()
def state_after(policy: BasePolicy, view: Batch) -> dict[str, torch.Tensor]:
    return policy.actor.trunk.advance(view)[1]


def _unstacked(policy: BasePolicy, buffer: Any) -> Any:
    if buffer.save_only_last_obs:
        return buffer  # its stacks are the env's own observations
    if buffer.stack_num != policy.frame_stack:
        raise ValueError(
            f"The buffer has stack_num={buffer.stack_num} but the policy has frame_stack="
            f"{policy.frame_stack}, so it would learn from other inputs than it acts on. Set both."
        )
    return _LastFrame(buffer)


class _LastFrame:
    """A stacking buffer, read frame by frame: an on-policy state holds the earlier frames."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def gather(self, slots: np.ndarray, key: str) -> Columns:
        rows = self._buffer.gather(slots, key)
        return take(rows, np.s_[:, -1]) if key == "obs" else rows

    def gather_next_obs(self, slots: np.ndarray) -> Columns:
        return take(self._buffer.gather_next_obs(slots), np.s_[:, -1])


def _plain(batch: Batch, keys: Any) -> dict[str, Any]:
    values = ((key, batch[key]) for key in keys if key in batch)
    return {key: _plain(v, vars(v)) if isinstance(v, Batch) else v for key, v in values}


def _joined(parts: list[Columns]) -> Columns:
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)


def in_chunks(policy: BasePolicy, method: Any, view: dict[str, Any], rows: int) -> dict[str, Any]:
    """The outputs of a captured method that changes nothing, for any number of rows."""
    step, parts = policy.captured(method, training=False), []
    for start in range(0, rows, _LARGE):
        count = min(_LARGE, rows - start)
        chunk = take(view, slice(start, start + count))
        parts.append(call_padded(step, chunk, count, _SMALL if count <= _SMALL else _LARGE))
    return _joined(parts)


def assess_rollout(policy: BasePolicy, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Under the present weights: each row's value, its next value, and its log-probability."""
    now = in_chunks(policy, policy.assess, _plain(batch, (*_VIEW, "act")), len(batch.rew))
    vars(batch).setdefault("first_value", now["value"])  # for the explained variance
    value_next = np.roll(now["value"], -1)
    if len(rows := np.flatnonzero(batch.end & ~batch.terminated)):
        # The same inputs as above, so the same trace. The log-probabilities go unused.
        view = take({**_plain(batch.next, _VIEW), **_plain(batch, ["act"])}, rows)
        if "state" in now:
            view["state"] = take(now["state"], rows)
        value_next[rows] = in_chunks(policy, policy.assess, view, len(rows))["value"]
    return now["value"], value_next, now["log_prob"]


def minibatches(policy: BasePolicy, batch: Batch, *extra: str) -> Iterator[dict[str, Any]]:
    """One shuffled pass, in views of equal size with `act` and the `extra` columns.

    With memory each holds sequences. The last is filled up from the start of the pass.
    """
    data, rows = _plain(batch, (*_VIEW, "act", *extra)), len(batch.rew)
    length = min(policy.sequence_length, policy.batch_size) if policy.memory else 1
    count = -(-rows // length)
    size = policy.batch_size // length
    if count < size:
        size = count if rows % policy.rollout_steps == 0 else min(size, bucket(count))
    starts = np.resize(policy.rng.permutation(count), (-(-count // size), size)) * length
    if not policy.memory:
        together = max(1, _GATHERED // size)
        for first in range(0, len(starts), together):
            index = starts[first : first + together]
            gathered = tree_map(methodcaller("take", index, 0), data)
            yield from (take(gathered, number) for number in range(len(index)))
        return
    # The last row of all is an end, so a sequence that wraps round restarts at row 0.
    restart = np.roll(batch.end, 1)
    for first in starts:
        index = (first + np.arange(length)[:, None]) % rows
        yield {**take(data, index.ravel()), "restart": restart[index]}


def whole_rollout(policy: BasePolicy, batch: Batch, *extra: str) -> dict[str, Any]:
    """Every row once, in a view like those of `minibatches`.

    Rows that only fill it up to a common size have a `weight` of 0.
    """
    rows = len(batch.rew)
    length = policy.sequence_length if policy.memory else 1
    count = -(-rows // length)
    count = count if rows % policy.rollout_steps == 0 else bucket(count)
    position = np.arange(count) * length + np.arange(length)[:, None]
    index = position % rows
    view = take(_plain(batch, (*_VIEW, "act", *extra)), index.ravel())
    view["weight"] = (position.ravel() < rows) * (position.size / rows)
    return {**view, "restart": np.roll(batch.end, 1)[index]} if policy.memory else view


def one_pass(policy: BasePolicy, batch: Batch, *extra: str) -> Iterator[dict[str, Any]]:
    """`minibatches`, or the whole rollout at once if the policy's `batch_size` is None."""
    if policy.batch_size is None:
        return iter([whole_rollout(policy, batch, *extra)])
    return minibatches(policy, batch, *extra)
