"""The columnar protocol over envs whose observations are normalised on their way out."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.step_buffer import StepBuffer
from rlkit.spaces import Columns

Normalize = Callable[[np.ndarray, np.ndarray], np.ndarray]


class NormalizedEnv(ColumnarEnv):
    """Steps `inner`, and returns `normalize(obs, ids)` for its observations.

    `outer` is the adapter of a wrapper that does the same, and has the spaces and the saved state.
    """

    def __init__(
        self, inner: ColumnarEnv, normalize: Normalize, outer: ColumnarEnv | None = None
    ) -> None:
        self._inner, self._normalize = inner, normalize
        self._outer = outer = outer or inner
        self.venv = getattr(outer, "venv", None)
        self.observation_space, self.action_space = outer.observation_space, outer.action_space
        self.num_envs, self.is_async = inner.num_envs, inner.is_async
        self.can_pause = inner.can_pause
        self._keeps_dtype = getattr(inner.observation_space, "dtype", None) in ("f4", "f8")

    @property
    def action_spaces(self) -> list[Space]:
        return self._outer.action_spaces

    @property
    def max_episode_steps(self) -> int | None:
        return self._outer.max_episode_steps

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        obs, info = self._inner.reset(ids, **kwargs)
        return self._normalize(obs, ids), info

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        first = self._inner.restart(ids)
        return first and (self._normalize(first[0], ids), first[1])

    def start_reset(self, ids: np.ndarray, **kwargs: object) -> bool:
        return self._inner.start_reset(ids, **kwargs)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        step = self._inner.step(actions, ids)
        return step._replace(obs=self._normalize(step.obs, step.ids)) if len(step.ids) else step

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

    def snapshot(self) -> dict[str, Any]:
        return self._outer.snapshot()

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        return self._outer.restore(tree)

    def render(self, **kwargs: object) -> Any:
        return self._outer.render(**kwargs)

    def close(self) -> None:
        self._outer.close()
