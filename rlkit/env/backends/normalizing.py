"""The columnar protocol over envs whose observations are normalised on their way out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.env.backends.edited import EditedEnv
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.step_buffer import StepBuffer
from rlkit.spaces import Columns

Normalize = Callable[[np.ndarray, np.ndarray], np.ndarray]


class NormalizedEnv(EditedEnv):
    """Returns `normalize(obs, ids)` for the observations of `inner`."""

    def __init__(
        self, inner: ColumnarEnv, normalize: Normalize, outer: ColumnarEnv | None = None
    ) -> None:
        super().__init__(inner, outer)
        self._normalize = normalize
        self.venv = getattr(self._outer, "venv", None)
        self._keeps_dtype = getattr(inner.observation_space, "dtype", None) in ("f4", "f8")

    def _edited(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        return self._normalize(obs, ids), info

    def step_into(self, actions: Columns, steps: StepBuffer) -> None:
        if not self._keeps_dtype:  # Raw and normalised rows would each need a layout.
            return super().step_into(actions, steps)
        self._inner.step_into(actions, steps)
        columns = steps.layout.columns
        obs = self._normalize(columns["obs_next"], steps.all_envs)
        if obs.dtype == columns["obs_next"].dtype:
            columns["obs_next"][...] = obs
        else:
            steps.put({**columns, "obs_next": obs}, steps.all_envs)
