"""Named random streams, so that parts which are given the same seed draw different numbers.

`np.random.default_rng(seed)` is the stream of a Gymnasium env that was reset with `seed`, and so
is `default_rng([seed, 0])`. Every other part names its purpose, and takes its stream from here.
"""

import random
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
"""The names of those of NumPy's that a checkpoint may ask for."""


def stream(
    seed: int | Sequence[int] | None, purpose: str, *which: int | str
) -> np.random.Generator:
    """A generator for one purpose. `which` tells apart several of a kind, such as workers.

    Without a seed, it starts from the operating system's entropy.
    """
    key = [zlib.crc32(p.encode()) if isinstance(p, str) else int(p) for p in (purpose, *which)]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def derive_seed(seed: int | None, purpose: str, *which: int | str) -> int:
    """A seed for what takes only a number: a space, a torch generator, another part.

    It fits envpool's int32 even after an env's index is added.
    """
    return int(stream(seed, purpose, *which).integers(2**30))


def seeds_of(generator: np.random.Generator) -> Mapping[str, Any] | None:
    """Its seed sequence as plain data. That decides what `spawn` gives next."""
    seeds = generator.bit_generator.seed_seq
    return seeds.state if isinstance(seeds, np.random.SeedSequence) else None


def checked_state(state: dict[str, Any]) -> dict[str, Any]:
    """A NumPy generator's state from a file. C code uses its positions as indices, unchecked."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is out of range")
    return state


def reseed(generator: Any, seed: int) -> None:
    """Start one of `GENERATORS`, or a torch generator, on another stream, in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
