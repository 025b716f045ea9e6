"""Readies whatever envs a run was given, for training and for evaluation alike."""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.data import AsyncCollector, Collector
from rlkit.env import BaseVectorEnv
from rlkit.env.agents import has_agents
from rlkit.multiagent import MultiAgentCollector


def is_live(env: Any) -> bool:
    """Whether this is an env or a vector env, rather than the id or function that makes one."""
    return not isinstance(env, type) and hasattr(env, "step")


def collector_class(env: Any) -> Any:
    if has_agents(env):
        return MultiAgentCollector
    return AsyncCollector if getattr(env, "is_async", False) else Collector


def follow_envs(policy: Any, collector: Any) -> None:
    """Have the policy carry what the wrappers and `preprocess_fn` of its training envs do."""
    if (inputs := getattr(collector, "inputs", None)) is not None:
        policy.input_transforms.source = inputs


def check_actions_fit(policy: Any, envs: Any) -> None:
    """A policy maps its outputs to the space that it was built for, whatever the env declares."""
    own, other = getattr(policy, "action_space", None), getattr(envs, "single_action_space", None)
    # Not by equality: envpool and Gymnasium give the same task different dtypes.
    if isinstance(own, spaces.Box) and isinstance(other, spaces.Box):
        ends = np.array([own.low, own.high]), np.array([other.low, other.high])
        # An env with no bounds, as behind ClipAction, takes any action as it is.
        differs = own.shape != other.shape or not (np.isclose(*ends) | np.isinf(ends[1])).all()
    elif isinstance(own, spaces.Discrete) and isinstance(other, spaces.Discrete):
        differs = bool(own.n != other.n or own.start != other.start)
    elif isinstance(own, spaces.MultiDiscrete) and isinstance(other, spaces.MultiDiscrete):
        differs = not np.array_equal([own.nvec, own.start], [other.nvec, other.start])
    else:
        differs = False
    if differs:
        raise ValueError(
            f"The policy acts in {own}, but this env takes {other}, so its actions would mean "
            "something else. Wrap the env as in training, for a Box with RescaleAction."
        )


def derive_seeds(seed: int, count: int) -> list[int]:
    """Independent seeds, small enough for envpool's int32 even after an env's index is added."""
    return [int(word) >> 2 for word in np.random.SeedSequence(seed).generate_state(count)]


def seed_envs(envs: BaseVectorEnv, seed: int) -> None:
    with suppress(ValueError):  # a pool that the user made keeps the seeds that it was made with
        envs.seed(seed)
