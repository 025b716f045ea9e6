"""The collector for PettingZoo envs."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from rlkit.data.collect.hooks import Hooks
from rlkit.data.collect.inexact_resume import warn_inexact
from rlkit.data.collect.inputs import CollectorInputs
from rlkit.data.collect.options import CollectOptions
from rlkit.data.collect.quotas import check_request, episode_shares
from rlkit.env.adapting import as_vector_env
from rlkit.env.agents import has_agents
from rlkit.env.games import GameEnvs
from rlkit.multiagent.matchmaking import PolicyMapping
from rlkit.multiagent.policy import Evaluators, MultiAgentPolicy
from rlkit.multiagent.recorder import Destination
from rlkit.multiagent.rollout import Rollout
from rlkit.multiagent.stats import AgentStats

_TOTALS = ("collect_step", "collect_episode", "collect_time")


class MultiAgentCollector:
    """Steps PettingZoo envs, with one forward pass per policy per step.

    Each agent of each env has its own stream of transitions: from one of its observations to its
    next, with all that it earned between them. The keywords are those of `Collector`.

    Args:
        policy: A `MultiAgentPolicy`, or its `evaluator()`.
        env: A PettingZoo env, parallel or turn-based, or `make_envs` of a function that makes one.
        buffer: `policy.make_buffer(num_envs)`. With None, only statistics are kept.

    Raises:
        TypeError: If the policy, env or buffer is for one agent, or the envs are asynchronous.
        ValueError: If the policies were built for other agents or spaces.
    """

    is_resizing = False
    """As for a `Collector`."""
    env = property(lambda self: self._env)
    clip_rewards = property(lambda self: self._rollout.options.clip_rewards)
    horizon = property(lambda self: self._rollout.options.horizon)
    info_metrics = property(lambda self: self._rollout.options.info_metrics)

    def __init__(
        self,
        policy: MultiAgentPolicy | Evaluators,
        env: object,
        buffer: Destination | None = None,
        *,
        exploration_noise: bool = False,
        seed: int | None = None,
        clip_rewards: str | tuple[float, float] | None = None,
        horizon: int | None = None,
        extra_columns: Iterable[str] = (),
        info_metrics: Iterable[str] = (),
        hooks: object = None,
    ) -> None:
        envs = as_vector_env(env)
        if not has_agents(envs) or not isinstance(envs, GameEnvs):
            raise TypeError(
                f"env is {env!r}. Pass a PettingZoo env, or make_envs of a function that makes "
                "one. Put any wrappers around each env, not around the vector env."
            )
        if envs.is_async:
            raise TypeError("Envs with many agents step together. Leave wait_num and timeout out.")
        self._env = env
        self.env_num, self.exploration_noise = len(envs), exploration_noise
        self.inputs = CollectorInputs(policy, envs, None, None)
        if lacking := self.inputs.supplied:  # Only a collector of one agent can stand in for them.
            raise ValueError(
                f"These policies were trained on observations from {lacking[0].wrapper}, which "
                "this env lacks. Wrap it as in training, and the wrapper gets what was learnt."
            )
        options = CollectOptions(clip_rewards, horizon, False, False, extra_columns, info_metrics)
        self._rollout = Rollout(_fitted(policy, envs), envs, options, seed or 0)
        self.policy, self.buffer, self.hooks = policy, buffer, hooks
        self.reset_stat()

    @property
    def policy(self) -> MultiAgentPolicy | Evaluators:
        return self._policy

    @policy.setter
    def policy(self, policy: MultiAgentPolicy | Evaluators) -> None:
        self.policies = _fitted(policy, self._rollout.envs)
        """The set itself, also where `policy` is its evaluator."""
        self._rollout.use(self.policies, policy if isinstance(policy, Evaluators) else None)
        self._policy = policy

    @property
    def buffer(self) -> Any:
        return self._rollout.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Destination | None) -> None:
        rings = self.env_num * len(self.policies.agents)
        if hasattr(buffer, "sample") or getattr(buffer, "buffer_num", rings) < rings:
            raise TypeError(
                f"Each policy needs a buffer of its own: pass policy.make_buffer({self.env_num})."
            )
        self._rollout.recorder.buffer = buffer

    @property
    def hooks(self) -> object:
        return self._rollout.hooks.hooks

    @hooks.setter
    def hooks(self, hooks: object) -> None:
        self._rollout.hooks = self._rollout.recorder.hooks = Hooks(hooks)

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool | Collection[str] = False,
    ) -> AgentStats:
        """Collect `n_step` env steps or `n_episode` episodes, shared equally among the envs.

        In a turn-based env a step is one move. `random` is True, or the ids of the policies that
        are to act at random. If this raises, the next call cuts the open episodes.
        """
        count, in_episodes = check_request(n_step, n_episode)
        if in_episodes:
            quotas = episode_shares(count, self.env_num).tolist()
        else:
            quotas = [-(-count // self.env_num)] * self.env_num
        if isinstance(random, str):
            raise TypeError(f"random must be True or a list of ids: write [{random!r}].")
        rollout = self._rollout
        at_random = rollout.store.members if random is True else random or ()
        stats = rollout.run(quotas, in_episodes, self.exploration_noise, at_random)
        self.inputs.moved(stats.n_collected_steps)
        self.collect_step += stats.n_collected_steps
        self.collect_episode += stats.n_collected_episodes
        self.collect_time += stats.collect_time
        if rollout.hooks.on_sample_end is not None:
            rollout.hooks.on_sample_end(stats)
        return stats

    def seat(self, mapping: PolicyMapping, at_random: Collection[Hashable] = ()) -> None:
        """Start anew with a mapping of this collector's own, in which some agents act at random."""
        self.reset_env()
        self._rollout.seat(mapping, at_random)

    def reset_env(self) -> None:
        """Break off the open episodes. The last stored transition of each becomes truncated."""
        for env in range(self.env_num):
            self._rollout.abandon(env)
        self._rollout.store.drop_retired()

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        """Empty every policy's buffer. Open episodes go on."""
        if self.buffer is not None:
            self.buffer.reset(keep_statistics=keep_statistics)

    def reset_stat(self) -> None:
        """Zero the totals `collect_step`, `collect_episode` and `collect_time`."""
        self.collect_step = self.collect_episode = 0
        self.collect_time = 0.0

    def _save_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TOTALS} | self._rollout.pack()

    def _load_state(self, tree: dict[str, Any]) -> None:
        self.inputs.moved()
        reasons = self._rollout.unpack(tree, self.is_resizing)
        vars(self).update({name: tree[name] for name in _TOTALS})
        if reasons:
            warn_inexact(reasons)


def _fitted(policy: object, envs: GameEnvs) -> MultiAgentPolicy:
    """The set that `policy` is or evaluates, which must have been built for these envs."""
    policies = policy.policies if isinstance(policy, Evaluators) else policy
    if not isinstance(policies, MultiAgentPolicy):
        raise TypeError(
            f"The env has many agents, but the policy is a {type(policy).__name__}. Put it in a "
            "MultiAgentPolicy."
        )
    observations, actions = envs.single_observation_space, envs.single_action_space
    own = list(policies.agents), policies.observation_space, policies.action_space
    if own != (actions.agents, observations, actions):
        raise ValueError(
            f"The policies were built for the agents {own[0]} with {own[1]} and {own[2]}, but the "
            f"env has {actions.agents} with {observations} and {actions}."
        )
    return policies
