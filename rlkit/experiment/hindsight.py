"""The buffers of a run with `hindsight`, from its settings and its envs."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from rlkit import data
from rlkit.checks import check_number, check_optional_count
from rlkit.data import VectorReplayBuffer
from rlkit.data.buffers.hindsight import EnvReward
from rlkit.data.collect.options import reward_clipper
from rlkit.env.vector import BaseVectorEnv
from rlkit.experiment.config import RunConfig
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.buffers import PolicyBuffers
from rlkit.policy import BasePolicy
from rlkit.policy.protocol import Trainable
from rlkit.seeding import derive_seed
from rlkit.trainer.envs import Envs, ask, time_limit

GOALS = 4
HORIZON = 100


def check_fit(policy: Trainable, envs: Envs, config: RunConfig) -> None:
    """Of many agents, hindsight is for the off-policy members whose observations have goals."""
    if config.hindsight not in ("future", "final"):
        raise ValueError(f"hindsight must be 'future' or 'final', not {config.hindsight!r}.")
    if config.envs_only_on_workers and config.compute_reward_fn is None:
        raise ValueError(
            "hindsight computes rewards in the learner, where envs_only_on_workers allows no env "
            "to be. Pass compute_reward_fn, a function of (achieved_goal, desired_goal, info)."
        )
    if isinstance(policy, BasePolicy):
        _check(policy, envs.single_observation_space)
    elif isinstance(policy, MultiAgentPolicy):
        learners = [name for name in policy if policy.roster.members[name].learns] or policy.ids
        name = next((name for name in learners if _has_goals(policy[name])), learners[0])
        _check(policy[name], policy[name].observation_space)


def make_buffer(
    plain: VectorReplayBuffer | PolicyBuffers, envs: Envs, config: RunConfig, seed: int
) -> VectorReplayBuffer | PolicyBuffers:
    """What takes the place of `plain`, which the policy or the set of policies made."""
    hindsight = _Hindsight(envs, config, seed)
    if not isinstance(plain, PolicyBuffers):
        return hindsight.like(plain, seed)
    plain.hindsight = hindsight
    return plain


class _Hindsight:
    """Makes the hindsight buffers of one run."""

    def __init__(self, envs: Envs, config: RunConfig, seed: int) -> None:
        goals, self.strategy, self.seed = config.hindsight_goals, str(config.hindsight), seed
        self.goals = GOALS if goals is None else check_number("hindsight_goals", goals, 0)
        horizon = check_optional_count("hindsight_horizon", config.hindsight_horizon)
        limits = [limit for limit in (config.horizon, ask(envs, time_limit)) if limit]
        self.horizon = horizon or min(limits, default=HORIZON)
        self.reward: Any = config.compute_reward_fn or EnvReward(
            ask(envs, _reward_method), reward_clipper(config.clip_rewards)
        )

    def like(self, plain: VectorReplayBuffer, seed: int) -> VectorReplayBuffer:
        """A hindsight buffer with the rings, frames and priorities of `plain`."""
        kind, sizes = data.HERVectorReplayBuffer, (plain.maxsize, plain.buffer_num)
        options: dict[str, Any] = {"stack_num": plain.stack_num, "strategy": self.strategy}
        if isinstance(plain, data.PrioritizedReplayBuffer):
            kind = data.PrioritizedHERVectorReplayBuffer
            options |= {"alpha": plain.alpha, "beta": plain.beta, "weight_norm": plain.weight_norm}
        return kind(*sizes, self.reward, self.horizon, self.goals, seed=seed, **options)

    def for_member(self, policy: BasePolicy, plain: VectorReplayBuffer) -> VectorReplayBuffer:
        if not _has_goals(policy):
            return plain
        _check(policy, policy.observation_space)
        return self.like(plain, derive_seed(self.seed, "member", policy.seed))


def _check(policy: BasePolicy, space: spaces.Space | None) -> None:
    if policy.on_policy or policy.evolves:
        raise ValueError(
            f"hindsight changes goals in a replay buffer, which {type(policy).__name__} does not "
            "have. Use an off-policy algorithm, such as dqn or sac."
        )
    if getattr(policy, "previous_reward", False):
        raise ValueError(
            "hindsight cannot be used with previous_reward: that input would be the reward for "
            "another goal. Turn that off."
        )
    if not isinstance(space, spaces.Dict) or {"achieved_goal", "desired_goal"} - space.keys():
        raise ValueError(
            "hindsight needs observations that are a Dict with achieved_goal and desired_goal, "
            f"but they are {space}."
        )


def _has_goals(policy: BasePolicy) -> bool:
    parts = getattr(policy.observation_space, "spaces", ())
    return not policy.on_policy and "desired_goal" in parts


def _reward_method(envs: BaseVectorEnv) -> Callable[..., object]:
    try:
        return envs.get_env_attr("compute_reward", 0)[0]
    except AttributeError:
        raise ValueError(
            "hindsight needs the reward for other goals. Give the env a method "
            "compute_reward(achieved_goal, desired_goal, info), or pass such a function as "
            "compute_reward_fn. Either must take many rows at once."
        ) from None
