"""Tells vector envs of any library from single envs."""

from typing import Any

import gymnasium


def is_vector_env(env: Any) -> bool:
    """Whether this is, or wraps, a vector env. Raises for one of Stable-Baselines3's."""
    if all(hasattr(type(env), name) for name in ("step_async", "step_wait", "env_method")):
        raise TypeError(
            f"{type(env).__name__} is a Stable-Baselines3 VecEnv, whose reset and step return "
            "other things than Gymnasium's. Pass the id or the function that makes one of its "
            "envs, with num_envs=. In place of VecNormalize, use normalize_obs=True."
        )
    core = getattr(env, "unwrapped", env)
    return isinstance(core, gymnasium.vector.VectorEnv) or hasattr(env, "env_num")
