"""The source of a run with many agents: one collector, and each policy at its own pace."""

from collections.abc import Mapping
from typing import Any

from rlkit.checks import check_count, check_optional_count
from rlkit.data import Mixture
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.buffers import PolicyBuffers
from rlkit.multiagent.store import PolicyStore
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

    def iterate(self, iteration: Iteration, datasets: Mapping[str, Mixture] | None = None) -> None:
        """A member that is in `datasets` learns from that mixture with its own buffer."""
        collector, policies = self.collector, self.collector.policy
        buffers, envs, store = collector.buffer, collector.env_num, policies.roster

        def update(name: str) -> None:
            mixture, own = (datasets or {}).get(name), buffers[name]
            iteration.update({name: own if mixture is None else mixture._replace(own=own)})

        steps_before, revision = iteration.steps, store.revision
        rollouts, replays = self._paces(store, buffers)
        steps = self.steps or envs * max(rollouts.values(), default=0) or ITERATION_STEPS
        left = -(-steps // envs)
        while left > 0:
            if revision != store.revision:  # A hook may change the set at any time.
                revision = store.revision
                rollouts, replays = self._paces(store, buffers)
            warming = frozenset(
                name
                for name, (starts, _) in replays.items()
                if buffers.written.get(name, 0) < starts and not store.peek(name, "gradient_steps")
            )
            due = [length - self.waited[name] for name, length in rollouts.items()]
            due += [self._until_due(buffers, name, *pace) for name, pace in replays.items()]
            # Workers hand over whole fragments, which may hold more than was asked for.
            taken = iteration.collect(collector, min([left, *due]) * envs, warming or False)
            rounds = -(-taken // envs)
            left -= rounds
            for name, length in rollouts.items():
                self.waited[name] += rounds
                if self.waited[name] >= length:
                    self.waited[name] = 0
                    if name in buffers and len(buffers[name]):
                        try:
                            update(name)
                        finally:
                            buffers[name].reset(keep_statistics=True)
            for name, (starts, every) in replays.items():
                self.spent[name] = max(self.spent.get(name, 0), starts)
                while buffers.written.get(name, 0) - self.spent[name] >= every:
                    self.spent[name] += every
                    update(name)
        policies.matchmaker.advance_self_play(
            iteration.samples, steps_before, iteration.steps, policies.seed
        )

    def forget_buffer(self) -> None:
        self.collector.buffer.forget()
        self.spent.clear()

    def _paces(
        self, store: PolicyStore, buffers: PolicyBuffers
    ) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
        """By id: `rollout_steps` of the on-policy members; the others' start and interval."""
        buffers.follow()
        rollouts, replays = {}, {}
        for name in store.trained:
            if store.peek(name, "on_policy"):
                rollouts[name] = store.peek(name, "rollout_steps", 128)
            else:
                replays[name] = (
                    check_count("learning_starts", store.peek(name, "learning_starts", 0), 0),
                    check_count("train_every", store.peek(name, "train_every", 1)),
                )
        self.waited = {n: min(self.waited.get(n, 0), length - 1) for n, length in rollouts.items()}
        self.spent = {name: count for name, count in self.spent.items() if name in buffers}
        return rollouts, replays

    def _until_due(self, buffers: PolicyBuffers, name: str, starts: int, every: int) -> int:
        """Steps of each env that will not overshoot the next update, even if all agents act."""
        written = buffers.written.get(name, 0)
        due = starts if written < starts else max(self.spent.get(name, 0), starts) + every
        return max(1, (due - written) // buffers.buffer_num)


def agent_source(policy: MultiAgentPolicy, collector: object, steps: int | None) -> Source:
    """The source that a Trainer of a set makes of its `collector` and `iteration_steps`."""
    if isinstance(collector, Source):
        return source_for(policy, collector, steps)
    if getattr(collector, "policy", None) is not policy:
        raise ValueError("Trainer needs a MultiAgentCollector that acts with the given policies.")
    if getattr(collector, "buffer", None) is None:
        advice = "Give it policy.make_buffer(num_envs)."
        raise ValueError(f"The collector has no buffers to learn from. {advice}")
    return Agents(collector, steps)
