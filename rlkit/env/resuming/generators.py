"""Gives an env that draws from global random generators streams of its own."""

import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from rlkit.seeding import derive_seed


def _swap_python(state: Any) -> Any:
    before = random.getstate()
    random.setstate(state)
    return before


def _swap_numpy(bits: Any) -> Any:
    before = np.random.get_bit_generator()  # type: ignore[attr-defined]
    np.random.set_bit_generator(bits)  # type: ignore[attr-defined]
    return before


def _swap_torch(state: Any) -> Any:
    torch = sys.modules["torch"]
    before = torch.get_rng_state()
    torch.set_rng_state(state)
    return before


_SWAPS: dict[str, Callable[[Any], Any]] = {
    "python": _swap_python,
    "numpy": _swap_numpy,
    "torch": _swap_torch,
}


def _seeded(name: str, seed: int) -> Any:
    if name == "torch":
        return sys.modules["torch"].Generator().manual_seed(seed).get_state()
    return random.Random(seed).getstate() if name == "python" else np.random.MT19937(seed)


def _drawn_seed(name: str) -> int:
    """From the global generator itself, which the user may have seeded."""
    if name == "torch":
        return int(sys.modules["torch"].randint(2**30, ()))
    return random.getrandbits(30) if name == "python" else int(np.random.randint(2**30))


class OwnGenerators:
    """Steps and resets `env` with its own streams in place of the global generators `names`.

    So its seed fixes what `np.random.rand()` gives it, a checkpoint can hold that, and neither
    other envs nor the rest of the program change it.
    """

    def __init__(self, env: Any, names: Collection[str]) -> None:
        self._env = env
        self._names = sorted(names)
        self._streams: dict[str, Any] = {}

    def reset(self, **kwargs: Any) -> Any:
        for name in self._names:
            if (seed := kwargs.get("seed")) is not None:
                self._streams[name] = _seeded(name, derive_seed(seed, "env", name))
            elif name not in self._streams:
                self._streams[name] = _seeded(name, _drawn_seed(name))
        return self._call(self._env.reset, **kwargs)

    def step(self, action: Any) -> Any:
        return self._call(self._env.step, action)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._swap()
        try:
            return method(*args, **kwargs)
        finally:
            self._swap()

    def _swap(self) -> None:
        self._streams = {name: _SWAPS[name](each) for name, each in self._streams.items()}

    def read(self) -> dict[str, np.ndarray]:
        """The words of each stream. Python's last is a normal draw that it has kept, or NaN."""
        states = {}
        for name, stream in self._streams.items():
            if name == "python":
                states[name] = np.array([*stream[1], stream[2]], np.float64)
            elif name == "numpy":
                states[name] = np.append(*stream.state["state"].values())
            else:
                states[name] = stream.numpy().copy()
        return states

    def write(self, states: dict[str, np.ndarray]) -> None:
        self._streams = {}
        for name in states.keys() & self._names:
            words = states[name]
            if name == "python":
                kept = None if np.isnan(words[-1]) else float(words[-1])
                self._streams[name] = (random.Random.VERSION, tuple(map(int, words[:-1])), kept)
            elif name == "numpy":
                bits = self._streams[name] = np.random.MT19937(0)
                position = min(max(int(words[-1]), 0), len(words[:624]))  # C code trusts it.
                inner = {"key": words[:-1].astype(np.uint32), "pos": position}
                bits.state = {"bit_generator": "MT19937", "state": inner}  # type: ignore[typeddict-item]
            else:
                self._streams[name] = sys.modules["torch"].from_numpy(words.copy())
