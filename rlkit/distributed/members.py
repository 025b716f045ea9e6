"""Keeps each worker's set of policies like the learner's, member by member.

With `max_policies_in_memory`, learner and worker each have their own members on disk. Those in
the learner's memory send their weights with each order. Any other change sends the whole member.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from rlkit.distributed import weights
from rlkit.distributed.jobs import Job
from rlkit.distributed.pool import WorkerPool
from rlkit.distributed.replica import Noise, PolicyReplica
from rlkit.distributed.shipping import pack_code
from rlkit.distributed.worker import RolloutWorker
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.matchmaking import PolicyMapping
from rlkit.multiagent.members import Member
from rlkit.nn.normalizer import Normalizer
from rlkit.policy import BasePolicy
from rlkit.process.shipping import Packed
from rlkit.utils import RunningMeanStd

Statistics = dict[str, list[RunningMeanStd]]


class SetWeights(NamedTuple):
    training: bool
    members: dict[str, weights.Weights]


class _Version(NamedTuple):
    """Differs when a member's weights alone would not bring a worker up to date."""

    serial: int
    policy: BasePolicy | None
    state: list[object]

    def replaces(self, older: "_Version") -> bool:
        """Whether it is another policy or has other networks, and has not merely been on disk."""
        return self.serial != older.serial or (bool(self.policy) and self.policy is older.policy)


class SetSender:
    """The learner's end. `drop_fragments` discards those that replaced members are sampling."""

    def __init__(
        self,
        policies: MultiAgentPolicy,
        job: Job,
        pool: WorkerPool,
        drop_fragments: Callable[[], None],
    ) -> None:
        self._policies, self._store = policies, policies.roster
        self._job, self._pool, self._drop_fragments = job, pool, drop_fragments
        self._sent: dict[str, _Version] = {}
        self._revision: int | None = None
        empty = MultiAgentPolicy(
            {},
            observation_space=policies.observation_space,
            action_space=policies.action_space,
            max_policies_in_memory=policies.max_policies_in_memory,
            seed=policies.seed,
        )
        empty.input_transforms = policies.input_transforms
        self._empty = pack_code((empty, job), "the policies")[0]

    def copy(self) -> Packed[tuple[MultiAgentPolicy, Job]]:
        """An empty set, which `renew` fills."""
        return self._empty

    def renew(self) -> bool:
        """Send each changed member in a call of its own, so that few are in memory at once."""
        self._pool.setup["apply"] = lambda: self._delivery(self._store.serials)
        for policy_id in self._store.serials:
            sent, version = self._sent.get(policy_id), self._version(policy_id)
            if sent != version:
                if sent and version.replaces(sent):
                    self._drop_fragments()
                self._pool.call("apply", *self._delivery([policy_id]))
                self._sent[policy_id] = self._version(policy_id)
        if self._revision != self._store.revision:
            self._pool.call("apply", *self._delivery([]))
            self._revision = self._store.revision
            self._sent = {name: self._sent[name] for name in self._store.serials}
        return False

    def pack(self) -> SetWeights:
        present, ids = self._store.present(), self._store.serials
        members = {n: weights.pack(p, self._job.unneeded) for n, p in present.items() if n in ids}
        return SetWeights(self._policies.training, members)

    def add_statistics(self, statistics: Statistics) -> None:
        for policy_id, each in statistics.items():
            if policy_id in self._store.serials:
                weights.add_pending(self._store.get(policy_id), each)

    def _version(self, policy_id: str) -> _Version:
        member, serial = self._store.members[policy_id], self._store.serials[policy_id]
        if member.policy is None:
            return _Version(serial, None, [member.stored, dict(member.assigned)])
        return _Version(serial, member.policy, weights.layout(member.policy))

    def _delivery(self, ids: Iterable[str]) -> tuple[object, None]:
        """The arguments of a worker's `apply` that give it these members, and say who plays."""
        # Pickling would ask the workers for their wrappers' state, and one may be restarting.
        transforms = self._policies.input_transforms
        source, transforms.source = transforms.source, None
        try:
            members = {name: self._store.members[name].on_cpu() for name in ids}
            rules = self._store.membership(), self._policies.matchmaker.mappings
            return pack_code(partial(_receive, members, *rules), "the policies")[0], None
        finally:
            transforms.source = source


class SetReplica:
    """A worker's end. It holds what is the worker's own, while members come and go."""

    def __init__(
        self, policies: MultiAgentPolicy, unneeded: weights.Kinds, seed_for: Callable[..., int]
    ) -> None:
        self._policies, self._store = policies, policies.roster
        self._unneeded, self._seed_for = unneeded, seed_for
        self._present: dict[str, PolicyReplica] = {}
        self._noise: Noise = {}
        self._normalizers: dict[str, list[Normalizer]] = {}
        """Of each member that has been in memory during this fragment."""
        self._seeds = 0, 0
        self._seeded: set[str] = set()
        self._store.on_arrival = self._adopt

    def receive(self, members: dict[str, Member], membership: dict[str, Any]) -> None:
        store, ids = self._store, membership["serials"]
        for name in [name for name in store.members if name in members or name not in ids]:
            store.drop(name)
            self._normalizers.pop(name, None)
        self._release()
        paths = {_path(name) for name in ids}
        self._noise = {k: v for k, v in self._noise.items() if ".".join(k.split(".")[:2]) in paths}
        for name, member in members.items():
            store.put(name, member)
        store.set_membership(membership)

    def load(self, present: SetWeights) -> bool:
        if self._policies.training != present.training:
            self._policies.train(present.training)
        # A successor's set may be newer than the order.
        for name in [name for name in present.members if name in self._store.members]:
            self._store.get(name)
            self._present[name].load(present.members[name])
        return True

    def seed_generators(self, seed: int, fragment: int) -> None:
        self._seeds, self._seeded = (seed, fragment), set(self._present)
        for replica in self._present.values():
            replica.seed_generators(seed, fragment)

    def take_statistics(self) -> Statistics:
        taken = {
            name: [each.take_pending() for each in normalizers]
            for name, normalizers in self._normalizers.items()
            if any(each.waiting() for each in normalizers)
        }
        self._normalizers = {name: self._normalizers[name] for name in self._present}
        return taken

    def noise(self) -> Noise:
        for replica in self._present.values():
            self._noise |= replica.noise()
        return self._noise

    def set_noise(self, noise: Noise) -> None:
        self._noise = dict(noise)
        for replica in self._present.values():
            replica.set_noise(noise)

    def _adopt(self, name: str, policy: BasePolicy) -> None:
        """A member has come into memory, from the learner or from this worker's disk."""
        self._release()
        replica = PolicyReplica(policy, self._unneeded, self._seed_for, _path(name))
        replica.set_noise(self._noise)
        if name not in self._seeded:
            self._seeded.add(name)
            replica.seed_generators(*self._seeds)
        # Rows are handed on as they are: merged in parts, they would round by the order of use.
        normalizers = weights.normalizers_in(policy)
        for new, old in zip(normalizers, self._normalizers.get(name, ()), strict=False):
            new.recorded, new.pending = old.recorded, old.pending
        self._present[name], self._normalizers[name] = replica, normalizers

    def _release(self) -> None:
        """Keep only the noise of the members that have left memory."""
        for name in self._present.keys() - self._store.recent.keys():
            self._noise |= self._present.pop(name).noise()


def _receive(
    members: dict[str, Member],
    membership: dict[str, Any],
    mappings: dict[str, PolicyMapping | None],
    worker: RolloutWorker,
) -> None:
    assert isinstance(worker.replica, SetReplica)
    worker.replica.receive(members, membership)
    worker.policy.matchmaker.mappings = mappings


def _path(policy_id: str) -> str:
    """Where a member is among a set's modules. It names and seeds the member's noise."""
    return f"roster.[{policy_id}]"
