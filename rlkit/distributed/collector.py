"""A collector whose steps are taken by rollout workers."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from rlkit.checks import check_count, check_flag, check_optional_count
from rlkit.data import Collector, CollectStats
from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.data.collect.hooks import HOOKS, Hooks
from rlkit.data.collect.inputs import WorkerInputs
from rlkit.distributed import jobs
from rlkit.distributed.fragments import Fragment, store
from rlkit.distributed.senders import PolicySender, SetSender
from rlkit.distributed.shipping import pack_code
from rlkit.distributed.worker import EnvSnapshot, RolloutWorker
from rlkit.distributed.workers import RolloutWorkers
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.policy import BasePolicy
from rlkit.policy.protocol import Trainable
from rlkit.process.child import Call

_OPTIONS = ("preprocess_fn", "exploration_noise", "clip_rewards", "horizon", "info_metrics")
_COUNTERS = ("collect_step", "collect_episode", "collect_time", "_next_id")


class WorkersResult(TypedDict):
    """`result["workers"]`. docs/workers.md says what each key means."""

    healthy: int
    restarts: int
    lost_episodes: int
    fragments: int
    lag: float


class Handover(NamedTuple):
    """What outlasts episodes in one collector, for another that joins a resumed run."""

    envs: EnvSnapshot
    preprocessor: dict[str, Any]

    def restart(self, collector: Collector) -> None:
        """Start new episodes, once its envs have taken over."""
        collector.inputs.preprocessor.load(self.preprocessor)
        collector.reset_env()


class WorkerCollector:
    """Takes the place of a `Collector`: sends the weights out, and stores what comes back.

    Args:
        policy: The learner's. Each worker gets a copy.
        workers: They serve this collector alone.
        buffer: Has a ring for each env of all workers. With None, only statistics are kept.
        fragment_steps: The steps of each env in one fragment. By default, an equal share of what
            `collect` is asked for.
        background: Each worker starts on its next fragment as soon as it has handed one over.
        worker_priorities: Workers give each transition its first priority, by its error.
        exploration_spread: Gives each worker its own level of exploration, from the policy's
            `epsilon` or `action_noise` down to that raised to the power `1 + exploration_spread`.
        hooks: The episode hooks run in the workers, each on a copy. `on_sample_end` runs here.
        **options: Those of `Collector`, but for `seed`: the workers have theirs.

    Raises:
        ValueError: An option could have no effect, or the buffer has too few rings.
        TypeError: The policy or the hooks cannot be pickled.
    """

    policy: Any
    _job_class: type[jobs.Job] = jobs.Transitions
    _sender_class: type[PolicySender | SetSender] = PolicySender
    _samples_ahead = True
    is_resizing = False
    """As for a `Collector`."""

    def __init__(
        self,
        policy: Trainable,
        workers: RolloutWorkers,
        buffer: Any = None,
        *,
        fragment_steps: int | None = None,
        background: bool = False,
        worker_priorities: bool = False,
        exploration_spread: float | None = None,
        hooks: object = None,
        **options: Any,
    ) -> None:
        sends_rows = self._job_class is jobs.Transitions
        if sends_rows and not isinstance(policy, BasePolicy):
            raise TypeError(f"policy is {policy!r}. Pass an instance of a subclass of BasePolicy.")
        if not isinstance(workers, RolloutWorkers):
            raise TypeError(f"workers is {workers!r}. Pass RolloutWorkers(env, num_workers).")
        if "join" in workers.pool.setup:
            raise ValueError("These workers already sample for another collector. Start new ones.")
        self.policy = policy
        if sends_rows and self.policy.evolves:
            raise TypeError(
                f"{type(policy).__name__} learns from returns, not transitions. Give num_workers "
                "to rlkit.train."
            )
        self.env, self.env_num = workers, len(workers)
        self.fragment_steps = check_optional_count("fragment_steps", fragment_steps)
        self.background = check_flag("background", background)
        vars(self).update({name: options.get(name) for name in _OPTIONS})
        self._latest: list[int | None] = [None] * workers.num_workers
        """For each worker, the id of the fragment that its next must follow on from."""
        self.buffer = buffer
        if check_flag("worker_priorities", worker_priorities):
            if not sends_rows:
                raise ValueError(
                    "worker_priorities has no effect on workers that send gradients or returns, "
                    "and no transitions. Set worker_priorities=False."
                )
            self._job_class = jobs.PrioritizedTransitions
        self._job = self._job_class(self.policy, options, exploration_spread)
        if self.background:
            self._prepare_for_lag()
        self.collect_step = self.collect_episode = self._next_id = 0
        self.collect_time = 0.0
        self._lags: list[int] = []
        self._has_room_for: tuple[int, int] | None = None
        self._sender = self._sender_class(self.policy, self._job, workers.pool)
        self.inputs = WorkerInputs(workers)
        if buffer is not None:
            self.inputs.offer(policy)
        self.hooks = hooks

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("policy", *_OPTIONS) and name in vars(self):
            raise AttributeError(f"{name} is fixed once workers have it. Make a new collector.")
        super().__setattr__(name, value)

    @property
    def buffer(self) -> Any:
        return self._buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        if buffer is not None and getattr(buffer, "buffer_num", 0) < self.env_num:
            raise ValueError(
                f"The buffer needs a ring for each of the {self.env_num} envs of all workers. Use "
                f"policy.make_buffer({self.env_num})."
            )
        if buffer is not vars(self).get("_buffer"):
            self._latest = [None] * len(self._latest)
            seed_if_unseeded(buffer, self.policy)
        self._buffer = buffer

    @property
    def hooks(self) -> Any:
        return self._hooks.hooks

    @hooks.setter
    def hooks(self, hooks: object) -> None:
        checked, names = Hooks(hooks), [name for name in HOOKS if name != "on_sample_end"]
        remote = SimpleNamespace(**{name: getattr(hooks, name, None) for name in names})
        packed, self._trainer = pack_code(remote, "the episode hooks")
        self.env.pool.configure("use_hooks", packed)
        self._hooks = checked

    def collect(
        self, n_step: int | None = None, n_episode: None = None, random: bool = False
    ) -> CollectStats:
        """Store whole fragments until there are at least `n_step` transitions."""
        started = perf_counter()
        if n_episode is not None:
            raise TypeError("Workers collect n_step. For whole episodes, set whole_episodes=True.")
        n_step = check_count("n_step", n_step)
        uneven = self.background or self.fragment_steps or self._job.options.get("whole_episodes")
        if uneven and self._job_class is jobs.Transitions and self.policy.on_policy:
            self._check_room(n_step)
        return self._count(self.sample(n_step, random), started)

    def sample(self, n_step: int, random: bool = False) -> list[Fragment]:
        """The fragments that `collect` would store. Their observations count in the normalisers."""
        if self.background:  # It may have been assigned, or an on-policy member may have joined.
            self._prepare_for_lag()
        present, amount = self._sender.pack(), (self._steps_per_env(n_step), random)
        fragments: list[Fragment] = []
        while (left := n_step - sum(each.stats.n_collected_steps for each in fragments)) > 0:
            self._keep_busy(present, amount)
            ready = self._take_ready(left) if self.background else self.env.pool.take_fragments()
            fragments += map(self._accept, ready)
            if self.background and self._samples_ahead:
                self._keep_busy(present, amount)
        return fragments

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        """Empty the buffer. Open episodes go on."""
        if self.buffer is not None:
            self.buffer.reset(keep_statistics=keep_statistics)

    def buffer_size_for(self, n_step: int) -> int:
        """The total size of a vector buffer that holds all that one `collect(n_step)` can store."""
        steps = self._steps_per_env(check_count("n_step", n_step))
        # In the background, one worker may outrun all others.
        envs = min(self.env.env_counts) if self.background else self.env_num
        fragments = -(-n_step // (steps * envs))
        return fragments * max(self.env.pool.call("ring_size", steps)) * self.env_num

    def foreach_worker(self, function: Callable[[RolloutWorker], Any]) -> list[Any]:
        """What `function(worker)` returns in each worker, which first gets the present weights."""
        return self.env.pool.apply(function, self._sender.pack())

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """What `function(env)` returns for each env, in order."""
        return self.env.foreach_env(function)

    def inherit(self, handover: Handover, first: int = 0) -> None:
        """Have the workers from `first` on start new episodes in the state of other envs."""
        self.env.foreach_worker(partial(_inherit, handover, first, self.env.num_workers))

    def report_workers(self) -> WorkersResult:
        """For the result record. The lag is that of the fragments since the last report."""
        pool, lags, self._lags = self.env.pool, self._lags, []
        starting = [child.calls[0].is_setup for child in pool.children if child.calls]
        return {
            "healthy": len(pool.children) - sum(starting),
            "restarts": len(pool.replaced),
            "lost_episodes": sum(self.env.env_counts[worker] for worker in pool.replaced),
            "fragments": len(lags),
            "lag": sum(lags) / len(lags) if lags else 0.0,
        }

    def _check_room(self, n_step: int) -> None:
        """Only once, as asking the workers waits for the fragments that are under way."""
        if self.buffer is None or self._has_room_for == (n_step, self.buffer.maxsize):
            return
        if self.buffer.maxsize < (size := self.buffer_size_for(n_step)):
            raise ValueError(
                f"One worker may bring more than its share of {n_step} steps, and would overwrite "
                f"part of the rollout in a buffer of {self.buffer.maxsize}. Set collector.buffer "
                f"= VectorReplayBuffer({size}, {self.env_num})."
            )
        self._has_room_for = n_step, self.buffer.maxsize

    def _prepare_for_lag(self) -> None:
        if self.policy.on_policy:
            if not self.policy.corrects_lag:
                raise ValueError(
                    f"{type(self.policy).__name__} takes its data to come from its present "
                    "weights, but fragments sampled in the background come from older ones. "
                    "Leave background off, or use 'impala' or 'ppo', which correct for the lag."
                )
            self.policy.stores_log_prob = True

    def _steps_per_env(self, n_step: int) -> int:
        return self.fragment_steps or -(-n_step // self.env_num)

    def _order(self, worker: int, present: object, amount: object) -> Call:
        self._next_id += 1
        call = Call("sample", self._next_id, present, self.collect_step, amount)
        return self.env.pool.submit(worker, call)

    def _keep_busy(self, present: object, amount: object) -> None:
        for worker in range(self.env.num_workers):
            if worker not in self.env.pool.under_way:
                self.env.pool.under_way[worker] = self._order(worker, present, amount)

    def _take_ready(self, wanted: int) -> Iterator[Fragment]:
        """The oldest finished fragments, up to the one that brings `wanted` steps."""
        pool = self.env.pool
        pool.poll(0.0)
        while not (ready := [worker for worker, call in pool.under_way.items() if call.is_done]):
            pool.poll()
        while ready and wanted > 0:
            yield (fragment := pool.under_way.pop(ready.pop(0)).result())
            wanted -= fragment.stats.n_collected_steps

    def _accept(self, fragment: Fragment) -> Fragment:
        statistics: Any = fragment.statistics  # by id, for a set
        self._sender.add_statistics(statistics)
        for method, arguments in fragment.notes:
            getattr(self._trainer, method)(*arguments)
        self._lags.append(self.policy.gradient_steps - fragment.gradient_steps)
        return fragment

    def _count(self, fragments: list[Fragment], started: float) -> CollectStats:
        for fragment in fragments:
            self._store(fragment)
        stats = jobs.joined([fragment.stats for fragment in fragments], perf_counter() - started)
        self.collect_step += stats.n_collected_steps
        self.collect_episode += stats.n_collected_episodes
        self.collect_time += stats.collect_time
        self.inputs.moved(stats.n_collected_steps)
        if self.buffer is not None and getattr(self.policy, "limited_costs", None):
            self.policy.record_costs(stats.metrics)
        if self._hooks.on_sample_end is not None:
            self._hooks.on_sample_end(stats)
        return stats

    def _store(self, fragment: Fragment) -> None:
        worker = (fragment.worker_index - 1) % self.env.num_workers  # of this learner's
        first, count = self.env.first_envs[worker], self.env.env_counts[worker]
        latest, self._latest[worker] = self._latest[worker], None
        if self.buffer is not None:
            self._write(fragment, first, count, latest is not None and fragment.follows == latest)
        self._latest[worker] = fragment.id

    def _write(self, fragment: Fragment, first: int, count: int, goes_on: bool) -> None:
        """`goes_on` is false if a fragment was lost on the way, or the worker is new."""
        if fragment.rows is not None:
            if not goes_on:
                self.buffer.cut(np.arange(first, first + count))
            store(fragment.rows, self.buffer, first)

    def _save_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTERS} | {
            "env_counts": self.env.env_counts,
            "latest": self._latest,
            "restarts": self.env.pool.restarts,
            "had_fragments_under_way": bool(self.env.pool.under_way),
            "workers": self.env.pool.call("snapshot"),
        }

    def _load_state(self, tree: dict[str, Any]) -> None:
        if tree["env_counts"] != self.env.env_counts and not self.is_resizing:
            raise CheckpointError(
                f"Its workers had {tree['env_counts']} envs, but these have "
                f"{self.env.env_counts}. Use the same num_workers and num_envs."
            )
        pool, restarts = self.env.pool, check_count("restarts", tree["restarts"], 0)
        pool.under_way.clear()
        pool.earlier_restarts += max(0, restarts - pool.restarts)
        snapshots = enumerate(tree["workers"][: self.env.num_workers])
        calls = [pool.submit(w, Call("restore", each, self.is_resizing)) for w, each in snapshots]
        edited, added = pool.results(calls), self.env.num_workers - len(calls)
        pool.edited_envs = edited + [None] * added
        if added:  # With fewer learners, each has more workers.
            self.inherit(handover_from(self), len(calls))
        vars(self).update({name: tree[name] for name in _COUNTERS})
        self._latest, self._lags = tree["latest"][: len(calls)] + [None] * added, []
        self.inputs.moved()
        if tree["had_fragments_under_way"]:
            warnings.warn(
                "The resume is inexact: the workers sampled in the background, and the fragments "
                "that were under way are lost.",
                InexactResumeWarning,
                stacklevel=2,
            )


def handover_from(collector: Collector | WorkerCollector) -> Handover:
    """With workers, that of the first."""
    if isinstance(collector, WorkerCollector):
        return collector.env.foreach_worker(lambda worker: handover_from(worker.collector))[0]
    return Handover(collector.env._snapshot(), collector.inputs.preprocessor.saved())


def _inherit(handover: Handover, first: int, count: int, worker: RolloutWorker) -> None:
    if (worker.worker_index - 1) % count >= first:
        worker.inherit(handover.envs)
        handover.restart(worker.collector)
