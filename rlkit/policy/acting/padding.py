"""Keeps the number of different batch sizes small, since each one is traced and compiled."""

from collections.abc import Callable

import numpy as np

from rlkit.spaces import Columns, take


def bucket(rows: int) -> int:
    """The next power of two; past 64, the next quarter step between two of them."""
    step = 1 << (rows - 1).bit_length()
    return step if step <= 64 else -(-rows // (step // 8)) * (step // 8)


def call_padded(
    step: Callable[[Columns], Columns], view: dict[str, Columns], rows: int, size: int
) -> Columns:
    """`step` on `rows` independent rows, filled up to `size` with copies."""
    if rows == size:
        return step(view)
    return take(step(take(view, np.arange(size) % rows)), slice(rows))
