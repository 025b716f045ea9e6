"""What rlkit needs of other libraries' and users' envs, and how it recognises each."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
from gymnasium.vector import VectorEnv


class Steppable(Protocol):
    def reset(self, *args: Any, **kwargs: Any) -> Any: ...
    def step(self, *args: Any, **kwargs: Any) -> Any: ...


class EnvLike(Steppable, Protocol):
    """An env, a vector env or a wrapper of either, from any library."""

    observation_space: Any
    action_space: Any


class Pool(Protocol):
    """An envpool pool. `_send`, `_recv` and `_reset` are the C++ calls beneath its Python layer."""

    config: dict[str, Any]
    spec: Any
    is_async: bool
    render_mode: str | None
    _spec: Any
    _state_keys: Sequence[str]

    def _send(self, columns: list[np.ndarray]) -> None: ...
    def _recv(self) -> list[np.ndarray]: ...
    def _reset(self, ids: np.ndarray) -> None: ...
    def render(self, **kwargs: object) -> np.ndarray | None: ...
    def close(self) -> None: ...


def is_live(env: object) -> bool:
    """Whether this is an env or a vector env, rather than the id or function that makes one."""
    return not isinstance(env, type) and hasattr(env, "step")


def is_envpool(env: object) -> TypeGuard[Pool]:
    """Recognises a pool without importing envpool, which takes seconds."""
    return any(cls.__name__ == "EnvPoolMixin" for cls in type(env).__mro__)


def is_vector_env(env: object) -> bool:
    """Whether this is, or wraps, a vector env. Raises for one of Stable-Baselines3's."""
    if all(hasattr(type(env), name) for name in ("step_async", "step_wait", "env_method")):
        raise TypeError(
            f"{type(env).__name__} is a Stable-Baselines3 VecEnv, whose reset and step return "
            "other things than Gymnasium's. Pass the id or the function that makes one of its "
            "envs, with num_envs=. In place of VecNormalize, use normalize_obs=True."
        )
    return isinstance(getattr(env, "unwrapped", env), VectorEnv) or hasattr(env, "env_num")
