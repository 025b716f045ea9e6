"""The buffer of a run with `hindsight`, from its settings and its envs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gymnasium import spaces

from rlkit.checks import check_number, check_optional_count
from rlkit.data import (
    HERVectorReplayBuffer,
    PrioritizedHERVectorReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from rlkit.data.buffers.hindsight import EnvReward
from rlkit.data.collect.options import reward_clipper
from rlkit.distributed import RolloutWorkers
from rlkit.env.adapting import as_columnar
from rlkit.env.agents import has_agents
from rlkit.env.vector import BaseVectorEnv
from rlkit.policy import BasePolicy

GOALS = 4
HORIZON = 100

Envs = BaseVectorEnv | RolloutWorkers
Answer = TypeVar("Answer")


def unfit(policy: BasePolicy, space: spaces.Space | None) -> str | None:
    """Why one policy, which observes `space`, cannot use hindsight; None if it can."""
    if policy.on_policy or policy.evolves:
        return (
            f"hindsight changes goals in a replay buffer, which {type(policy).__name__} does not "
            "have. Use an off-policy algorithm, such as dqn or sac."
        )
    if getattr(policy, "previous_reward", False):
        return (
            "hindsight cannot be used with previous_reward: that input would be the reward for "
            "another goal. Turn that off."
        )
    if not isinstance(space, spaces.Dict) or {"achieved_goal", "desired_goal"} - space.keys():
        return (
            "hindsight needs observations that are a Dict with achieved_goal and desired_goal, "
            f"but they are {space}."
        )
    return None


def check_fit(policy: BasePolicy, envs: Envs, settings: Mapping[str, Any]) -> None:
    if settings["hindsight"] not in ("future", "final"):
        raise ValueError(f"hindsight must be 'future' or 'final', not {settings['hindsight']!r}.")
    if has_agents(envs):
        raise ValueError("hindsight cannot be used in an env with many agents.")
    if reason := unfit(policy, envs.single_observation_space):
        raise ValueError(reason)


def make_buffer(
    plain: ReplayBuffer, envs: Envs, settings: Mapping[str, Any], seed: int
) -> HERVectorReplayBuffer:
    """A hindsight buffer with the rings, frames and priorities of `plain`, which a policy made."""
    goals, reward = settings.get("hindsight_goals"), settings.get("compute_reward_fn")
    horizon = check_optional_count("hindsight_horizon", settings.get("hindsight_horizon"))
    limits = [limit for limit in (settings.get("horizon"), _ask(envs, _time_limit)) if limit]
    if reward is None:
        reward = EnvReward(_ask(envs, _reward_method), reward_clipper(settings.get("clip_rewards")))
    kind, priorities = HERVectorReplayBuffer, {}
    if isinstance(plain, PrioritizedReplayBuffer):
        kind = PrioritizedHERVectorReplayBuffer
        priorities = {"alpha": plain.alpha, "beta": plain.beta, "weight_norm": plain.weight_norm}
    return kind(
        plain.maxsize,
        plain.buffer_num,
        reward,
        horizon or min(limits, default=HORIZON),
        GOALS if goals is None else check_number("hindsight_goals", goals, 0),
        strategy=settings["hindsight"],
        stack_num=plain.stack_num,
        seed=seed,
        **priorities,
    )


def _ask(envs: Envs, question: Callable[[BaseVectorEnv], Answer]) -> Answer:
    if isinstance(envs, RolloutWorkers):
        return envs.foreach_worker(lambda worker: question(worker.envs))[0]
    return question(envs)


def _time_limit(envs: BaseVectorEnv) -> int | None:
    return None if has_agents(envs) else as_columnar(envs).max_episode_steps


def _reward_method(envs: BaseVectorEnv) -> Callable[..., object]:
    try:
        return envs.get_env_attr("compute_reward", 0)[0]
    except AttributeError:
        raise ValueError(
            "hindsight needs the reward for other goals. Give the env a method "
            "compute_reward(achieved_goal, desired_goal, info), or pass such a function as "
            "compute_reward_fn. Either must take many rows at once."
        ) from None
