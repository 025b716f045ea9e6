"""Batches that draw on a dataset as well as on a run's own buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.policy.replay import draws_per_batch, sample_transitions

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

# What a part that lacks one of these means: no reweighting, and nothing forbidden.
_ONES = ("weight", "mask", "mask_next")


class Mixture(NamedTuple):
    """What `policy.update` gets in place of a buffer, in a run that has a dataset."""

    own: Any
    """The collector's buffer; None while the run is offline."""
    dataset: Any
    """A buffer of the dataset in the policy's own terms. It is sampled uniformly."""
    share: float
    """Of each off-policy batch, the part that comes from the dataset."""


def sample_mixed(
    policy: BasePolicy, mixture: Mixture, process: Callable[[Any, Batch, np.ndarray], Batch]
) -> tuple[Batch, np.ndarray]:
    """One batch, with its slots in `mixture.own`; -1 for rows of the dataset.

    `process(buffer, batch, slots)` sees each part alone, with the buffer that it came from.
    """
    total = draws_per_batch(policy) if policy.has_actor else policy.batch_size
    # Rounded at random, so that the share holds on average for any size of batch.
    count = total if mixture.own is None else int(total * mixture.share + policy.rng.random())
    parts = []
    for buffer, draws in ((mixture.own, total - count), (mixture.dataset, count)):
        if draws:
            is_own = buffer is mixture.own
            if policy.has_actor:
                batch, slots = sample_transitions(policy, buffer, draws, uniform=not is_own)
            else:
                batch, slots = buffer.sample(draws)
            batch = process(buffer, batch, slots)
            parts.append((batch, slots if is_own else np.full(len(slots), -1)))
    if len(parts) == 1:
        return parts[0]
    batches, each_slots = zip(*parts, strict=True)
    counts = total - count, count
    if not policy.has_actor:
        return Batch.cat(_completed(batches)), np.concatenate(each_slots)
    return _join(batches, counts), _side_by_side(each_slots, counts)


def _completed(parts: Any) -> list[Batch]:
    first, second = (dict(vars(part)) for part in parts)
    for this, other in ((first, second), (second, first)):
        for key in _ONES:
            if key in other and key not in this:
                rows = _rows(this["obs"])
                this[key] = np.ones((rows, *other[key].shape[1:]), other[key].dtype)
    return [wrap(first), wrap(second)]


def _rows(columns: Any) -> int:
    return _rows(next(iter(vars(columns).values()))) if type(columns) is Batch else len(columns)


def _join(views: Any, counts: tuple[int, int]) -> Batch:
    """Two views, of so many sequences each, as one. `rlkit.nn.trunk` describes their layout."""
    first, second = map(vars, _completed(views))
    joined: dict[str, Any] = {}
    for key in first:
        pair = first[key], second[key]
        if key in ("next", "history"):
            joined[key] = _join(pair, counts)
        elif key == "restart":
            joined[key] = np.concatenate(pair, axis=1)
        elif key == "position":
            moved = [
                rows // count * sum(counts) + rows % count + offset
                for rows, count, offset in zip(pair, counts, (0, counts[0]), strict=True)
            ]
            joined[key] = _side_by_side(moved, counts)
        else:
            joined[key] = _side_by_side(pair, counts)
    return wrap(joined, AlignedBatch if "restart" in joined else Batch)


def _side_by_side(pair: Any, counts: tuple[int, int]) -> Any:
    """Rows are `[time * sequence]`, so the parts interleave. Without memory there is one time."""
    first, second = pair
    if type(first) is Batch:
        return {k: _side_by_side((v, vars(second)[k]), counts) for k, v in vars(first).items()}
    concatenate: Callable[..., Any] = torch.cat if torch.is_tensor(first) else np.concatenate
    times, shape = len(first) // counts[0], first.shape[1:]
    if times == 1:
        return concatenate(pair)
    grids = [part.reshape(times, count, *shape) for part, count in zip(pair, counts, strict=True)]
    return concatenate(grids, 1).reshape(times * sum(counts), *shape)
