"""The cheapest way to act: the same plain step again and again, on its own arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.capture import CapturedStep
from rlkit.capture.cpu.native import uniform_filler
from rlkit.capture.routine import Routine
from rlkit.policy.acting.padding import bucket, call_padded
from rlkit.spaces import take

if TYPE_CHECKING:
    from rlkit.policy.acting.step import Player


class Repeater:
    """`rlkit.data.acting.Repeating` for a Player. It serves the thread that made it, only."""

    def __init__(self, player: Player, step: CapturedStep, explore: bool) -> None:
        self.thread = threading.get_ident()
        self._player, self._step, self._explore = player, step, explore
        self._routine: Routine | None = None

    def renew(self) -> None:
        routine = self._routine
        if routine is not None and not (routine.renew() and self._rng is self._player.source.rng):
            self._routine = None

    def act(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        routine = self._routine
        if routine is None or obs.shape != self._shape or obs.dtype is not self._dtype:
            return self._act_with_care(obs)
        if not routine.claim():
            return self._act_with_care(obs)
        self._obs[...] = obs
        for call in self._calls:
            call()
        return self._actions

    def _act_with_care(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, view = len(obs), {"obs": obs}
        if self._explore:
            self._player.add_noise(view, rows)
        outputs = call_padded(self._step, view, rows, bucket(rows))
        if self._routine is None or not self._routine.stands() or rows > self._shape[0]:
            self._adopt(view, rows)
        return outputs["act"], outputs["env_act"]

    def _adopt(self, view: dict[str, Any], rows: int) -> None:
        self._routine = routine = self._step.routine(take(view, np.arange(bucket(rows)) % rows))
        if routine is None:
            return
        # Rows that only pad the step keep whatever they held.
        inputs = {name: array[:rows] for name, array in zip(view, routine.inputs, strict=True)}
        self._obs, self._rng = inputs.pop("obs"), self._player.source.rng
        self._shape: tuple[int, ...] = view["obs"].shape
        self._dtype = view["obs"].dtype
        self._calls = [self._filler(kind, noise) for kind, noise in inputs.items()] + routine.calls
        self._actions = routine.outputs["act"][:rows], routine.outputs["env_act"][:rows]

    def _filler(self, kind: str, noise: np.ndarray) -> Callable[[], object]:
        """Draws the numbers that `Player.add_noise` would."""
        if kind == "uniform":
            return uniform_filler(self._rng, noise)
        return partial(self._rng.standard_normal, None, np.float32, noise)
