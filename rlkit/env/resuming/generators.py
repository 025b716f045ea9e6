"""Gives an env that draws from global random generators streams of its own."""

import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from rlkit.env.foreign import Steppable
from rlkit.seeding import derive_seed


class _Python:
    """One env's stream for the generator of `random`."""

    def __init__(self, seed: int | None) -> None:
        """With no seed, it draws one from the global generator, which the user may have seeded."""
        self._state = random.Random(random.getrandbits(30) if seed is None else seed).getstate()

    def swap(self) -> None:
        own, self._state = self._state, random.getstate()
        random.setstate(own)

    def read(self) -> np.ndarray:
        """The last word is a normal draw that the generator has kept, or NaN."""
        return np.array([*self._state[1], self._state[2]], np.float64)

    def write(self, words: np.ndarray) -> None:
        kept = None if np.isnan(words[-1]) else float(words[-1])
        self._state = (random.Random.VERSION, tuple(map(int, words[:-1])), kept)


class _Numpy:
    def __init__(self, seed: int | None) -> None:
        self._bits: Any = np.random.MT19937(np.random.randint(2**30) if seed is None else seed)

    def swap(self) -> None:
        own, self._bits = self._bits, np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(own)  # type: ignore[attr-defined]

    def read(self) -> np.ndarray:
        return np.append(*self._bits.state["state"].values())

    def write(self, words: np.ndarray) -> None:
        position = min(max(int(words[-1]), 0), len(words[:624]))  # C code trusts it.
        inner = {"key": words[:-1].astype(np.uint32), "pos": position}
        self._bits.state = {"bit_generator": "MT19937", "state": inner}


class _Torch:
    def __init__(self, seed: int | None) -> None:
        torch = sys.modules["torch"]
        seed = int(torch.randint(2**30, ())) if seed is None else seed
        self._state = torch.Generator().manual_seed(seed).get_state()

    def swap(self) -> None:
        own, self._state = self._state, sys.modules["torch"].get_rng_state()
        sys.modules["torch"].set_rng_state(own)

    def read(self) -> np.ndarray:
        return self._state.numpy().copy()

    def write(self, words: np.ndarray) -> None:
        self._state = sys.modules["torch"].from_numpy(words.copy())


_Stream = _Python | _Numpy | _Torch
_STREAMS: dict[str, type[_Stream]] = {"python": _Python, "numpy": _Numpy, "torch": _Torch}


class OwnGenerators:
    """Steps and resets `env` with its own streams in place of the global generators `names`.

    So its seed fixes what `np.random.rand()` gives it, a checkpoint can hold that, and neither
    other envs nor the rest of the program change it.
    """

    def __init__(self, env: Steppable, names: Collection[str]) -> None:
        self._env, self._names = env, sorted(names)
        self._streams: dict[str, _Stream] = {}

    def reset(self, **kwargs: Any) -> Any:
        for name in self._names:
            if (seed := kwargs.get("seed")) is not None:
                self._streams[name] = _STREAMS[name](derive_seed(seed, "env", name))
            elif name not in self._streams:
                self._streams[name] = _STREAMS[name](None)
        return self._call(self._env.reset, **kwargs)

    def step(self, action: object) -> Any:
        return self._call(self._env.step, action)

    def _call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        for stream in self._streams.values():
            stream.swap()
        try:
            return method(*args, **kwargs)
        finally:
            for stream in self._streams.values():
                stream.swap()

    def read(self) -> dict[str, np.ndarray]:
        return {name: stream.read() for name, stream in self._streams.items()}

    def write(self, states: dict[str, np.ndarray]) -> None:
        self._streams = {name: _STREAMS[name](0) for name in self._names if name in states}
        for name, stream in self._streams.items():
            stream.write(states[name])
