"""The sizes that arrays are padded to. Each size is traced and compiled, so there are few."""

from functools import lru_cache


@lru_cache(4096)
def round_up(count: int, base: int = 2, parts: int = 1, least: int = 1) -> int:
    """The next power of `base` or, with `parts`, the next multiple of that part of it.

    A large `base` saves traces, and many `parts` save padding. `least` is the smallest step.
    """
    power = 1
    while power < count:
        power *= base
    step = max(least, power // parts)
    return max(1, -(-count // step)) * step
