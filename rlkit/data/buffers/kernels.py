"""The cursors of a segmented ring, and the compiled loops that move and follow them.

`rings` is an int64 array with one row per ring and the fields below. Rings lie end to end, and
all but the first have the same size. Slots are checked here, since numba checks no bounds.
"""

import numpy as np

from rlkit.data.jit import kernel, light_kernel

START = 0  # The ring's first slot.
SIZE = 1
HEAD = 2  # Where the next transition goes, counted from START.
LENGTH = 3
OPEN = 4  # Whether the next transition continues an episode.
EPISODE_START = 5
EPISODE_LENGTH = 6
FIELDS = 7


@light_kernel
def locate(rings: np.ndarray, ids: np.ndarray, slots: np.ndarray) -> None:
    """Fill in the next slot of each ring."""
    for row, ring in enumerate(ids):
        if ring < 0 or ring >= len(rings):
            raise IndexError("A ring id is out of range for this buffer.")
        slots[row] = rings[ring, START] + rings[ring, HEAD]


@light_kernel
def advance(
    rings: np.ndarray,
    ids: np.ndarray,
    rew: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    done: np.ndarray,
    returns: np.ndarray,
) -> None:
    """Account for the transitions just written at the heads of rings that `locate` accepted."""
    for ring in ids:
        slot = rings[ring, START] + rings[ring, HEAD]
        done[slot] = terminated[slot] | truncated[slot]
        advance_ring(rings[ring], done[slot], rew[slot], returns[ring], rew.shape[1])


@light_kernel
def advance_ring(
    ring: np.ndarray, done: bool, rew: np.ndarray, returns: np.ndarray, width: int
) -> None:
    """Account for the transition just written at one ring's head. Pointers do for arrays."""
    head, size, continues = ring[HEAD], ring[SIZE], ring[OPEN]
    for k in range(width):
        returns[k] = rew[k] + (returns[k] if continues else 0.0)
    if not continues:
        ring[EPISODE_START] = ring[START] + head
    ring[EPISODE_LENGTH] = ring[EPISODE_LENGTH] * continues + 1
    ring[OPEN] = not done
    ring[HEAD] = head + 1 if head + 1 < size else 0
    ring[LENGTH] = min(ring[LENGTH] + 1, size)


@light_kernel
def episodes(
    rings: np.ndarray,
    ids: np.ndarray,
    sums: np.ndarray,
    returns: np.ndarray,
    lengths: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Fill in the latest episode of rings that `locate` accepted. An open one counts as 0."""
    width = sums.shape[1]
    for row, ring in enumerate(ids):
        is_open, starts[row] = rings[ring, OPEN], rings[ring, EPISODE_START]
        lengths[row] = 0 if is_open else rings[ring, EPISODE_LENGTH]
        for k in range(width):
            returns.flat[row * width + k] = 0.0 if is_open else sums[ring, k]


@light_kernel
def _extent(rings: np.ndarray, slot: int) -> tuple[int, int, int, int]:
    """The first, last, oldest and newest slot of the slot's ring. An unwritten slot is alone."""
    last = len(rings) - 1
    if slot < 0 or slot >= rings[last, START] + rings[last, SIZE]:
        raise IndexError("A slot is out of range for this buffer.")
    ring = 0 if slot < rings[0, SIZE] else 1 + (slot - rings[0, SIZE]) // rings[last, SIZE]
    start, head, length = rings[ring, START], rings[ring, HEAD], rings[ring, LENGTH]
    if slot >= start + length:
        return slot, slot, slot, slot
    oldest = start + head if head < length else start
    newest = start + (head if head > 0 else length) - 1
    return start, start + length - 1, oldest, newest


@light_kernel
def windows(
    rings: np.ndarray, done: np.ndarray, slots: np.ndarray, before: int, out: np.ndarray
) -> None:
    """Fill `out[time, row]` with each slot's neighbours, clamped to its episode."""
    for row in range(len(slots)):
        first, last, oldest, newest = _extent(rings, slots[row])
        slot = out[before, row] = slots[row]
        for time in range(before - 1, -1, -1):
            earlier = slot - 1 if slot > first else last
            if slot != oldest and not done[earlier]:
                slot = earlier
            out[time, row] = slot
        slot = slots[row]
        for time in range(before + 1, len(out)):
            if slot != newest and not done[slot]:
                slot = slot + 1 if slot < last else first
            out[time, row] = slot


@light_kernel
def nstep(
    rings: np.ndarray,
    rew: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    slots: np.ndarray,
    gamma: float,
    n_step: int,
    reward_sum: np.ndarray,
    discount: np.ndarray,
    last_slots: np.ndarray,
) -> None:
    """Add up to `n_step` discounted rewards to `reward_sum`, which is flat [row * k]."""
    width = rew.shape[1]
    for row in range(len(slots)):
        slot = slots[row]
        first, last, _, newest = _extent(rings, slot)
        factor = 1.0
        for step in range(n_step):
            for k in range(width):
                reward_sum[row * width + k] += factor * rew[slot, k]
            factor *= gamma
            if step == n_step - 1 or slot == newest or done[slot]:
                break
            slot = slot + 1 if slot < last else first
        discount[row] = 0.0 if terminated[slot] else factor
        last_slots[row] = slot


@kernel
def pick(rings: np.ndarray, uniform: np.ndarray, slots: np.ndarray) -> int:
    """Turn draws from [0, 1) into stored slots, all equally likely. Returns how many are stored."""
    total = longest = 0
    for ring in range(len(rings)):
        total += rings[ring, LENGTH]
        longest = max(longest, rings[ring, LENGTH])
    if total == 0:
        return 0
    ends = np.empty(len(rings), np.int64)
    for ring in range(len(rings)):
        ends[ring] = rings[ring, LENGTH] + (ends[ring - 1] if ring else 0)
    for row in range(len(slots)):
        rank = min(int(uniform[row] * total), total - 1)
        # Exact when the rings are level, as they nearly always are; never too far.
        ring = rank // longest
        while ends[ring] <= rank:
            ring += 1
        slots[row] = rings[ring, START] + rank - ends[ring] + rings[ring, LENGTH]
    return total
