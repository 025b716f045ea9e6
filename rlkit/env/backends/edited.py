"""The columnar protocol over envs whose observations are changed on their way out."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.spaces import Columns


class EditedEnv(ColumnarEnv):
    """Steps `inner`, and passes its observations and infos through `_edited`.

    `outer` is the adapter of a wrapper that does the same, and has the spaces and the saved state.
    """

    def __init__(self, inner: ColumnarEnv, outer: ColumnarEnv | None = None) -> None:
        self._inner = inner
        self._outer = outer = outer or inner
        self.observation_space, self.action_space = outer.observation_space, outer.action_space
        self.num_envs, self.is_async = inner.num_envs, inner.is_async
        self.can_pause = inner.can_pause

    @abstractmethod
    def _edited(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        """What takes the place of these rows of the envs `ids`."""

    @property
    def action_spaces(self) -> list[Space]:
        return self._outer.action_spaces

    @property
    def max_episode_steps(self) -> int | None:
        return self._outer.max_episode_steps

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        return self._edited(ids, *self._inner.reset(ids, **kwargs))

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        first = self._inner.restart(ids)
        return first and self._edited(ids, *first)

    def start_reset(self, ids: np.ndarray, **kwargs: object) -> bool:
        return self._inner.start_reset(ids, **kwargs)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        step = self._inner.step(actions, ids)
        if not len(step.ids):
            return step
        obs, info = self._edited(step.ids, step.obs, step.info)
        return step._replace(obs=obs, info=info)

    def snapshot(self) -> dict[str, Any]:
        return self._outer.snapshot()

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        return self._outer.restore(tree)

    def render(self, **kwargs: object) -> Any:
        return self._outer.render(**kwargs)

    def close(self) -> None:
        self._outer.close()
