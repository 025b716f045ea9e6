"""All that a policy acts on, with one row per env."""

from typing import Any

import numpy as np

from rlkit.data.collect.rows import check_rows, put_rows, take_rows, zero_rows
from rlkit.spaces import Columns


class Situation:
    """Its columns are replaced, never edited, because rows made from them may still be in use.

    Passing `all_envs` itself as the ids selects the path that copies nothing.
    """

    FIELDS = ("obs", "info", "mask", "state", "previous")

    def __init__(self, all_envs: np.ndarray) -> None:
        self.all_envs = all_envs
        self.obs: Columns = None
        self.info: Columns = None
        self.mask: np.ndarray | None = None
        """None until an env has given a mask; from then on all true where one gives none."""
        self.state: Any = None
        self.previous: tuple[Columns, np.ndarray] | None = None

    def see(self, envs: np.ndarray, obs: Columns, info: Columns, mask: np.ndarray | None) -> None:
        if envs is self.all_envs or len(self.all_envs) == len(envs) == 1:
            self.obs, self.info, self.mask = obs, info, mask
        elif len(envs):
            self.obs, self.info = self._put(self.obs, envs, obs), self._put(self.info, envs, info)
            if mask is not None:
                self.mask = self._put(self._masks(mask.shape[1]), envs, mask)

    def mask_of(self, envs: np.ndarray, width: int) -> np.ndarray:
        return self._masks(width).take(envs, 0)

    def keep_state(self, envs: np.ndarray, state: Any) -> None:
        if self.state is None:
            check_rows(state, len(envs))
        self.state = state if envs is self.all_envs else self._put(self.state, envs, state)

    def swap_previous(
        self, envs: np.ndarray, latest: tuple[Columns, np.ndarray]
    ) -> tuple[Columns, np.ndarray]:
        """Keep the latest actions and rewards of `envs`, and return the ones before them."""
        everyone = envs is self.all_envs
        if self.previous is None:
            before = zero_rows(latest, slice(None))
        else:
            before = self.previous if everyone else take_rows(self.previous, envs)
        self.previous = latest if everyone else self._put(self.previous, envs, latest)
        return before

    def forget(self, envs: np.ndarray) -> None:
        """Clear what `envs` carry from one step of an episode to the next."""
        if self.state is not None:
            self.state = zero_rows(self.state, envs)
        if self.previous is not None:
            self.previous = zero_rows(self.previous, envs)

    def _masks(self, width: int) -> np.ndarray:
        return np.ones((len(self.all_envs), width), bool) if self.mask is None else self.mask

    def _put(self, tree: Any, envs: np.ndarray, rows: Any) -> Any:
        return put_rows(tree, envs, rows, len(self.all_envs))
