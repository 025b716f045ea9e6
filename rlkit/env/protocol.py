"""The private protocol through which collectors reach every kind of env: arrays in and out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlkit.env.rows import detach
from rlkit.env.step_buffer import Step, StepBuffer
from rlkit.spaces import Columns

if TYPE_CHECKING:
    from rlkit.capture.bound import BoundStep

__all__ = ["ColumnarEnv", "NativeEnvs", "Step"]


class NativeEnvs(NamedTuple):
    """Envs as two bound steps, which a collector may run with no Python between them.

    Running them must do all that `ColumnarEnv.step` of all envs and `ColumnarEnv.restart` do. Their
    outputs have a row for each env. `info` may be left out, and needs no `env_id`.
    """

    actions: Columns
    """The arrays that `step` reads."""
    step: "BoundStep"
    """Gives `obs`, `rew`, `terminated`, `truncated` and `info`, as in a `Step`, and resets none."""
    restarts: np.ndarray
    """The flags that `restart` reads."""
    restart: "BoundStep"
    """Starts new episodes in the flagged envs, and gives their first `obs` and `info`."""


class ColumnarEnv(ABC):
    """Envs behind one interface that hides how each kind resets.

    `ids` are distinct int64 env ids, and none but an async step takes an empty list of them.
    A row that is not real, for an env in mid-episode, means that
    the episode was lost: cut it, and start another from that row's observation.
    """

    num_envs: int
    observation_space: Any  # Of one env; None if undeclared.
    action_space: Any
    is_async: bool = False
    # If false, the envs that a step leaves out move on unseen, and need a reset before further use.
    can_pause: bool = True

    @property
    def action_spaces(self) -> list[Any]:
        return [self.action_space] * self.num_envs

    @property
    def max_episode_steps(self) -> int | None:
        """The longest time limit of the envs, if all declare one."""
        return None

    @abstractmethod
    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        """Start new episodes, whatever the envs were doing. Steps in flight are discarded."""

    @abstractmethod
    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        """Give each id its row of `actions`. Async envs return whichever rows are ready."""

    def step_into(self, actions: Columns, steps: StepBuffer) -> None:
        """Step all of these synchronous envs, and leave what they return in `steps`.

        The caller reuses the arrays of `actions`.
        """
        steps.put_step(self.step(detach(actions), steps.all_envs), steps.all_envs)

    def bind_step(self, actions: Columns, steps: StepBuffer) -> Callable[[], bool]:
        """`step_into` for these arrays, to be called while `steps` has its present layout.

        The function says whether the step was unusual: of another layout, or not real in all envs.
        """
        layout = steps.layout

        def step() -> bool:
            self.step_into(actions, steps)
            return steps.layout is not layout or steps.moved is not steps.all_envs

        return step

    def native(self) -> NativeEnvs | None:
        """The same object for as long as it holds; None for envs that step in Python.

        It is asked for anew in each call of a collector.
        """
        return None

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        """Go on after done rows: first observations, or None if the next step brings them."""
        return self.reset(ids)

    def start_reset(self, ids: np.ndarray, **kwargs: object) -> bool:
        """Begin a reset without waiting for it, and say whether that could be done.

        The envs are then in flight, until a step brings their first observations.
        """
        return False

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """What `restore` needs, as plain data. Taking it changes nothing."""

    @abstractmethod
    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        """Go back to a snapshot. Returns why, for each env that could not and so needs a reset."""

    @abstractmethod
    def render(self, **kwargs: object) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...
