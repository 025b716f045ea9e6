"""Chooses the adapter for whatever a user passes as an env."""

import functools

from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlkit.env import masks, tensor_ids
from rlkit.env.agents import is_pettingzoo
from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.envpool_adapter import adapt_pool
from rlkit.env.backends.foreign_vector import ForeignVectorEnv, PoolVectorEnv
from rlkit.env.backends.gymnasium_adapter import GymnasiumAdapter
from rlkit.env.backends.public_adapter import PublicAdapter
from rlkit.env.foreign import is_envpool, is_vector_env
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.vector import BaseVectorEnv


def as_columnar(env: object) -> ColumnarEnv:
    """The collectors' view of a single env, or of a vector env of any kind.

    Raises:
        TypeError: If `env` is no env, has many agents, or is one of Stable-Baselines3's.
    """
    adapted = _adapt(env)
    return adapted._as_columnar() if isinstance(adapted, BaseVectorEnv) else adapted


def as_vector_env(env: object, replay: bool | int | None = None) -> BaseVectorEnv:
    """`env` itself if it is a `BaseVectorEnv`, or else a view of it that is one.

    `replay` is as for `make_envs`; None leaves a vector env's own setting.
    """
    if is_envpool(env):
        envs: ColumnarEnv | BaseVectorEnv = PoolVectorEnv(env)
    else:
        envs = DummyVectorEnv([lambda: env]) if is_pettingzoo(env) else _adapt(env)
    if isinstance(envs, ColumnarEnv):
        inner = getattr(envs, "venv", None)
        envs = inner if isinstance(inner, BaseVectorEnv) else ForeignVectorEnv(envs)
    if replay is not None:
        envs._set_replay(replay)
    return envs


def _adapt(env: object) -> ColumnarEnv | BaseVectorEnv:
    if isinstance(env, ColumnarEnv | BaseVectorEnv):
        return env
    if tensor_ids.is_tensor_env(env):
        making = tensor_ids.making()
        return making.vector_env(making.tensor_env(env), 1, {})
    if is_envpool(env):
        return adapt_pool(env)
    if type(env) is SyncVectorEnv and not {"step", "reset", masks.METHOD} & vars(env).keys():
        # Its envs are at hand. Stepping them directly is faster, and they can pause and resume.
        return DummyVectorEnv([functools.partial(lambda made: made, each) for each in env.envs])
    if isinstance(env, VectorEnv):
        return GymnasiumAdapter(env)
    if is_vector_env(env) and hasattr(env, "env_num") and hasattr(env, "step"):
        # A user's class may have the interface of `BaseVectorEnv` without inheriting it.
        return PublicAdapter(env)
    if isinstance(env, type) or not (hasattr(env, "step") and hasattr(env, "reset")):
        raise TypeError(
            f"Expected an env or a vector env, got {env!r}. To build envs from an id or a "
            "function, call rlkit.env.make_envs."
        )
    single = DummyVectorEnv([lambda: env])
    # The caller holds this env, and may seed its space later.
    single.action_space = [getattr(env, "action_space", None)]
    return single
