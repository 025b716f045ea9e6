"""A buffer's transitions as plain columns, and a full buffer around such columns."""

import numpy as np

from rlkit.data.buffers.kernels import HEAD
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.spaces import Columns, take, tree_map


def columns_of(buffer: ReplayBuffer) -> dict[str, Columns]:
    """All transitions, oldest first and ring by ring, without `done`; open episodes are truncated.

    Observations are as the env gave them, and `obs_next` is absent if the buffer never saw one.
    Arrays that need no change are the buffer's own, not copies.
    """
    store = buffer._store
    slots = store.stored(buffer._rings)
    if not len(slots):
        return {}
    in_order = len(slots) == store.size and not store.rings[:, HEAD].any()
    columns = tree_map(lambda a: a if in_order else take(a, slots), store.table.columns)
    columns["truncated"] = columns["truncated"] | (store.ends(slots) & ~columns.pop("done"))
    aside = store.finals is not None and store.finals.table.columns
    if store.save_only_last_obs:
        columns["obs"] = buffer.gather(slots, "obs")
    if aside or (store.save_only_last_obs and store.has("obs_next")):
        read = store.next_obs if store.save_only_last_obs else store.next_frames
        columns["obs_next"] = read(slots)
    return columns


def buffer_around(columns: dict[str, Columns]) -> ReplayBuffer:
    """A full buffer that takes over checked columns of one length, without copying them."""
    buffer = ReplayBuffer(len(columns["rew"]))
    columns = {**columns, "done": columns["terminated"] | columns["truncated"]}
    buffer._store.table.replace(tree_map(lambda a: np.require(a, None, ["C", "W"]), columns))
    buffer._store.fill()
    return buffer


def with_priorities(buffer: ReplayBuffer, alpha: float, beta: float) -> PrioritizedReplayBuffer:
    """A buffer of one ring that shares its rows and its generator. No row has a priority yet."""
    ranked = PrioritizedReplayBuffer(buffer.maxsize, alpha, beta, seed=0)
    ranked._store, ranked._rng = buffer._store, buffer._rng
    return ranked
