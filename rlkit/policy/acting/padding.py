"""Keeps the number of different batch sizes small, since each one is traced and compiled."""

from collections.abc import Callable

import numpy as np

from rlkit.spaces import Columns, round_up, take


def bucket(rows: int) -> int:
    """The next power of two; past 64, the next quarter step between two of them."""
    return round_up(rows, parts=1 if rows <= 64 else 8)


def call_padded(
    step: Callable[[Columns], Columns], view: dict[str, Columns], rows: int, size: int
) -> Columns:
    """`step` on `rows` independent rows, filled up to `size` with copies."""
    if rows == size:
        return step(view)
    return take(step(take(view, np.arange(size) % rows)), slice(rows))
