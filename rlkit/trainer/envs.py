"""Checks, seeds and changes whatever envs a run was given."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.data import AsyncCollector, Collector
from rlkit.distributed import RolloutWorkers
from rlkit.env import BaseVectorEnv
from rlkit.env.adapting import as_columnar, as_vector_env
from rlkit.env.agents import has_agents
from rlkit.env.state import is_plain
from rlkit.multiagent import MultiAgentCollector, MultiAgentPolicy
from rlkit.redaction import holds_secret
from rlkit.spaces import Pick

Envs = BaseVectorEnv | RolloutWorkers


def ask(envs: Envs, question: Callable[[BaseVectorEnv], Any]) -> Any:
    """The answer for these envs or, if they are in workers, for those of the first."""
    if isinstance(envs, RolloutWorkers):
        return envs.foreach_worker(lambda worker: question(worker.envs))[0]
    return question(envs)


def time_limit(envs: BaseVectorEnv) -> int | None:
    return envs._time_limit() if has_agents(envs) else as_columnar(envs).max_episode_steps


def collector_class(env: object) -> Any:
    if has_agents(env):
        return MultiAgentCollector
    return AsyncCollector if getattr(env, "is_async", False) else Collector


def place_envs(envs: object, policy: Any) -> None:
    """Tensor envs run on the policy's device, and eagerly if it does."""
    if isinstance(envs, BaseVectorEnv):
        envs._follow(policy.device, getattr(policy, "capture", True))


def check_agents_fit(policy: object, envs: object) -> None:
    """Raise `ValueError` unless a set of policies has many agents to play, and any other one."""
    if isinstance(policy, MultiAgentPolicy) and not has_agents(envs):
        raise ValueError(
            "A set of policies plays an env with many agents, and this has one. Give a PettingZoo "
            f"env, or num_agents={len(policy.agents)}, which copies an id or a function, but no "
            "env that is already made. To go on with one member, start a new run with init_from."
        )
    if has_agents(envs) and not isinstance(policy, MultiAgentPolicy):
        raise ValueError(
            f"This {type(policy).__name__} plays one agent, and the env has many. Give an env with "
            "one, and no num_agents; or make the policy a member of a set, in policies=."
        )


def check_actions_fit(policy: object, envs: object) -> None:
    """Raise `ValueError` unless the envs take the policy's actions as they are.

    A policy maps its outputs to the space that it was built for, whatever the env declares.
    """
    own, other = getattr(policy, "action_space", None), getattr(envs, "single_action_space", None)
    if isinstance(own, Pick) and isinstance(other, Pick) and own != other:
        raise ValueError(
            f"The policy acts in {own}, but this env takes {other}. Give all envs the same Pick, "
            "with an `n` that is enough for the largest, or start a new policy with `init_from`."
        )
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


def assign_attribute(env: object, name: str, value: object) -> None:
    """In each of a run's training envs, whose snapshots keep only plain values and no secrets."""
    if not isinstance(name, str):
        raise TypeError(f"The attribute's name must be a string, not {name!r}.")
    if not is_plain(value):
        raise TypeError(
            f"{name} is saved with the run, so it must be a number, a text or an array, or a list "
            f"or dict of them, not a {type(value).__name__}."
        )
    if holds_secret(value, name):
        raise ValueError(f"{name} looks like a secret, which is never saved. Use env_kwargs.")
    envs = env if isinstance(env, RolloutWorkers) else as_vector_env(env)
    try:
        envs.get_env_attr(name)
    except AttributeError as error:
        raise AttributeError(
            f"The envs have no attribute {name!r}, so nothing would read it. Check the name, or "
            "give it a first value in the env's __init__."
        ) from error
    envs.set_env_attr(name, value)


def seed_envs(envs: BaseVectorEnv, seed: int) -> None:
    with suppress(ValueError):  # a pool that the user made keeps the seeds that it was made with
        envs.seed(seed)
