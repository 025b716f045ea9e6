"""Seeds the global generators of Python, NumPy and PyTorch for as long as a user's code runs.

A block's numbers depend on its seed and name alone. A run names each block by its iteration, so a
checkpoint need hold no generator's state for a resumed run to draw what an unbroken one would.
"""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from rlkit.capture.settings import TORCH_STATE
from rlkit.seeding import stream

_inside: ContextVar[bool] = ContextVar("seeded_globals", default=False)


@contextmanager
def seeded_globals(seed: int | None, purpose: str, *which: int | str) -> Iterator[None]:
    """Seed the global generators from a named stream, and afterwards put back the caller's."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    # A step of another thread may have borrowed PyTorch's generator.
    with TORCH_STATE:
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        if isinstance(key := numpy["state"].get("key"), np.ndarray):
            numpy["state"]["key"] = key.tolist()  # which NumPy reads back many times faster
        states = [generator.get_state() for generator in generators]
    reseed(seed, purpose, *which)
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)
        with TORCH_STATE:
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def reseed(seed: int | None, purpose: str, *which: int | str) -> None:
    """Inside `seeded_globals`: go on with another stream, for less than a new block costs."""
    raw = stream(seed, purpose, *which).bit_generator.random_raw(6)
    words = raw.view(np.uint32).reshape(3, 4)
    with TORCH_STATE:
        random.seed(words[0].tobytes())
        np.random.seed(words[1])
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(int(words[2, 0]))


def are_seeded() -> bool:
    """Whether the caller is inside `seeded_globals`, so that it need not pay for another."""
    return _inside.get()


def has_users_code(cls: type, names: Iterable[str] | None = None) -> bool:
    """Whether a class outside rlkit defines one of these methods of `cls`; by default, anything."""
    owners = [cls] if names is None else [getattr(cls, name) for name in names]
    return any(not getattr(owner, "__module__", "").startswith("rlkit.") for owner in owners)


def seeding_constructor(init: Callable[..., None]) -> Callable[..., None]:
    """A policy's `__init__`, in which the argument `seed` fixes whatever is drawn."""

    @functools.wraps(init)
    def seeded(policy: Any, /, *args: Any, **kwargs: Any) -> None:
        seed = policy._arguments.get("seed")
        is_outermost = type(policy).__init__ is seeded
        # Any other value is for the constructor to refuse.
        is_seeded = is_outermost and isinstance(seed, int | np.integer) and seed >= 0
        with seeded_globals(int(seed), "constructor") if is_seeded else nullcontext():
            init(policy, *args, **kwargs)

    return seeded
