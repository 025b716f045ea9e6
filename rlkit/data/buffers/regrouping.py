"""Moves the transitions of a store into another number of rings, for other envs or learners."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlkit.data.buffers.kernels import HEAD, LENGTH, START
from rlkit.data.buffers.store import Store


class Regrouped(NamedTuple):
    """A new store, in which the transition of the old slot `source[i]` is at `destination[i]`."""

    store: Store
    source: np.ndarray
    destination: np.ndarray


def regroup(old: Store, sizes: Sequence[int], lanes: int = 1) -> Regrouped:
    """Share the episodes of `old`, none of which may be open, out among rings of these sizes.

    Ring `r` belongs to lane `r % lanes`, and transitions stay in their lane. Every ring gets old
    and new episodes in order, so the oldest are still the first to go. An episode is split only
    where no ring has room for it, and the oldest transitions are left out only if all are full.
    """
    rings: list[np.ndarray] = [np.zeros(0, np.int64)] * len(sizes)
    for lane in range(lanes):
        episodes = _aged_episodes(old, range(lane, len(old.rings), lanes))
        rings[lane::lanes] = _share_out(episodes, sizes[lane::lanes])
    return _laid_out(old, rings, sizes)


def deal(stores: Sequence[Store], sizes: Sequence[int], count: int) -> Iterator[Regrouped]:
    """Like `regroup`, from several stores into `count` that each have rings of these sizes.

    Sources are slots of the old stores laid end to end.
    """
    first, held = stores[0], [store.stored() for store in stores]
    size = max(1, sum(map(len, held)))
    whole = Store([size], first.stack_num, first.finals is not None, first.save_only_last_obs)
    episodes: list[tuple[int, np.ndarray]] = []
    origins, start = [], 0
    for store, slots in zip(stores, held, strict=True):
        place = np.zeros(store.size, np.int64)
        place[slots] = whole.extend(store, slots)
        episodes += [(age, place[x]) for age, x in _aged_episodes(store, range(len(store.rings)))]
        origins.append(start + slots)
        start += store.size
    room = np.repeat(sizes, count)
    if count > 1:  # Each store gives as much of a batch, so a long episode must not all go to one.
        room = np.minimum(room, -(-size // len(room)))
    rings, origin = _share_out(episodes, room.tolist()), np.concatenate(origins)
    for number in range(count):
        moved = _laid_out(whole, rings[number::count], sizes)
        yield moved._replace(source=origin[moved.source])


def _laid_out(old: Store, rings: list[np.ndarray], sizes: Sequence[int]) -> Regrouped:
    """`rings` has the old slots that each new ring takes."""
    new = Store(sizes, old.stack_num, old.finals is not None, old.save_only_last_obs)
    new.rings[:, LENGTH] = lengths = [len(slots) for slots in rings]
    new.rings[:, HEAD] = np.mod(lengths, np.maximum(sizes, 1))
    source = np.concatenate(rings)
    starts = new.rings[:, START].tolist()
    destination = np.concatenate([a + np.arange(n) for a, n in zip(starts, lengths, strict=True)])
    if len(source):
        new.table.replace(old.table.resized(new.size, source, destination))
        _end_pieces(old, new, source, destination)
    return Regrouped(new, source, destination)


def _aged_episodes(store: Store, rings: range) -> list[tuple[int, np.ndarray]]:
    """For each episode, the number of steps that its ring has taken since, and its slots."""
    aged: list[tuple[int, np.ndarray]] = []
    for ring in rings:
        slots = store.stored(slice(ring, ring + 1))
        stops = (np.flatnonzero(store.core()[3][slots]) + 1).tolist()
        aged += [(len(slots) - b, slots[a:b]) for a, b in zip([0, *stops], stops, strict=False)]
    return aged


def _share_out(episodes: list[tuple[int, np.ndarray]], sizes: Sequence[int]) -> list[np.ndarray]:
    """The slots that each ring takes, oldest first. Each episode goes where there is most room."""
    taken: list[list[np.ndarray]] = [[] for _ in sizes]
    most_room = sorted((-size, ring) for ring, size in enumerate(sizes))
    for _, slots in sorted(episodes, key=lambda each: each[0]):
        while len(slots) and (room := -most_room[0][0]):
            ring, count = most_room[0][1], min(room, len(slots))
            taken[ring].append(slots[-count:])
            heapq.heapreplace(most_room, (count - room, ring))
            slots = slots[:-count]
    return [np.concatenate([np.zeros(0, np.int64), *reversed(pieces)]) for pieces in taken]


def _end_pieces(old: Store, new: Store, source: np.ndarray, destination: np.ndarray) -> None:
    """Truncate what is no longer followed by its next step, and keep what it bootstraps from."""
    _, _, truncated, done = new.core()
    is_last = np.append(old.windows(source[:-1], 0, 1)[1] != source[1:], True)
    is_last[np.isin(destination, new.newest(np.flatnonzero(new.rings[:, LENGTH])))] = True
    is_split = is_last & ~done[destination]
    truncated[destination[is_split]] = done[destination[is_split]] = True
    if old.finals is not None and new.finals is not None:
        known = is_split | (is_last & (old.finals.row_of[source] > 0))
        if known.any():
            new.finals.put(old.next_frames(source[known]), destination[known])
