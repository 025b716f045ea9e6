"""The buffer of a run with `hindsight`, from its settings and its envs."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import spaces

from rlkit.checks import check_number, check_optional_count
from rlkit.data import HERVectorReplayBuffer
from rlkit.data.buffers.hindsight import EnvReward
from rlkit.data.collect.options import reward_clipper
from rlkit.distributed import RolloutWorkers
from rlkit.env.agents import has_agents
from rlkit.env.protocol import as_columnar

GOALS = 4
HORIZON = 100


def check_fit(policy: Any, envs: Any, settings: Mapping[str, Any]) -> None:
    if settings["hindsight"] not in ("future", "final"):
        raise ValueError(f"hindsight must be 'future' or 'final', not {settings['hindsight']!r}.")
    if has_agents(envs):
        raise ValueError("hindsight cannot be used in an env with many agents.")
    if policy.on_policy or policy.evolves:
        raise ValueError(
            f"hindsight changes goals in a replay buffer, which {type(policy).__name__} does not "
            "have. Use an off-policy algorithm, such as dqn or sac."
        )
    clashes = {
        "memory": "each row of a sequence would have another goal",
        "prioritized": "a priority would hold for one goal only",
        "previous_reward": "that input would be the reward for another goal",
    }
    for name, why in clashes.items():
        if getattr(policy, name, None):
            raise ValueError(f"hindsight cannot be used with {name}: {why}. Turn that off.")
    space = envs.single_observation_space
    if not isinstance(space, spaces.Dict) or {"achieved_goal", "desired_goal"} - space.keys():
        raise ValueError(
            "hindsight needs observations that are a Dict with achieved_goal and desired_goal, "
            f"but they are {space}."
        )


def make_buffer(plain: Any, envs: Any, settings: Mapping[str, Any], seed: int) -> Any:
    """A hindsight buffer in the shape of `plain`, which the policy made."""
    goals, reward = settings.get("hindsight_goals"), settings.get("compute_reward_fn")
    horizon = check_optional_count("hindsight_horizon", settings.get("hindsight_horizon"))
    limits = [limit for limit in (settings.get("horizon"), _ask(envs, _time_limit)) if limit]
    if reward is None:
        reward = EnvReward(_ask(envs, _reward_method), reward_clipper(settings.get("clip_rewards")))
    return HERVectorReplayBuffer(
        plain.maxsize,
        plain.buffer_num,
        reward,
        horizon or min(limits, default=HORIZON),
        GOALS if goals is None else check_number("hindsight_goals", goals, 0),
        strategy=settings["hindsight"],
        stack_num=plain.stack_num,
        seed=seed,
    )


def _ask(envs: Any, question: Callable[[Any], Any]) -> Any:
    if isinstance(envs, RolloutWorkers):
        return envs.foreach_worker(lambda worker: question(worker.envs))[0]
    return question(envs)


def _time_limit(envs: Any) -> int | None:
    return as_columnar(envs).max_episode_steps


def _reward_method(envs: Any) -> Any:
    try:
        return envs.get_env_attr("compute_reward", 0)[0]
    except AttributeError:
        raise ValueError(
            "hindsight needs the reward for other goals. Give the env a method "
            "compute_reward(achieved_goal, desired_goal, info), or pass such a function as "
            "compute_reward_fn. Either must take many rows at once."
        ) from None
