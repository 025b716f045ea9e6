"""The private protocol through which collectors reach every kind of env: arrays in and out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rlkit.env.foreign import is_vector_env
from rlkit.spaces import Columns


class Step(NamedTuple):
    """One row per env that was stepped. `info` belongs to `obs` and always has `env_id`."""

    ids: np.ndarray
    obs: Columns  # The final observation if the row is done, a first one if it is not real.
    rew: np.ndarray  # float64, [n] or [n, k]
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Any]
    real: np.ndarray | None = None  # Which rows are transitions; None if all are.
    score: np.ndarray | None = None  # Rewards to report, where they differ from `rew`.
    game_over: np.ndarray | None = None  # Ends of reported episodes, where they differ from done.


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
    def reset(self, ids: np.ndarray, **kwargs: Any) -> tuple[Columns, dict[str, Any]]:
        """Start new episodes, whatever the envs were doing. Steps in flight are discarded."""

    @abstractmethod
    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        """Give each id its row of `actions`. Async envs return whichever rows are ready."""

    def steppers(self) -> Sequence[Callable[[Any], Any]]:
        """For synchronous envs in this process: a function for each, from action to transition."""
        return ()

    def columns(self, results: Sequence[Any], ids: np.ndarray) -> Step:
        """What `steppers` gave, as a step."""
        raise NotImplementedError

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        """Go on after done rows: first observations, or None if the next step brings them."""
        return self.reset(ids)

    def start_reset(self, ids: np.ndarray, **kwargs: Any) -> bool:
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
    def render(self, **kwargs: Any) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...


def is_envpool(env: Any) -> bool:
    """Recognise a pool without importing envpool, which takes seconds."""
    return any(cls.__name__ == "EnvPoolMixin" for cls in type(env).__mro__)


def as_columnar(env: Any) -> ColumnarEnv:
    """Adapt a single env, an rlkit vector env, an envpool pool or a `gymnasium.vector` env."""
    # The adapters are imported late because each of them builds on this module.
    from rlkit.env.backends.dummy import DummyVectorEnv
    from rlkit.env.vector import BaseVectorEnv

    if isinstance(env, ColumnarEnv):
        return env
    if isinstance(env, BaseVectorEnv):
        return env._as_columnar()
    if is_envpool(env):
        from rlkit.env.backends.envpool_adapter import adapt_pool

        return adapt_pool(env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        from rlkit.env.backends.gymnasium_adapter import adapt_vector_env

        return adapt_vector_env(env)
    if is_vector_env(env) and hasattr(env, "env_num") and hasattr(env, "step"):
        from rlkit.env.backends.public_adapter import PublicAdapter

        return PublicAdapter(env)
    if isinstance(env, type) or not (hasattr(env, "step") and hasattr(env, "reset")):
        raise TypeError(
            f"Expected an env or a vector env, got {env!r}. To build envs from an id or a "
            "function, call rlkit.env.make_envs."
        )
    single = DummyVectorEnv([lambda: env])
    # The caller holds this env, and may seed its space later.
    single.action_space = [getattr(env, "action_space", None)]
    return single._as_columnar()
