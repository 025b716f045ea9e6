"""One native look at a step, which passes and counts it if it is plainly in order."""

import numpy as np
from numba import carray

from rlkit.data.buffers.addresses import data, is_column_like, item, item_bytes, length, row_bytes
from rlkit.data.collect.episode_stats import count_step
from rlkit.data.jit import kernel, light_kernel
from rlkit.env.protocol import Step
from rlkit.spaces import ObservationCodec

# UNSURE says only that nothing was counted, and that the full checks must decide.
UNSURE, GOES_ON, SOME_DONE = range(3)

_OBS, _REW, _TERMINATED, _TRUNCATED, _REAL, _SCORE = map(
    Step._fields.index, ("obs", "rew", "terminated", "truncated", "real", "score")
)


def example_for(codec: ObservationCodec | None) -> np.ndarray | None:
    """One row of observations, if any finite rows like it fit the codec."""
    if type(codec) is not ObservationCodec:
        return None
    leaf = codec.leaves[0]
    if leaf.path or not leaf.size or leaf.space.dtype not in (np.float32, np.float64):
        return None
    return np.zeros((1, *leaf.shape), leaf.space.dtype)


@kernel
def screen(parts: int) -> int:
    """`parts` is the address of a tuple that the caller holds.

    It has a `Step`, its env ids, the tally's returns and lens, any column of flags, an array from
    `example_for`, and None.
    """
    step, envs, returns, lens = item(parts, 0), item(parts, 1), item(parts, 2), item(parts, 3)
    flags, example, none = item(parts, 4), item(parts, 5), item(parts, 6)
    obs, rew, real, score = (
        item(step, _OBS),
        item(step, _REW),
        item(step, _REAL),
        item(step, _SCORE),
    )
    terminated, truncated = item(step, _TERMINATED), item(step, _TRUNCATED)
    if score == none:
        score = rew
    count, total, width = length(envs), length(lens), row_bytes(returns) // 8
    if not (
        is_column_like(envs, lens, count)
        and is_column_like(obs, example, count)
        and is_column_like(rew, returns, count)
        and is_column_like(score, returns, count)
        and is_column_like(terminated, flags, count)
        and is_column_like(truncated, flags, count)
        and (real == none or is_column_like(real, flags, count))
        and finite(carray(data(rew), count * width, np.float64))
    ):
        return UNSURE
    size = count * row_bytes(example)
    if item_bytes(example) == 4:
        sound = finite(carray(data(obs), size // 4, np.float32))
    else:
        sound = finite(carray(data(obs), size // 8, np.float64))
    if not sound:
        return UNSURE

    count_step(
        carray(data(returns), total * width, np.float64),
        carray(data(lens), total, np.int64),
        carray(data(envs), count, np.int64),
        carray(data(score), count * width, np.float64),
        None if real == none else carray(data(real), count, np.bool_),
    )
    for ends in (terminated, truncated):
        for flag in carray(data(ends), count, np.bool_):
            if flag:
                return SOME_DONE
    return GOES_ON


@light_kernel
def finite(values: np.ndarray) -> bool:
    sound = True
    for position in range(len(values)):
        sound &= np.isfinite(values[position])
    return sound
