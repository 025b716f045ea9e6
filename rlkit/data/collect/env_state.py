"""All that a policy acts on, with one row per env."""

from typing import Any

import numpy as np

from rlkit.data.acting import Previous
from rlkit.data.collect.rows import check_rows
from rlkit.env.step_buffer import EnvArrays, StepBuffer
from rlkit.spaces import Columns, put_rows, take, zero_rows


class EnvState:
    """The present observation, mask and info of each env, and what its episode carries along.

    Attributes:
        arrays: `obs` and, once an env has given one, `mask`. Each step overwrites them.
        state: The policy's recurrent state.
        previous: The last own actions and rewards, if anything needs them.
        own_info: The infos. None while they are those in the step buffer, which spares a copy.
    """

    def __init__(self, steps: StepBuffer) -> None:
        self._steps, self._all_envs = steps, steps.all_envs
        self.arrays = EnvArrays(steps.all_envs)
        self.state: Any = None
        self.previous: Previous = None
        self.own_info: dict[str, Columns] | None = {}

    @property
    def obs(self) -> Columns:
        return self.arrays.layout.columns["obs"]

    @property
    def mask(self) -> np.ndarray | None:
        return self.arrays.layout.columns.get("mask")

    @property
    def mask_width(self) -> int:
        return 0 if (mask := self.mask) is None else mask.shape[1]

    def info(self) -> dict[str, Columns]:
        """Columns that no later step changes."""
        if self.own_info is None:
            # There are none if the envs raised in the first step.
            self.own_info = take(self._steps.layout.columns.get("info", {}), self._all_envs)
        return self.own_info

    def see(self, envs: np.ndarray, obs: Columns, mask: np.ndarray | None) -> None:
        rows = {"obs": obs} if mask is None else {"obs": obs, "mask": mask}
        if self._are_all(envs):
            self.arrays.put(rows, self._all_envs)
        elif len(envs):
            if mask is not None:
                self.expect_masks(mask.shape[1])
            self.arrays.put(rows, envs, keep_others=True)

    def see_info(self, envs: np.ndarray, info: dict[str, Columns]) -> None:
        """`info` must not be changed afterwards."""
        if self._are_all(envs):
            self.own_info = info
        elif len(envs):
            self.own_info = self._put(self.info(), envs, info)

    def expect_masks(self, width: int) -> None:
        """Until the first mask, nothing was forbidden."""
        if self.mask is None:
            self.see(self._all_envs, self.obs, np.ones((len(self._all_envs), width), bool))

    def keep_state(self, envs: np.ndarray, state: object) -> None:
        if self.state is None:
            check_rows(state, len(envs))
        self.state = state if envs is self._all_envs else self._put(self.state, envs, state)

    def swap_previous(
        self, envs: np.ndarray, latest: tuple[Columns, np.ndarray]
    ) -> tuple[Columns, np.ndarray]:
        """Keep the latest actions and rewards of `envs`, and return the ones before them."""
        everyone = envs is self._all_envs
        if self.previous is None:
            before = zero_rows(latest, slice(None))
        else:
            before = self.previous if everyone else take(self.previous, envs)
        self.previous = latest if everyone else self._put(self.previous, envs, latest)
        return before

    def forget(self, envs: np.ndarray) -> None:
        """Clear what `envs` carry from one step of an episode to the next."""
        if self.state is not None:
            self.state = zero_rows(self.state, envs)
        if self.previous is not None:
            self.previous = zero_rows(self.previous, envs)

    def saved(self) -> dict[str, Any]:
        obs, mask = take((self.obs, self.mask), self._all_envs)
        carried = {"state": self.state, "previous": self.previous}
        return {"obs": obs, "info": self.info(), "mask": mask, **carried}

    def load(self, tree: dict[str, Any]) -> None:
        self.see(self._all_envs, tree["obs"], tree["mask"])
        self.own_info, self.state, self.previous = tree["info"], tree["state"], tree["previous"]

    def _are_all(self, envs: np.ndarray) -> bool:
        return envs is self._all_envs or len(self._all_envs) == len(envs) == 1

    def _put(self, tree: Columns, envs: np.ndarray, rows: Columns) -> Columns:
        return put_rows(tree, envs, rows, len(self._all_envs))
