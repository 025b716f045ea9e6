"""The source of a run with many agents: one collector, and each policy at its own pace."""

from typing import Any

from rlkit.checks import check_count, check_optional_count
from rlkit.multiagent import MultiAgentPolicy, SelfPlay
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.base import ITERATION_STEPS, Source, source_for


class Agents(Source):
    """An on-policy member updates every `rollout_steps` steps of each env, on all that it has.

    An off-policy one counts `learning_starts` and `train_every` in its own transitions, so it
    keeps the ratio of updates to data that it would have alone.
    """

    def __init__(self, collector: Any, steps: int | None = None) -> None:
        self.collector = collector
        self.steps = check_optional_count("iteration_steps", steps)
        self.waited: dict[str, int] = {}
        """On-policy: the steps of each env since the last update."""
        self.spent: dict[str, int] = {}
        """Off-policy: how many of its transitions have been warm-up or have earned an update."""

    @property
    def replays(self) -> bool:  # type: ignore[override]
        members = self.collector.policy.roster.members.values()
        return any(member.learns and not member.cls.on_policy for member in members)

    def iterate(self, iteration: Iteration) -> None:
        collector, policies = self.collector, iteration.policy
        buffers, envs = collector.buffer, collector.env_num
        steps_before, revision = iteration.steps, None
        left = None
        while left is None or left > 0:
            if revision != policies.revision:  # A hook may change the set at any time.
                revision = policies.revision
                rollouts, replays = self._paces(policies, buffers)
            if left is None:
                left = -(-(self.steps or envs * max(rollouts.values(), default=0)) // envs)
                left = left or -(-ITERATION_STEPS // envs)
            warming = frozenset(
                name
                for name, (starts, _) in replays.items()
                if buffers.written.get(name, 0) < starts
                and not policies.peek(name, "gradient_steps")
            )
            rounds = min(
                [
                    left,
                    *(length - self.waited[name] for name, length in rollouts.items()),
                    *(self._until_due(buffers, name, *pace) for name, pace in replays.items()),
                ]
            )
            # Workers hand over whole fragments, which may hold more than was asked for.
            rounds = -(-iteration.collect(collector, rounds * envs, warming or False) // envs)
            left -= rounds
            for name, length in rollouts.items():
                self.waited[name] += rounds
                if self.waited[name] >= length:
                    self.waited[name] = 0
                    if name in buffers and len(buffers[name]):
                        try:
                            iteration.update({name: buffers[name]})
                        finally:
                            buffers[name].reset(keep_statistics=True)
            for name, (starts, every) in replays.items():
                self.spent[name] = max(self.spent.get(name, 0), starts)
                while buffers.written.get(name, 0) - self.spent[name] >= every:
                    self.spent[name] += every
                    iteration.update({name: buffers[name]})
        if isinstance(mapping := policies.policy_mapping, SelfPlay):
            metrics = [stats.metrics for stats in iteration.samples]
            mapping.advance(policies, metrics, steps_before, iteration.steps)

    def forget_buffer(self) -> None:
        self.collector.buffer.forget()
        self.spent.clear()

    def _paces(
        self, policies: MultiAgentPolicy, buffers: Any
    ) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
        """By id: `rollout_steps` of the on-policy members; the others' start and interval."""
        buffers.follow()
        rollouts, replays = {}, {}
        for name in policies.policies_to_train:
            if policies.peek(name, "on_policy"):
                rollouts[name] = policies.peek(name, "rollout_steps", 128)
            else:
                replays[name] = (
                    check_count("learning_starts", policies.peek(name, "learning_starts", 0), 0),
                    check_count("train_every", policies.peek(name, "train_every", 1)),
                )
        self.waited = {
            name: min(self.waited.get(name, 0), length - 1) for name, length in rollouts.items()
        }
        self.spent = {name: count for name, count in self.spent.items() if name in buffers}
        return rollouts, replays

    def _until_due(self, buffers: Any, name: str, starts: int, every: int) -> int:
        """Steps of each env that will not overshoot the next update, even if all agents act."""
        written = buffers.written.get(name, 0)
        due = starts if written < starts else max(self.spent.get(name, 0), starts) + every
        return max(1, (due - written) // buffers.buffer_num)


def agent_source(policy: Any, collector: Any, iteration_steps: int | None) -> Source:
    if isinstance(collector, Source):
        return source_for(policy, collector, iteration_steps)
    if getattr(collector, "policy", None) is not policy:
        raise ValueError("Trainer needs a MultiAgentCollector that acts with the given policies.")
    if collector.buffer is None:
        raise ValueError(
            "The collector has no buffers to learn from. Give it policy.make_buffer(num_envs)."
        )
    return Agents(collector, iteration_steps)
