"""The collector for PettingZoo envs."""

import copy
import warnings
from collections.abc import Collection, Iterable
from time import perf_counter
from typing import Any

import numpy as np

from rlkit.checks import check_count
from rlkit.data.collect.info_metrics import pad_success
from rlkit.data.collect.inputs import CollectorInputs
from rlkit.data.collect.options import CollectOptions
from rlkit.env.agents import has_agents
from rlkit.env.backends.facade import as_vector_env
from rlkit.env.backends.hosted import HostedVectorEnv
from rlkit.env.successors import take_over
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.multiagent.evaluators import Evaluators
from rlkit.multiagent.games import Game
from rlkit.multiagent.policy import MultiAgentPolicy
from rlkit.multiagent.rollout import Arena
from rlkit.multiagent.stats import AgentStats
from rlkit.seeding import stream

_TOTALS = ("collect_step", "collect_episode", "collect_time")


class MultiAgentCollector:
    """Steps PettingZoo envs, with one forward pass per policy per step.

    Each agent of each env has its own stream of transitions: from one of its observations to its
    next, with all that it earned between them. The arguments are those of `Collector`.

    Args:
        policy: A `MultiAgentPolicy`, or its `evaluator()`.
        env: A PettingZoo env, parallel or turn-based, or `make_envs` of a function that makes one.
        buffer: `policy.make_buffer(num_envs)`. With None, only statistics are kept.
    """

    is_resizing = False
    """As for a `Collector`."""

    def __init__(
        self,
        policy: Any,
        env: Any,
        buffer: Any = None,
        *,
        exploration_noise: bool = False,
        seed: int | None = None,
        clip_rewards: str | tuple[float, float] | None = None,
        horizon: int | None = None,
        extra_columns: Iterable[str] = (),
        info_metrics: Iterable[str] = (),
        hooks: Any = None,
        **unsupported: Any,
    ) -> None:
        for name, value in unsupported.items():
            if value or name not in ("preprocess_fn", "soft_horizon", "whole_episodes"):
                raise TypeError(f"A collector of many agents has no option {name}. Leave it out.")
        envs = as_vector_env(env)
        if not has_agents(envs) or not isinstance(envs, HostedVectorEnv):
            raise TypeError(
                f"env is {env!r}. Pass a PettingZoo env, or make_envs of a function that makes "
                "one. Put any wrappers around each env, not around the vector env."
            )
        if envs.is_async:
            raise TypeError("Envs with many agents step together. Leave wait_num and timeout out.")
        self._env = env
        self.inputs = CollectorInputs(policy, envs, None, None)
        self.env_num = len(envs)
        self.exploration_noise = exploration_noise
        # Drawing from copies leaves the user's own samples of the spaces as they were.
        seeds = [copy.deepcopy(space.np_random).integers(2**63) for space in envs.action_space]
        rngs = [stream(int(each), "agents", seed or 0) for each in seeds]
        rngs.append(stream(int(seeds[0]), "random actions of agents", seed or 0))
        options = CollectOptions(clip_rewards, horizon, False, False, extra_columns, info_metrics)
        self._arena = Arena(envs, options, rngs)
        self._stale: list[int] = []
        self.policy, self.buffer, self.hooks = policy, buffer, hooks
        self.reset_stat()

    @property
    def env(self) -> Any:
        return self._env

    @property
    def policy(self) -> Any:
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if not isinstance(policy, MultiAgentPolicy | Evaluators):
            raise TypeError(
                f"The env has many agents, but the policy is a {type(policy).__name__}. Put it in "
                "a MultiAgentPolicy."
            )
        policies = policy.policies if isinstance(policy, Evaluators) else policy
        envs = self._arena.envs
        own = list(policies.agents), policies.observation_space, policies.action_space
        if own != (self._arena.agents, envs.single_observation_space, envs.single_action_space):
            raise ValueError(
                f"The policies were built for the agents {own[0]} with {own[1]} and {own[2]}, but "
                f"the env has {self._arena.agents} with {envs.single_observation_space} and "
                f"{envs.single_action_space}."
            )
        self._policy = policy
        self._arena.use(policy)
        policies._collectors.add(self)

    @property
    def buffer(self) -> Any:
        return self._arena.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        rings = self.env_num * len(self._arena.agents)
        if buffer is not None and (
            hasattr(buffer, "sample") or getattr(buffer, "buffer_num", rings) < rings
        ):
            raise TypeError(
                f"Each policy needs a buffer of its own: pass policy.make_buffer({self.env_num})."
            )
        self._arena.recorder.buffer = buffer

    @property
    def info_metrics(self) -> tuple[str, ...]:
        return self._arena.options.info_metrics

    @property
    def hooks(self) -> Any:
        return self._arena.hooks.hooks

    @hooks.setter
    def hooks(self, hooks: Any) -> None:
        self._arena.hooks.bind(hooks)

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
        if (n_step is None) == (n_episode is None):
            raise TypeError("Give exactly one of n_step and n_episode.")
        if n_step is None:
            whole, rest = divmod(check_count("n_episode", n_episode), self.env_num)
            quotas = [whole + (env < rest) for env in range(self.env_num)]
        else:
            quotas = [-(-check_count("n_step", n_step) // self.env_num)] * self.env_num
        started, arena = perf_counter(), self._arena
        arena.clear_tally()
        arena.exploration_noise = self.exploration_noise
        arena.random = arena.policies.roster.members if random is True else random or ()
        try:
            while self._stale:
                arena.abandon(self._stale.pop())
            self._run(quotas, n_step is None)
            for game in arena.games:
                if game is not None and game.held:
                    arena.recorder.release(game)
        except BaseException:
            # The envs may have moved without the collector seeing where to.
            self._stale = list(range(self.env_num))
            raise
        arena.policies.drop_retired()
        finished = len(arena.lens)
        pad_success(arena.metrics, finished)
        episodes = ([np.array(arena.returns)], [np.array(arena.lens)]) if finished else ((), ())
        seconds = perf_counter() - started
        stats = AgentStats(
            arena.steps,
            finished,
            seconds,
            *episodes,
            arena.metrics,
            n_agent_steps=arena.agent_steps,
        )
        self.inputs.moved(arena.steps)
        self.collect_step += arena.steps
        self.collect_episode += finished
        self.collect_time += seconds
        if arena.hooks.on_sample_end is not None:
            arena.hooks.on_sample_end(stats)
        return stats

    def seat(self, mapping: dict[Any, str], at_random: Collection[Any] = ()) -> None:
        """Start anew with a mapping of this collector's own, in which some agents act at random."""
        self.reset_env()
        self._arena.seat(mapping, at_random)

    def reset_env(self) -> None:
        """Break off the open episodes. The last stored transition of each becomes truncated."""
        for env in range(self.env_num):
            self._arena.abandon(env)
        self._arena.policies.drop_retired()

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        """Empty every policy's buffer. Open episodes go on."""
        if self.buffer is not None:
            self.buffer.reset(keep_statistics=keep_statistics)

    def reset_stat(self) -> None:
        """Zero the totals `collect_step`, `collect_episode` and `collect_time`."""
        self.collect_step = 0
        self.collect_episode = 0
        self.collect_time = 0.0

    def playing(self) -> set[str]:
        """The ids of the policies that have a seat in an open episode."""
        games = [game for game in self._arena.games if game is not None]
        return {policy_id for game in games for policy_id in game.episode.policies.values()}

    def _run(self, quotas: list[int], in_episodes: bool) -> None:
        arena = self._arena
        while envs := [env for env, left in enumerate(quotas) if left]:
            if arena.policies.max_policies_in_memory is not None:
                envs = self._fitting(envs, arena.policies.max_policies_in_memory)
            ended = arena.step(envs)
            for env in ended if in_episodes else envs:
                quotas[env] -= 1

    def _fitting(self, envs: list[int], limit: int) -> list[int]:
        """The first env, and those that can step with it without a policy leaving memory.

        The others wait, so policies are exchanged about once an episode instead of every step.
        """
        arena = self._arena
        chosen: list[int] = []
        needed: set[str] = set()
        arena.follow()
        if idle := [env for env in envs if arena.games[env] is None]:
            arena.begin(idle)
        for env in envs:
            game: Any = arena.games[env]
            joined = needed.union(game.episode.policies.values())
            if not chosen or len(joined) <= max(limit, len(needed)):
                needed = joined
                chosen.append(env)
        return chosen

    def _save_state(self) -> dict[str, Any]:
        arena = self._arena
        return {
            **{name: getattr(self, name) for name in _TOTALS},
            "envs": arena.envs._snapshot(),
            "games": [game and game.pack() for game in arena.games],
            "rngs": [*arena.rngs, arena.action_rng],
            "started": arena.started,
            "stale": self._stale,
        }

    def _load_resized(self, tree: dict[str, Any]) -> None:
        """Take what outlasts episodes. No game is open, so all envs start anew."""
        arena = self._arena
        *rngs, arena.action_rng = tree["rngs"]
        take_over(arena.envs, tree["envs"], int(arena.action_rng.integers(2**63)))
        arena.rngs = [*rngs, *arena.rngs[len(rngs) :]][: self.env_num]
        arena.games = [None] * self.env_num
        arena.started, arena.revision = tree["started"], -1
        for name in _TOTALS:
            setattr(self, name, tree[name])

    def _load_state(self, tree: dict[str, Any]) -> None:
        arena = self._arena
        self.inputs.moved()
        if self.is_resizing:
            self._load_resized(tree)
            return
        if len(tree["games"]) != self.env_num:
            raise CheckpointError(f"it had {len(tree['games'])} envs, not {self.env_num}")
        *rngs, action_rng = tree["rngs"]
        pairs = zip(tree["games"], rngs, strict=True)
        games = [game and Game.unpack(game, rng) for game, rng in pairs]
        reasons = arena.envs._restore(tree["envs"])
        arena.games, arena.rngs, arena.action_rng = games, rngs, action_rng
        arena.started, arena.revision = tree["started"], -1
        for name in _TOTALS:
            setattr(self, name, tree[name])
        # The cut waits for the next `collect`, as the buffers may be restored later.
        self._stale = sorted({*tree["stale"], *reasons})
        if reasons:
            env, reason = next(iter(reasons.items()))
            warnings.warn(
                f"The resume is inexact: the episodes of envs {sorted(reasons)} start anew. "
                f"Env {env} could not be restored, because {reason}.",
                InexactResumeWarning,
                stacklevel=2,
            )
