"""The first learner, in the Trainer. It gives the others their orders, and ends them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from rlkit.capture.settings import torch_threads
from rlkit.distributed.collector import WorkersResult, handover_from
from rlkit.distributed.group import Disconnected
from rlkit.distributed.learners import Learners
from rlkit.distributed.shipping import RunControl, TrainerCall, pack_code
from rlkit.distributed.site import SECONDS_TO_START
from rlkit.errors import DatasetError, LearnerError
from rlkit.multiagent.members import policy_on_cpu
from rlkit.policy.losses import mean_metrics
from rlkit.trainer.callbacks import COLLECTOR_HOOKS, Callback, Hooks
from rlkit.trainer.learners.callback_copies import CallbackCopies
from rlkit.trainer.learners.follower import Brief, SourceMaker, follow
from rlkit.trainer.learners.member import Hooked, Member, Parts
from rlkit.trainer.logging.iteration import Iteration

_SECONDS_TO_DISMISS = 2.0


class Plan(NamedTuple):
    """How a run gets its further learners."""

    start: Callable[[], Learners]
    make_source: SourceMaker


class Leader(Member):
    """Any error while the others are at work ends them all, and so the run.

    Raises:
        TypeError: The policy, the env or a callback cannot be pickled.
    """

    def __init__(
        self,
        plan: Plan,
        parts: Parts,
        trainer: RunControl,
        callbacks: Sequence[Callback],
        hooks: Hooks,
        warmup_steps: int,
    ) -> None:
        copied = [each for each in callbacks if _has_collector_hooks(each)]
        self._on_update = hooks.methods["on_update_end"]
        hooked = Hooked(bool(copied), bool(self._on_update))
        hooks.methods["on_update_end"] = [self._after_update] * hooked.after_update
        brief = Brief(plan.make_source, policy_on_cpu(parts.policy), copied, hooked, warmup_steps)
        job = pack_code(partial(follow, brief), "the env, policy and callbacks", "Learners")[0]
        self._learners = learners = plan.start()
        super().__init__(learners.group, parts, hooked)
        # It never runs in a forked child, and comes before that of a pool.
        self.close = learners.on_replacement = Finalize(self, _dismiss, (learners,), None, 20)
        self.has_failed = False
        """Whether an error has ended the others."""
        self.is_lost = False
        """Whether it was that one had died or hung, so that this one's state is sound."""
        self._trainer, self._copied = trainer, CallbackCopies(copied)
        self._assignments: list[tuple[str, object]] = []
        self._schedules: Sequence[object] = []
        self._workers: list[WorkersResult] = []
        with self._ending_on_failure(), self._patiently():
            self.group.broadcast(job)
            if any(each != parts.source.data for each in self.group.gather(parts.source.data)):
                raise DatasetError(
                    "The learners have read different data. Give all the same files."
                )

    def iterate(self, iteration: Iteration) -> None:
        """Run it in all learners, and enter the others' episodes and losses."""
        with self._order("iterate"), torch_threads(self._learners.threads):
            reports = self._iterate(iteration)
        for report in reports:
            iteration.samples += report.samples
            iteration.losses += report.losses
        self._workers = [report.workers for report in reports if report.workers]

    def with_all_workers(self, own: WorkersResult) -> WorkersResult:
        """The record of the latest iteration's workers."""
        reports: list[Any] = [own, *self._workers]
        joined: Any = {name: sum(each[name] for each in reports) for name in own}
        lags = sum(each["lag"] * each["fragments"] for each in reports)
        return joined | {"lag": lags / max(1, joined["fragments"])}

    def set_env_attr(self, name: str, value: object) -> None:
        """The others get it before they next collect or save."""
        self._assignments.append((name, value))

    def save(self, with_buffer: bool) -> tuple[bytes, ...]:
        """A checkpoint of each other learner."""
        with self._order("save", with_buffer), self._patiently():
            return tuple(self.group.gather(b"", only_to_first=True)[1:])

    def restore(self, saved: Iterable[bytes], has_buffer: bool, with_callbacks: bool) -> None:
        """Give each what `save` had from it, once this one has its own."""
        self._note_restore()
        with self._order("restore", has_buffer, with_callbacks), self._patiently():
            for each in saved:
                self.group.broadcast(each)
            notices: list[list[tuple[type[Warning], str]]] = self.group.gather([])
        for rank, own in enumerate(notices):
            for category, message in own:
                warnings.warn(f"Learner {rank}: {message}", category, stacklevel=2)

    def bequeath(self, buffers: Iterable[object] | None) -> None:
        """Start the others from this learner's policy and envs, and with these parts of replay."""
        collector = self._source.collector
        handover = collector and handover_from(collector)
        self._note_restore()
        with self._order("inherit", handover, buffers is not None), self._patiently():
            for each in buffers or ():
                self.group.broadcast(each)

    def _note_restore(self) -> None:
        """Pending changes to envs are void, and the schedules are at other values."""
        self._assignments, self._schedules = [], []

    @contextmanager
    def _order(self, *order: object) -> Iterator[None]:
        if self._learners.is_closed:
            raise LearnerError("This run's other learners have ended. Load it from a checkpoint.")
        with self._ending_on_failure():
            self.group.broadcast(order)
            self.agree()
            yield

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            try:
                yield
            except Disconnected as error:
                cause = self._learners.explain(error)
                self.is_lost = isinstance(cause, Disconnected)
                raise (LearnerError(str(cause)) if self.is_lost else cause) from None
        except BaseException:
            self.has_failed = True
            self._learners.close(at_once=True)
            raise

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        """For making envs and moving buffers, whatever the user's timeout."""
        usual, self.group.timeout = self.group.timeout, max(self.group.timeout, SECONDS_TO_START)
        try:
            yield
        finally:
            self.group.timeout = usual

    def _after_update(self, losses: Mapping[str, float]) -> None:
        self.check()
        losses = mean_metrics(self.group.gather(dict(losses), only_to_first=True))
        for hook in self._on_update:
            hook(losses)
        self.agree()

    def _exchange_changes(self, calls: list[TrainerCall], has_collected: bool) -> None:
        for method, arguments in calls:
            getattr(self._trainer, method)(*arguments)
        scheduler, packed = self._scheduler, None
        if (present := [*scheduler.schedules.items(), scheduler.span]) != self._schedules:
            state = scheduler.schedules, scheduler.values, scheduler.span
            self._schedules, packed = present, pack_code(state, "the schedules", "Learners")[0]
        assignments, self._assignments = self._assignments, []
        changes = self._copied.take_changes()
        self.group.broadcast((assignments, packed, {} if has_collected else changes))


def _has_collector_hooks(callback: Callback) -> bool:
    methods = Hooks([callback], None).methods
    return any(methods[name] for name in COLLECTOR_HOOKS)


def _dismiss(learners: Learners) -> None:
    if not learners.is_closed:
        has_heard = False
        with suppress(Disconnected, ConnectionError):  # the cluster may have gone first
            learners.group.broadcast((), _SECONDS_TO_DISMISS)
            has_heard = True
        learners.close(at_once=not has_heard)
