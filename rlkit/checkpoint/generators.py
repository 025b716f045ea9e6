"""NumPy's random generators as plain trees, and back."""

from typing import Any

import numpy as np

from rlkit.seeding import BIT_GENERATORS, checked_state, seeds_of

_BIT_GENERATORS = {name: getattr(np.random, name) for name in BIT_GENERATORS}
_MAX_POOL_SIZE = 1024


def is_storable(generator: np.random.Generator) -> bool:
    return type(generator.bit_generator) in _BIT_GENERATORS.values()


def describe(generator: np.random.Generator) -> dict[str, Any]:
    return {"state": generator.bit_generator.state, "seeds": seeds_of(generator)}


def create(tree: dict[str, Any]) -> np.random.Generator:
    state, seeds = checked_state(tree["state"]), tree["seeds"]
    bits = _BIT_GENERATORS[state["bit_generator"]](0 if seeds is None else _seed_sequence(seeds))
    bits.state = state
    return np.random.Generator(bits)


def _seed_sequence(seeds: dict[str, Any]) -> np.random.SeedSequence:
    # NumPy flattens nested entropy and mixes it in quadratic time, so both are bounded first.
    words = [*np.atleast_1d(_flat(seeds["entropy"])), *_flat(seeds["spawn_key"])]
    if seeds["pool_size"] > _MAX_POOL_SIZE or sum(int(n).bit_length() for n in words) > 2**16:
        raise ValueError("a generator's seed is too large")
    return np.random.SeedSequence(**seeds)


def _flat(numbers: Any) -> Any:
    if isinstance(numbers, int | np.integer | np.ndarray):
        return numbers
    if type(numbers) in (list, tuple) and all(isinstance(n, int | np.integer) for n in numbers):
        return numbers
    raise ValueError("a generator's seed must be integers")
