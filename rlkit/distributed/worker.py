"""One rollout worker, wherever it runs: envs, a copy of the policy, and a collector."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlkit import checkpoint
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.jobs import Job, Place, ring_size
from rlkit.distributed.replica import Noise
from rlkit.distributed.shipping import TrainerStandIn
from rlkit.env import BaseVectorEnv
from rlkit.env.state import fingerprint
from rlkit.env.successors import take_over
from rlkit.policy.global_generators import seeded_globals
from rlkit.process.serving import Server
from rlkit.process.shipping import Packed
from rlkit.seeding import derive_seed

EnvMaker = Packed[tuple[Callable[[Place], BaseVectorEnv], EnvSpec | None]]
EnvSnapshot = dict[str, Any]


class Order(NamedTuple):
    """A request for one fragment."""

    id: int
    weights: object
    env_steps: int
    amount: object
    """What the worker's job takes: for most, the steps of each env, and whether they are random."""


class RolloutWorker(Server):
    """What `foreach_worker` passes to its function.

    Attributes:
        worker_index: From 1.
        envs: Its vector env.
        policy: Its copy of the policy, with the weights of its latest fragment.
        env_steps: The run's total when that fragment was asked for.
    """

    envs: BaseVectorEnv

    def __init__(self, place: Place) -> None:
        torch.set_num_threads(1)
        self.worker_index, self.place = place.worker_index, place
        self.collector: Any = None
        self._latest: int | None = None
        self._spare_noise: Noise = {}
        self._has_edited_envs = False
        self._trainer = TrainerStandIn()

    @property
    def policy(self) -> Any:
        return self._trainer.policy

    @property
    def env_steps(self) -> int:
        return self._trainer.env_steps

    def open_envs(self, packed: EnvMaker) -> None:
        make, spec = packed.open([self._trainer])
        if spec is not None:  # the user's script may have registered the id itself
            gymnasium.registry[spec.id] = spec
        # Users' own envs and policies often draw from these, and forked workers would draw alike.
        self._seed_global_generators()
        self.envs = make(self.place)

    def describe(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self.envs.single_observation_space, self.envs.single_action_space

    def get_env_attr(self, key: str) -> list[Any]:
        return self.envs.get_env_attr(key)

    def join(self, packed: Packed[tuple[object, Job]]) -> None:
        """Take a policy, and the job that says what to do with it."""
        policy, self._job = packed.open([self._trainer])
        self._adopt(policy, {})
        if self.place.seed is None:
            self._seed_global_generators()  # by now from the policy's seed
        seed = self._seed("collector")
        self.collector = self._job.make_collector(policy, self.envs, self.place, seed)

    def replace_policy(self, packed: Packed[tuple[object, Job]]) -> None:
        self._adopt(packed.open([self._trainer])[0], self._noise())
        self.collector.policy = self.policy

    def use_hooks(self, packed: Packed[object]) -> None:
        self.collector.hooks = packed.open([self._trainer])

    def sample(self, order: Order) -> Fragment | None:
        """None if the order has only a digest of weights, and they are not this worker's."""
        self._job.catch_up(self.policy, order.amount)
        if not self._load(order.weights):
            return None
        self._trainer.env_steps = order.env_steps
        follows, self._latest = self._latest, None
        try:
            # No snapshot holds these generators, so each fragment seeds them afresh.
            seed = self._seed("user's code")
            self.replica.seed_generators(seed, order.id)
            with seeded_globals(seed, "fragment", order.id):
                stats, rows, payload = self._job.run(self.collector, self.place, order.amount)
        finally:
            statistics = self.replica.take_statistics()
            calls, self._trainer.calls = self._trainer.calls, []
        self._latest = order.id
        origin = order.id, follows, self.worker_index, self.policy.gradient_steps
        return Fragment(*origin, stats, statistics, rows, payload, calls)

    def ring_size(self, steps: int) -> int:
        return ring_size(self.collector, steps)

    def apply(self, packed: Packed[Callable[["RolloutWorker"], object]], present: object) -> object:
        """What the function returns for this worker, which first loads any `present` weights."""
        if present is not None:
            self._load(present)
        return packed.open([self._trainer])(self)

    def apply_and_watch(
        self, packed: Packed[Callable[["RolloutWorker"], object]], present: object
    ) -> tuple[object, EnvSnapshot | None]:
        """As `apply`, with a snapshot of the envs if the function has changed them."""
        before = fingerprint(self.envs._snapshot())
        result, after = self.apply(packed, present), self.envs._snapshot()
        has_changed = fingerprint(after) != before
        self._has_edited_envs |= has_changed
        return result, after if has_changed else None

    def inherit(self, envs: EnvSnapshot) -> None:
        """Go on from the snapshot of a lost worker's envs."""
        take_over(self.envs, envs, self._seed("inherited envs"), renew=True)
        self._has_edited_envs = True

    def snapshot(self) -> np.ndarray:
        life = {"seed": self.place.seed, "restarts": self.place.restarts}
        meta = {"latest": self._latest, "noise": self._noise(), **life}
        meta["has_edited_envs"] = self._has_edited_envs
        return np.frombuffer(checkpoint.save(self.collector, meta=meta), np.uint8)

    def restore(self, snapshot: np.ndarray, is_resizing: bool) -> EnvSnapshot | None:
        """Returns a snapshot of the envs, if the user had changed them."""
        self.collector.is_resizing = is_resizing
        with checkpoint.read(snapshot.tobytes()) as saved:
            saved.restore(self.collector)
            meta = saved.meta
            self.place = self.place._replace(seed=meta["seed"], restarts=int(meta["restarts"]))
            self.replica.set_noise(meta["noise"])
            # A worker may be restored before it is sent the policies that the run has gained.
            self._spare_noise = meta["noise"]
            self._latest = meta["latest"]
            self._has_edited_envs = meta.get("has_edited_envs", False)
        return self.envs._snapshot() if self._has_edited_envs else None

    def close(self) -> None:
        if hasattr(self, "envs"):  # making them may have failed
            self.envs.close()

    def _load(self, present: object) -> bool:
        if is_loaded := self.replica.load(present):
            self._job.adapt(self.policy, self.place)
        return is_loaded

    def _adopt(self, policy: object, noise: Noise) -> None:
        self._trainer.policy, self._spare_noise = policy, {}
        self.replica = self._job.make_replica(policy, self._seed)
        self.replica.set_noise(noise)

    def _noise(self) -> Noise:
        return self._spare_noise | self.replica.noise()

    def _seed(self, *purpose: str) -> int:
        """From the workers' seed or, if they have none, the policy's."""
        place = self.place
        seed = self.policy.seed if place.seed is None and self.policy is not None else place.seed
        return derive_seed(seed, "worker", place.worker_index, place.restarts, *purpose)

    def _seed_global_generators(self) -> None:
        random.seed(self._seed("python"))
        np.random.seed(self._seed("numpy"))
        torch.default_generator.manual_seed(self._seed("torch"))
