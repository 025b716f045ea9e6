"""The columnar protocol over envs whose sets, graphs and texts are padded on their way out."""

from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.errors import NonFiniteError
from rlkit.spaces import Columns, ObservationError, Padder

_WIDTHS = "padded_widths"


class PaddedEnv(ColumnarEnv):
    """Steps `inner`, and passes its observations and infos through a `Padder`.

    Attributes:
        is_deferred: Set by a caller that edits them first, and then calls `pad` itself.
    """

    def __init__(self, inner: ColumnarEnv, padder: Padder) -> None:
        self._inner, self._padder, self.is_deferred = inner, padder, False
        self.observation_space, self.action_space = inner.observation_space, inner.action_space
        self.num_envs, self.is_async = inner.num_envs, inner.is_async
        self.can_pause = inner.can_pause

    @property
    def action_spaces(self) -> list[Space]:
        return self._inner.action_spaces

    @property
    def max_episode_steps(self) -> int | None:
        return self._inner.max_episode_steps

    def _padded(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        return (obs, info) if self.is_deferred else self.pad(ids, obs, info)

    def pad(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        try:
            return self._padder(obs, info)
        except ObservationError as error:
            row, message, non_finite = error.fault
            raise (NonFiniteError if non_finite else ValueError)(
                f"env {ids[row]} returned {message}. That step was not stored and no weights were "
                "changed; the next collect restarts the open episodes."
            ) from None

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        return self._padded(ids, *self._inner.reset(ids, **kwargs))

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        first = self._inner.restart(ids)
        return first and self._padded(ids, *first)

    def start_reset(self, ids: np.ndarray, **kwargs: object) -> bool:
        return self._inner.start_reset(ids, **kwargs)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        step = self._inner.step(actions, ids)
        if not len(step.ids):
            return step
        obs, info = self._padded(step.ids, step.obs, step.info)
        return step._replace(obs=obs, info=info)

    def snapshot(self) -> dict[str, Any]:
        # Sums round differently at another width, so an exact resume needs these too.
        return {**self._inner.snapshot(), _WIDTHS: dict(self._padder.widths)}

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        self._padder.widths = dict(tree.get(_WIDTHS, {}))
        return self._inner.restore({key: part for key, part in tree.items() if key != _WIDTHS})

    def render(self, **kwargs: object) -> Any:
        return self._inner.render(**kwargs)

    def close(self) -> None:
        self._inner.close()
