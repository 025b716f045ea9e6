"""Keeps each worker's copy of the policy like the learner's: the two ends of that link."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch

from rlkit.distributed import user_state, weights
from rlkit.distributed.shipping import pack_code
from rlkit.policy import BasePolicy
from rlkit.process.shipping import Packed
from rlkit.seeding import stream
from rlkit.utils import RunningMeanStd

Noise = dict[str, list[Any]]
"""The state of each policy's three generators, by the policy's path."""


class Sender(Protocol):
    """The learner's end."""

    def copy(self) -> Packed[Any]:
        """`(policy, job)`, for a new worker. It must not call the workers."""

    def renew(self) -> bool:
        """Whether the policy has changed so much that the workers need a new `copy`."""

    def pack(self) -> object:
        """What `Replica.load` takes."""

    def add_statistics(self, statistics: Any) -> None:
        """Count what `Replica.take_statistics` gave."""


class Replica(Protocol):
    """A worker's end."""

    def load(self, present: Any) -> bool:
        """Take the learner's state. False if it has only a digest, and that does not match."""

    def seed_generators(self, seed: int, fragment: int) -> None:
        """Seed those that the user's own modules hold."""

    def take_statistics(self) -> Any:
        """Those of the observations since the last call."""

    def noise(self) -> Noise: ...

    def set_noise(self, noise: Noise) -> None:
        """A policy that has none in `noise` gets generators that no other worker's copy has."""


class PolicySender:
    """Sends a whole policy once, with `job`, and then all its tensors but the `unneeded`."""

    def __init__(self, policy: BasePolicy, job: object, unneeded: weights.Kinds) -> None:
        self._policy, self._job, self._unneeded = policy, job, unneeded
        self._take_copy()

    def copy(self) -> Packed[Any]:
        return self._copy

    def renew(self) -> bool:
        if is_outdated := weights.layout(self._policy) != self._layout:
            self._policy.refresh()
            self._take_copy()
        return is_outdated

    def pack(self) -> weights.Weights:
        return weights.pack(self._policy, self._unneeded)

    def add_statistics(self, statistics: list[RunningMeanStd]) -> None:
        weights.add_pending(self._policy, statistics)

    def _take_copy(self) -> None:
        policy: Any = self._policy
        if policy.device.type != "cpu":
            policy = copy.deepcopy(policy)
            policy.device = "cpu"
        self._copy = pack_code((policy, self._job), "the policy")[0]
        self._layout = weights.layout(self._policy)


class PolicyReplica:
    """`seed_for(*purpose)` gives this worker's seeds. `path` is the policy's within a set."""

    def __init__(
        self,
        policy: BasePolicy,
        unneeded: weights.Kinds,
        seed_for: Callable[..., int],
        path: str = "",
    ) -> None:
        self.policy, self._unneeded, self._seed_for, self._path = policy, unneeded, seed_for, path
        self._objects: user_state.Pickles = {}
        self.take_statistics()  # those that came with the copy are the learner's to count

    def load(self, present: weights.Weights) -> bool:
        if is_loaded := weights.unpack(present, self.policy, self._unneeded):
            user_state.unpack(present.objects, self._objects, self.policy)
            self._objects = present.objects
        return is_loaded

    def seed_generators(self, seed: int, fragment: int) -> None:
        user_state.seed_generators(self.policy, self._path, seed, fragment)

    def take_statistics(self) -> list[RunningMeanStd]:
        return [each.take_pending() for each in weights.normalizers_in(self.policy)]

    def noise(self) -> Noise:
        noise = {}
        for name, each in weights.named_policies(self.policy, self._path).items():
            generators = each.acting_noise, each.learning_noise
            noise[name] = [each.rng, *(generator.get_state().numpy() for generator in generators)]
        return noise

    def set_noise(self, noise: Noise) -> None:
        for name, each in weights.named_policies(self.policy, self._path).items():
            if name in noise:
                each.rng, acting, learning = noise[name]
                each.acting_noise.set_state(torch.from_numpy(acting.copy()))
                each.learning_noise.set_state(torch.from_numpy(learning.copy()))
            else:
                each.rng = stream(self._seed_for("policy", name), "policy")
                each.acting_noise.manual_seed(self._seed_for("acting", name))
                each.learning_noise.manual_seed(self._seed_for("learning", name))
