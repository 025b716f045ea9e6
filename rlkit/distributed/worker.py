"""One rollout worker, whichever back end runs it: envs, a copy of the policy, and a collector."""

import random
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from rlkit import checkpoint
from rlkit.distributed import user_state, weights
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.shipping import TrainerStandIn, unpack_code
from rlkit.env.backends.worker import Failure
from rlkit.env.state import fingerprint
from rlkit.env.successors import take_over
from rlkit.policy.global_generators import seeded_globals
from rlkit.seeding import derive_seed, stream


class Place(NamedTuple):
    """Where a worker stands among the others."""

    worker_index: int
    num_workers: int
    first_env: int
    num_envs: int
    seed: int | None
    """That of the run's env 0. Each env adds its number."""
    restarts: int


class Order(NamedTuple):
    """A request for one fragment."""

    id: int
    weights: weights.Weights
    env_steps: int
    amount: Any
    """What the worker's job takes: for most, the steps of each env, and whether they are random."""


class RolloutWorker:
    """What `foreach_worker` passes to its function.

    Attributes:
        worker_index: From 1.
        envs: Its vector env.
        policy: Its copy of the policy, with the weights of its latest fragment.
        env_steps: The run's total when that fragment was asked for.
    """

    def __init__(self) -> None:
        self.worker_index = 0
        self.env_steps = 0
        self.envs: Any = None
        self.policy: Any = None
        self.collector: Any = None
        self._job: Any = None
        self._latest: int | None = None
        self._spare_noise: dict[str, Any] = {}
        self._has_edited_envs = False
        self._objects: user_state.Pickles = {}
        self._trainer = TrainerStandIn(self)

    def open_envs(self, place: Place, packed: np.ndarray) -> None:
        self.worker_index, self.place = place.worker_index, place
        make, spec = unpack_code(packed, self._trainer)
        if spec is not None:  # the user's script may have registered the id itself
            gymnasium.registry[spec.id] = spec
        # Users' own envs and policies often draw from these, and forked workers would draw alike.
        self._seed_global_generators()
        self.envs = make(place)

    def describe(self) -> Any:
        return self.envs.single_observation_space, self.envs.single_action_space

    def join(self, packed: np.ndarray) -> None:
        """Take a policy, and the job that says what to do with it."""
        policy, self._job = unpack_code(packed, self._trainer)
        self._adopt(policy)
        self._set_noise({})
        if self.place.seed is None:
            self._seed_global_generators()  # by now from the policy's seed
        seed = self._seed("collector")
        self.collector = self._job.make_collector(policy, self.envs, self.place, seed)
        self._latest = None

    def replace_policy(self, packed: np.ndarray) -> None:
        noise = self._noise()
        self._adopt(unpack_code(packed, self._trainer)[0])
        self._set_noise(noise)
        self._spare_noise = {}
        self.collector.policy = self.policy

    def use_hooks(self, packed: np.ndarray) -> None:
        self.collector.hooks = unpack_code(packed, self._trainer)

    def sample(self, order: Order) -> Fragment | None:
        """None if the order has only a digest of weights, and they are not this worker's."""
        policy, job = self.policy, self._job
        job.catch_up(policy, order.amount)
        if not self._load(order.weights):
            return None
        self.env_steps = order.env_steps
        follows, self._latest = self._latest, None
        try:
            # No snapshot holds these generators, so each fragment seeds them afresh.
            seed = self._seed("user's code")
            user_state.seed_generators(policy, seed, order.id)
            with seeded_globals(seed, "fragment", order.id):
                stats, rows, payload = job.run(self.collector, self.place, order.amount)
        finally:
            statistics = [each.take_pending() for each in weights.normalizers_in(policy)]
            notes, self._trainer.notes = self._trainer.notes, []
        self._latest = order.id
        origin = order.id, follows, self.worker_index, policy.gradient_steps
        return Fragment(*origin, stats, statistics, rows, payload, notes)

    def ring_size(self, steps: int) -> int:
        """The most rows that one ring can get from a fragment of so many steps per env."""
        return self._job.ring_size(self.collector, steps)

    def apply(self, packed: np.ndarray, present: weights.Weights | None) -> Any:
        if present is not None:
            self._load(present)
        return unpack_code(packed, self._trainer)(self)

    def apply_and_watch(self, packed: np.ndarray, present: weights.Weights | None) -> Any:
        """The function's result, and a snapshot of the envs if it has changed them."""
        before = fingerprint(self.envs._snapshot())
        result, after = self.apply(packed, present), self.envs._snapshot()
        has_changed = fingerprint(after) != before
        self._has_edited_envs |= has_changed
        return result, after if has_changed else None

    def inherit(self, envs: dict[str, Any]) -> None:
        """Go on from the snapshot of a lost worker's envs."""
        take_over(self.envs, envs, self._seed("inherited envs"), renew=True)
        self._has_edited_envs = True

    def snapshot(self) -> np.ndarray:
        life = {"seed": self.place.seed, "restarts": self.place.restarts}
        meta = {"latest": self._latest, "noise": self._noise(), **life}
        meta["has_edited_envs"] = self._has_edited_envs
        return np.frombuffer(checkpoint.save(self.collector, meta=meta), np.uint8)

    def restore(self, snapshot: np.ndarray, is_resizing: bool) -> dict[str, Any] | None:
        """Returns a snapshot of the envs, if the user had changed them."""
        self.collector.is_resizing = is_resizing
        with checkpoint.read(snapshot.tobytes()) as saved:
            saved.restore(self.collector)
            meta = saved.meta
            self.place = self.place._replace(seed=meta["seed"], restarts=int(meta["restarts"]))
            self._set_noise(meta["noise"])
            self._latest = meta["latest"]
            self._has_edited_envs = meta.get("has_edited_envs", False)
        return self.envs._snapshot() if self._has_edited_envs else None

    def close(self) -> None:
        envs, self.envs = self.envs, None
        if envs is not None:
            envs.close()

    def _load(self, present: weights.Weights) -> bool:
        if is_loaded := weights.unpack(present, self.policy, self._job.unneeded):
            user_state.unpack(present.objects, self._objects, self.policy)
            self._objects = present.objects
            self._job.adapt(self.policy, self.place)
        return is_loaded

    def _adopt(self, policy: Any) -> None:
        self.policy, self._objects = policy, {}
        for normalizer in weights.normalizers_in(policy):
            normalizer.take_pending()  # those are the learner's to count

    def _seed(self, *purpose: str) -> int:
        """From the workers' seed or, if they have none, the policy's."""
        place = self.place
        seed = self.policy.seed if place.seed is None and self.policy is not None else place.seed
        return derive_seed(seed, "worker", place.worker_index, place.restarts, *purpose)

    def _seed_global_generators(self) -> None:
        random.seed(self._seed("python"))
        np.random.seed(self._seed("numpy"))
        torch.default_generator.manual_seed(self._seed("torch"))

    def _noise(self) -> dict[str, Any]:
        """The generators of each policy in the tree, by its path."""
        noise = dict(self._spare_noise)
        for name, each in weights.named_policies(self.policy).items():
            generators = each.acting_noise, each.learning_noise
            noise[name] = [each.rng, *(generator.get_state().numpy() for generator in generators)]
        return noise

    def _set_noise(self, noise: dict[str, Any]) -> None:
        """A policy that has none in `noise` gets generators that no other worker's copy has."""
        policies = weights.named_policies(self.policy)
        for name, each in policies.items():
            if name in noise:
                each.rng, acting, learning = noise[name]
                each.acting_noise.set_state(torch.from_numpy(acting.copy()))
                each.learning_noise.set_state(torch.from_numpy(learning.copy()))
            else:
                each.rng = stream(self._seed("policy", name), "policy")
                each.acting_noise.manual_seed(self._seed("acting", name))
                each.learning_noise.manual_seed(self._seed("learning", name))
        # A worker may be restored before it is sent the members that the run has gained.
        self._spare_noise = {name: noise[name] for name in noise.keys() - policies.keys()}


def answer(worker: RolloutWorker, request: Any, encode: Callable[[Any], bytes]) -> bytes:
    """The encoded reply to `(method, arguments)`: its result or its error, and its warnings."""
    method, arguments = request
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            outcome = getattr(worker, method)(*arguments)
        except Exception as error:
            outcome = _failure(error, worker)
    notices = [(each.category, str(each.message)) for each in caught]
    try:
        return encode((outcome, notices))
    except Exception as error:
        error.add_note("All that leaves a worker must be picklable, an env's `info` included.")
        return encode((_failure(error, worker), []))


def _failure(error: Exception, worker: RolloutWorker) -> Failure:
    failure = Failure(error, 0)
    trace = "".join(traceback.format_exception(error))
    failure.note = f"Raised in worker {worker.worker_index}, which counts its envs from 0:\n{trace}"
    return failure
