"""Workers for envs with many agents, whose rows go to one buffer for each policy."""

from functools import partial
from typing import Any

import numpy as np

from rlkit.distributed import jobs, weights
from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.fragments import Fragment, joined_fields
from rlkit.distributed.shipping import pack_code
from rlkit.distributed.worker import Place, RolloutWorker
from rlkit.multiagent.collector import MultiAgentCollector
from rlkit.multiagent.stats import AgentStats
from rlkit.spaces import Columns


class Tape:
    """Takes the place of the policies' buffers, and notes what is written to them and cut."""

    def __init__(self) -> None:
        self.events: list[tuple[str, dict[str, Columns] | None, np.ndarray]] = []

    def write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None:
        self.events.append((policy_id, rows, rings))

    def cut(self, policy_id: str, rings: np.ndarray) -> None:
        self.events.append((policy_id, None, rings))


class AgentTransitions(jobs.Transitions):
    """Sends the tape of so many steps of each env: env steps or, if asked, agents' moves."""

    def make_collector(self, policy: Any, envs: Any, place: Place, seed: int) -> Any:
        return MultiAgentCollector(policy, envs, Tape(), seed=seed, **self.options)

    def run(self, collector: Any, place: Place, amount: Any) -> jobs.Outcome:
        (steps, by_agents), random = amount
        envs, tape = collector.env_num, Tape()
        collector.buffer = tape
        parts = [collector.collect(envs if by_agents else steps * envs, random=random)]
        moves = parts[0].n_agent_steps
        while by_agents and moves < steps * envs:
            parts.append(collector.collect(envs, random=random))
            moves += parts[-1].n_agent_steps
        events = [
            (policy_id, rows and jobs.numbered_for_the_run(rows, place), rings)
            for policy_id, rows, rings in tape.events
        ]
        return _joined(parts, sum(each.collect_time for each in parts)), None, events


class AgentCollector(WorkerCollector):
    """Takes the place of a `MultiAgentCollector`.

    `fragment_steps` holds while only off-policy members learn; with `by_agents` it counts the
    moves of all agents of an env. An on-policy member needs just the steps that are asked for.
    """

    _job_class = AgentTransitions

    def __init__(self, policy: Any, workers: Any, by_agents: bool = False, **options: Any) -> None:
        if policy.max_policies_in_memory is not None:
            raise ValueError(
                "max_policies_in_memory cannot hold with workers, each of which keeps every policy "
                "in memory. Leave one of the two out."
            )
        for name in ("worker_priorities", "exploration_spread"):
            if options.get(name):
                raise ValueError(f"{name} is for one agent, and has no effect with many.")
        self.by_agents = by_agents
        self._revision: int | None = None
        super().__init__(policy, workers, **options)

    def _prepare_for_lag(self) -> None:
        if rolling := self._on_policy():
            raise ValueError(
                f"The policy {rolling[0]!r} is on-policy, and with many agents only off-policy "
                "ones can learn from fragments sampled in the background. Leave background off."
            )

    def _on_policy(self) -> list[str]:
        return [
            name
            for name in self.policy.policies_to_train
            if self.policy.roster.peek(name, "on_policy")
        ]

    def _steps_per_env(self, n_step: int) -> Any:
        if self.fragment_steps is None or self._on_policy():
            return -(-n_step // self.env_num), False
        return self.fragment_steps, self.by_agents

    def _weights(self) -> weights.Weights:
        policy, layout = self.policy, self._layout
        present = super()._weights()
        if self._revision != policy.revision or layout is not self._layout:
            if self.background:
                self._prepare_for_lag()
            store = policy.roster
            rules = policy.matchmaker.mappings, store.trained, store.serials, store.revision
            self.env.teach("apply", pack_code(partial(_follow, rules), "the mapping")[0], None)
            self._revision = policy.revision
        return present

    def _write(self, fragment: Fragment, first: int, count: int, goes_on: bool) -> None:
        buffers, agents = self.buffer, len(self.policy.agents)
        if not goes_on:
            for policy_id in buffers:
                buffers.cut(policy_id, np.arange(first * agents, (first + count) * agents))
        for policy_id, rows, rings in fragment.payload:
            if rows is None:
                buffers.cut(policy_id, rings + first * agents)
            else:
                buffers.write(policy_id, rows, rings + first * agents)

    def _join(self, parts: list[Any], seconds: float) -> AgentStats:
        return _joined(parts, seconds)


def _joined(parts: list[Any], seconds: float) -> AgentStats:
    moves = sum(stats.n_agent_steps for stats in parts)
    return AgentStats(*joined_fields(parts, seconds), n_agent_steps=moves)


def _follow(rules: tuple[Any, ...], worker: RolloutWorker) -> None:
    """Take a new mapping or trained set. The members stay, and so do their captured steps."""
    store = worker.policy.roster
    worker.policy.matchmaker.mappings, store.trained, store.serials, store.revision = rules
    worker.collector.policy = worker.policy
