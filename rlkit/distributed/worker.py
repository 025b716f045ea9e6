"""One rollout worker, wherever it runs: envs, a copy of the policy, and a collector."""

import random
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch

from rlkit import checkpoint
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.jobs import Job, Place, ring_size
from rlkit.distributed.replicas import Noise, PolicyReplica, SetReplica
from rlkit.distributed.shipping import TrainerStandIn
from rlkit.env import BaseVectorEnv
from rlkit.env.state import fingerprint
from rlkit.env.successors import take_over
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.placement import available
from rlkit.process.serving import Server
from rlkit.process.shipping import Packed
from rlkit.seeding import derive_seed

EnvMaker = Packed[Callable[[Place], BaseVectorEnv]]
EnvSnapshot = dict[str, Any]


class RolloutWorker(Server):
    """What `foreach_worker` passes to its function.

    Attributes:
        worker_index: From 1.
        envs: Its vector env.
        policy: Its copy of the policy, with the weights of its latest fragment.
        env_steps: The run's total when that fragment was asked for.
    """

    envs: BaseVectorEnv
    replica: PolicyReplica | SetReplica
    policy = property(lambda self: self._trainer.policy)
    env_steps = property(lambda self: self._trainer.env_steps)

    def __init__(self, place: Place, threads: int, device: str) -> None:
        torch.set_num_threads(threads)
        self._device = available(device)
        self.worker_index, self.place = place.worker_index, place
        self.collector: Any = None
        self._latest: int | None = None
        self._noise = Noise(self._seed)
        self._has_edited_envs = False
        self._trainer = TrainerStandIn()

    def open_envs(self, packed: EnvMaker) -> None:
        make = packed.open([self._trainer])
        # Users' own envs and policies often draw from these, and forked workers would draw alike.
        self._seed_global_generators()
        self.envs = make(self.place)

    def describe(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self.envs.single_observation_space, self.envs.single_action_space

    def get_env_attr(self, key: str) -> list[Any]:
        return self.envs.get_env_attr(key)

    def join(self, packed: Packed[tuple[Any, Job]]) -> None:
        """Take a first or a new policy, and the job that says what to do with it."""
        if self.collector is not None:
            self._noise.save(self.policy)
        policy, job = packed.open([self._trainer])
        if self._device.type != "cpu":  # where copies arrive
            policy.device = self._device
        self._trainer.policy, self._job = policy, job
        self._noise.load(policy)
        if isinstance(policy, MultiAgentPolicy):
            self.replica = SetReplica(policy, job.unneeded, self._noise)
        else:
            self.replica = PolicyReplica(policy, job.unneeded)
        if self.collector is not None:
            self.collector.policy = policy
            return
        if self.place.seed is None:
            self._seed_global_generators()  # by now from the policy's seed
        self.envs._follow(self._device, policy.capture)
        self.collector = self._job.make_collector(policy, self.envs, self._seed("collector"))

    def receive(self, packed: Packed[tuple[Any, ...]]) -> None:
        """Take changes to a set of policies."""
        assert isinstance(self.replica, SetReplica)
        self.replica.receive(*packed.open([self._trainer]))

    def use_hooks(self, packed: Packed[object]) -> None:
        self.collector.hooks = packed.open([self._trainer])

    def sample(self, id: int, present: object, env_steps: int, amount: object) -> Fragment | None:
        """None if `present` is only a digest of weights, and they are not this worker's."""
        self._job.catch_up(self.policy, amount)
        if not self._load(present):
            return None
        self._trainer.env_steps = env_steps
        follows, self._latest = self._latest, None
        try:
            # No snapshot holds these generators, so each fragment seeds them afresh.
            seed = self._seed("user's code")
            self.replica.seed_generators(seed, id)
            with seeded_globals(seed, "fragment", id):
                stats, rows, payload = self._job.run(self.collector, self.place, amount)
        finally:
            statistics: Any = self.replica.take_statistics()
            calls = self._trainer.take_calls()
        self._latest = id
        origin = id, follows, self.worker_index, self.policy.gradient_steps
        return Fragment(*origin, stats, statistics, rows, payload, calls)

    def ring_size(self, steps: int) -> int:
        return ring_size(self.collector, steps)

    def apply(self, packed: Packed[Callable[..., object]], present: object) -> tuple[object, ...]:
        """The function's result, and a snapshot of the envs if it has changed them."""
        if present is not None:
            self._load(present)
        before = fingerprint(self.envs._snapshot())
        result, after = packed.open([self._trainer])(self), self.envs._snapshot()
        has_changed = fingerprint(after) != before
        self._has_edited_envs |= has_changed
        return result, after if has_changed else None

    def inherit(self, envs: EnvSnapshot) -> None:
        """Go on from the snapshot of a lost worker's envs."""
        take_over(self.envs, envs, self._seed("inherited envs"), renew=True)
        self._has_edited_envs = True

    def snapshot(self) -> np.ndarray:
        self._noise.save(self.policy)
        life = {"seed": self.place.seed, "restarts": self.place.restarts, "latest": self._latest}
        meta = {**life, "noise": self._noise.states, "has_edited_envs": self._has_edited_envs}
        return np.frombuffer(checkpoint.save(self.collector, meta=meta), np.uint8)

    def restore(self, snapshot: np.ndarray, is_resizing: bool) -> EnvSnapshot | None:
        """Returns a snapshot of the envs, if the user had changed them."""
        self.collector.is_resizing = is_resizing
        with checkpoint.read(snapshot.tobytes()) as saved:
            saved.restore(self.collector)
            meta = saved.meta
        self.place = self.place._replace(seed=meta["seed"], restarts=int(meta["restarts"]))
        self._noise.states = meta["noise"]  # also those of policies that it is yet to be sent
        self._noise.load(self.policy)
        self._latest, self._has_edited_envs = meta["latest"], meta.get("has_edited_envs", False)
        return self.envs._snapshot() if self._has_edited_envs else None

    def close(self) -> None:
        if hasattr(self, "envs"):  # making them may have failed
            self.envs.close()

    def _load(self, present: Any) -> bool:
        if is_loaded := self.replica.load(present):
            self._job.adapt(self.policy, self.place)
        return is_loaded

    def _seed(self, *purpose: str) -> int:
        """From the workers' seed or, if they have none, the policy's."""
        place = self.place
        seed = self.policy.seed if place.seed is None and self.policy is not None else place.seed
        return derive_seed(seed, "worker", place.worker_index, place.restarts, *purpose)

    def _seed_global_generators(self) -> None:
        """For what runs outside fragments, such as constructors. A fragment seeds its own.

        Stored runs build their envs from these streams again, so they cannot be those of `reseed`.
        """
        random.seed(self._seed("python"))
        np.random.seed(self._seed("numpy"))
        torch.default_generator.manual_seed(self._seed("torch"))
