"""Workers for envs with many agents, whose rows go to one buffer for each policy."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rlkit.data.buffers import windows
from rlkit.distributed import jobs
from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.jobs import Place
from rlkit.distributed.senders import SetSender
from rlkit.distributed.workers import RolloutWorkers
from rlkit.env import BaseVectorEnv
from rlkit.multiagent import MultiAgentCollector, MultiAgentPolicy
from rlkit.spaces import Columns

Amount = tuple[tuple[int, bool], bool | Collection[str]]
"""Steps of each env and whether they count agents' moves; and who acts at random."""


class Tape:
    """Takes the place of the policies' buffers, and notes what is written to them and cut."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.events: list[tuple[str, dict[str, Columns] | None, np.ndarray]] = []
        self._open: set[tuple[str, int]] = set()
        """The rings of each policy whose latest row is on this tape, and not cut off."""

    def write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None:
        if windows.has_window(rows):
            keys = [(policy_id, ring) for ring in rings.tolist()]
            rows = windows.compacted(rows, np.array([key in self._open for key in keys]))
            self._open.update(keys)
        self.events.append((policy_id, jobs.numbered_for_the_run(rows, self.place), rings))

    def cut(self, policy_id: str, rings: np.ndarray) -> None:
        self._open.difference_update((policy_id, ring) for ring in rings.tolist())
        self.events.append((policy_id, None, rings))


class AgentTransitions(jobs.Job):
    """Sends the tape of so many steps of each env: env steps or, if asked, agents' moves."""

    def make_collector(self, policy: MultiAgentPolicy, envs: BaseVectorEnv, seed: int) -> object:
        return MultiAgentCollector(policy, envs, seed=seed, **self.options)

    def run(self, collector: MultiAgentCollector, place: Place, amount: Amount) -> jobs.Outcome:
        (steps, by_agents), random = amount
        collector.buffer = tape = Tape(place)
        envs, parts, done = collector.env_num, [], 0
        while done < steps * envs:
            parts.append(collector.collect(envs if by_agents else steps * envs, random=random))
            done += parts[-1].n_agent_steps if by_agents else steps * envs
        return jobs.joined([*parts]), None, tape.events


class AgentCollector(WorkerCollector):
    """Takes the place of a `MultiAgentCollector`.

    `fragment_steps` holds while only off-policy members learn; with `by_agents` it counts the
    moves of all agents of an env. An on-policy member needs just the steps that are asked for.
    """

    _job_class, _sender_class = AgentTransitions, SetSender

    def __init__(
        self, policy: MultiAgentPolicy, workers: RolloutWorkers, by_agents: bool, **options: Any
    ) -> None:
        for name in ("worker_priorities", "exploration_spread"):
            if options.pop(name, None):
                raise ValueError(f"{name} is for one agent, and has no effect with many.")
        self.by_agents = by_agents
        super().__init__(policy, workers, **options)

    def _prepare_for_lag(self) -> None:
        if rolling := self._on_policy():
            raise ValueError(
                f"The policy {rolling[0]!r} is on-policy, and with many agents only off-policy "
                "ones can learn from fragments sampled in the background. Leave background off."
            )

    def _on_policy(self) -> list[str]:
        store = self.policy.roster
        return [name for name in store.trained if store.members[name].cls.on_policy]

    def _steps_per_env(self, n_step: int) -> Any:
        if self.fragment_steps is None or self._on_policy():
            return -(-n_step // self.env_num), False
        return self.fragment_steps, self.by_agents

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
