"""The learner's end of keeping each worker's copy of the policy up to date.

A worker is sent a whole policy once, and then its weights with each order. Of a set, learner and
worker may each have their own members on disk. Only those in the learner's memory send weights,
and any other change sends the whole member.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rlkit.distributed import weights
from rlkit.distributed.jobs import Job
from rlkit.distributed.pool import WorkerPool
from rlkit.distributed.shipping import pack_code
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.members import policy_on_cpu
from rlkit.policy import BasePolicy
from rlkit.utils import RunningMeanStd


class PolicySender:
    def __init__(self, policy: BasePolicy, job: Job, pool: WorkerPool) -> None:
        self._policy, self._job, self._pool = policy, job, pool
        self._send_copy()

    def pack(self) -> weights.Weights:
        """What each order carries. If that is not enough, the workers first get a new copy."""
        if weights.layout(self._policy) != self._layout:
            self._policy.refresh()
            self._send_copy()
        return weights.pack(self._policy, self._job.unneeded)

    def add_statistics(self, statistics: list[RunningMeanStd]) -> None:
        weights.add_pending(self._policy, statistics)

    def _send_copy(self) -> None:
        packed = pack_code((policy_on_cpu(self._policy), self._job), "the policy")[0]
        self._pool.take_fragments()  # They are of no use to other networks.
        self._pool.configure("join", packed)
        self._layout = weights.layout(self._policy)


class _Version(NamedTuple):
    """Differs when a member's weights alone would not bring a worker up to date."""

    serial: int
    policy: BasePolicy | None
    state: list[object]

    def replaces(self, older: "_Version") -> bool:
        """Whether it is another policy or has other networks, and has not merely been on disk."""
        return self.serial != older.serial or (bool(self.policy) and self.policy is older.policy)


class SetSender:
    """Sends an empty set, and then each member by itself, so that few are in memory at once."""

    def __init__(self, policies: MultiAgentPolicy, job: Job, pool: WorkerPool) -> None:
        self._policies, self._store, self._job, self._pool = policies, policies.roster, job, pool
        self._sent: dict[str, _Version] = {}
        self._revision: int | None = None
        spaces, limit = policies.matchmaker.spaces, policies.max_policies_in_memory
        empty = MultiAgentPolicy({}, **spaces, max_policies_in_memory=limit, seed=policies.seed)
        empty.input_transforms = policies.input_transforms
        pool.configure("join", pack_code((empty, job), "the policies")[0])
        pool.setup["receive"] = lambda: self._delivery(self._store.serials)
        self.pack()

    def pack(self) -> weights.SetWeights:
        """What each order carries, after the workers have been sent all other changes."""
        ids = self._store.serials
        for policy_id in ids:
            sent, version = self._sent.get(policy_id), self._version(policy_id)
            if sent != version:
                if sent and version.replaces(sent):
                    self._pool.take_fragments()  # They are of no use to another policy.
                self._pool.call("receive", self._delivery([policy_id]))
                self._sent[policy_id] = self._version(policy_id)
        if self._revision != self._store.revision:
            self._pool.call("receive", self._delivery([]))
            self._revision = self._store.revision
            self._sent = {name: self._sent[name] for name in ids}
        present = self._store.present().items()
        members = {n: weights.pack(policy, self._job.unneeded) for n, policy in present if n in ids}
        return self._policies.training, members

    def add_statistics(self, statistics: dict[str, list[RunningMeanStd]]) -> None:
        for policy_id, each in statistics.items():
            if policy_id in self._store.serials:
                weights.add_pending(self._store.get(policy_id), each)

    def _version(self, policy_id: str) -> _Version:
        member, serial = self._store.members[policy_id], self._store.serials[policy_id]
        if member.policy is None:
            return _Version(serial, None, [member.stored, dict(member.assigned)])
        return _Version(serial, member.policy, weights.layout(member.policy))

    def _delivery(self, ids: Iterable[str]) -> object:
        """The packed arguments of `SetReplica.receive`: these members, and who plays and learns."""
        # Pickling would ask the workers for their wrappers' state, and one may be restarting.
        transforms = self._policies.input_transforms
        source, transforms.source = transforms.source, None
        try:
            members = {name: self._store.members[name].on_cpu() for name in ids}
            rules = self._store.membership(), self._policies.matchmaker.mappings
            return pack_code((members, *rules), "the policies")[0]
        finally:
            transforms.source = source
