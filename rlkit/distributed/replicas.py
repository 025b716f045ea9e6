"""A worker's copy of the policy: it takes the learner's weights, and keeps its own noise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlkit.distributed import user_state, weights
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.members import Member
from rlkit.nn.normalizer import Normalizer
from rlkit.policy import BasePolicy
from rlkit.seeding import stream
from rlkit.utils import RunningMeanStd


class Noise:
    """Keeps the generators of a worker's policies, which outlast any one copy of a policy.

    `seed_for(*purpose)` gives this worker's seeds.
    """

    def __init__(self, seed_for: Callable[..., int]) -> None:
        self._seed_for = seed_for
        self.states: dict[str, list[Any]] = {}
        """Of each policy's three generators, by its path among the modules."""

    def save(self, policy: nn.Module, path: str = "") -> None:
        for name, each in weights.named_policies(policy, path).items():
            generators = each.acting_noise, each.learning_noise
            self.states[name] = [each.rng, *(one.get_state().numpy() for one in generators)]

    def load(self, policy: nn.Module, path: str = "") -> None:
        """A policy that has none saved gets generators that no other worker's copy has."""
        for name, each in weights.named_policies(policy, path).items():
            if name in self.states:
                each.rng, acting, learning = self.states[name]
                each.acting_noise.set_state(torch.from_numpy(acting.copy()))
                each.learning_noise.set_state(torch.from_numpy(learning.copy()))
            else:
                each.rng = stream(self._seed_for("policy", name), "policy")
                each.acting_noise.manual_seed(self._seed_for("acting", name))
                each.learning_noise.manual_seed(self._seed_for("learning", name))


class PolicyReplica:
    def __init__(self, policy: BasePolicy, unneeded: weights.Kinds) -> None:
        self.policy, self._unneeded = policy, unneeded
        self._objects: user_state.Pickles = {}
        self.take_statistics()  # those that came with the copy are the learner's to count

    def load(self, present: weights.Weights) -> bool:
        """Take the learner's state. False if it has only a digest, and that does not match."""
        if is_loaded := weights.unpack(present, self.policy, self._unneeded):
            user_state.unpack(present.objects, self._objects, self.policy)
            self._objects = present.objects
        return is_loaded

    def seed_generators(self, seed: int, fragment: int) -> None:
        user_state.seed_generators(self.policy, "", seed, fragment)

    def take_statistics(self) -> list[RunningMeanStd]:
        """Those of the observations since the last call."""
        return [each.take_pending() for each in weights.normalizers_in(self.policy)]


class SetReplica:
    """Has a `PolicyReplica` for each member in memory, and does for all what that does for one."""

    def __init__(self, policies: MultiAgentPolicy, unneeded: weights.Kinds, noise: Noise) -> None:
        self._policies, self._store = policies, policies.roster
        self._unneeded, self._noise = unneeded, noise
        self._present: dict[str, PolicyReplica] = {}
        self._normalizers: dict[str, list[Normalizer]] = {}
        """Of each member that has been in memory during this fragment."""
        self._seeding = 0, 0
        self._seeded: set[str] = set()
        self._store.on_arrival = self._adopt

    def receive(
        self, members: dict[str, Member], membership: dict[str, Any], mappings: dict[str, Any]
    ) -> None:
        store, ids = self._store, membership["serials"]
        for name in [name for name in store.members if name in members or name not in ids]:
            store.drop(name)
            self._normalizers.pop(name, None)
        self._release()
        paths = {_path(name) for name in ids}
        states = self._noise.states.items()
        self._noise.states = {k: v for k, v in states if ".".join(k.split(".")[:2]) in paths}
        for name, member in members.items():
            store.put(name, member)
        store.set_membership(membership)
        self._policies.matchmaker.mappings = mappings

    def load(self, present: weights.SetWeights) -> bool:
        training, members = present
        if self._policies.training != training:
            self._policies.train(training)
        # A successor's set may be newer than the order.
        for name in [name for name in members if name in self._store.members]:
            self._store.get(name)
            self._present[name].load(members[name])
        return True

    def seed_generators(self, seed: int, fragment: int) -> None:
        self._seeding, self._seeded = (seed, fragment), set(self._present)
        user_state.seed_generators(self._policies, "", seed, fragment)

    def take_statistics(self) -> dict[str, list[RunningMeanStd]]:
        taken = {
            name: [each.take_pending() for each in normalizers]
            for name, normalizers in self._normalizers.items()
            if any(each.waiting() for each in normalizers)
        }
        self._normalizers = {name: self._normalizers[name] for name in self._present}
        return taken

    def _adopt(self, name: str, policy: BasePolicy) -> None:
        """A member has come into memory, from the learner or from this worker's disk."""
        self._release()
        self._present[name] = PolicyReplica(policy, self._unneeded)
        self._noise.load(policy, _path(name))
        if name not in self._seeded:
            self._seeded.add(name)
            user_state.seed_generators(policy, _path(name), *self._seeding)
        # Rows are handed on as they are: merged in parts, they would round by the order of use.
        normalizers = weights.normalizers_in(policy)
        for new, old in zip(normalizers, self._normalizers.get(name, ()), strict=False):
            new.recorded, new.pending = old.recorded, old.pending
        self._normalizers[name] = normalizers

    def _release(self) -> None:
        """Keep only the noise of the members that have left memory."""
        for name in self._present.keys() - self._store.recent.keys():
            self._noise.save(self._present.pop(name).policy, _path(name))


def _path(policy_id: str) -> str:
    """Where a member is among a set's modules. It names and seeds the member's noise."""
    return f"roster.[{policy_id}]"
