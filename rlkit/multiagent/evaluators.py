"""Watching a set of policies without changing it."""

from typing import TYPE_CHECKING, Any

from rlkit.seeding import stream

if TYPE_CHECKING:
    from rlkit.multiagent.policy import MultiAgentPolicy


class Evaluators:
    """Stands in for a set in a collector: the live weights, its own noise, and no effects."""

    def __init__(self, policies: "MultiAgentPolicy", deterministic: bool, seed: int) -> None:
        self.policies, self.deterministic = policies, deterministic
        self.reseed(seed)

    @property
    def input_transforms(self) -> Any:
        return self.policies.input_transforms

    def reseed(self, seed: int) -> None:
        self.rng = stream(seed, "seating")

    def get(self, policy_id: str) -> Any:
        roster = self.policies.roster
        policy, kept = roster.get(policy_id), roster.members[policy_id].evaluators
        if self.deterministic not in kept:
            kept[self.deterministic] = policy.evaluator(self.deterministic)
        # Seeded for each use, so that it makes no difference whether it was on disk meanwhile.
        kept[self.deterministic].reseed(int(self.rng.integers(2**31)))
        return kept[self.deterministic]
