"""The rows that make an update from replay natively: sample, convert units, learn and count."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from rlkit.capture.series import Series
from rlkit.capture.table import Slot, Table
from rlkit.data import ReplayBuffer
from rlkit.data.batch.core import wrap
from rlkit.data.sampling.transitions import BoundSample
from rlkit.policy.base import BasePolicy
from rlkit.policy.learn_calls import Calls, LearnCalls
from rlkit.policy.losses import mean_metrics
from rlkit.policy.metric_log import MetricLog
from rlkit.policy.replay import BIND_EVERY, SAMPLING, ReplayLearner

# A policy that has its own of any of these is updated in Python.
_METHODS = ("update", "batch_spec", "process_fn", "post_process_fn", "captured")


class UpdateLoop:
    """Does what `policy.update(buffer)` does, as a part of a table that repeats.

    Its rows serve the updates up to the next at which the Learner has more to do. That one, and
    any for which they are not ready, is made in Python.
    """

    def __init__(self, policy: BasePolicy, buffer: ReplayBuffer) -> None:
        self._policy, self._learner, self._buffer = policy, policy.learner, buffer
        self._calls, self._slot = LearnCalls(policy), Slot()
        self._steps: _GradientSteps | None = None
        self._varying: Collection[str] = ()
        self._losses: list[dict[str, Any]] = []

    def is_for(self, policy: BasePolicy, buffer: ReplayBuffer) -> bool:
        return policy.learner is self._learner and buffer is self._buffer

    def begin(self, varying: Collection[str]) -> bool:
        """Get ready for updates between which only these attributes of the policy are assigned.

        Returns:
            Whether they can be native. If not, the rows must not be used.
        """
        policy, learner, self._varying = self._policy, self._learner, varying
        if not (type(learner) is ReplayLearner and policy.capture and learner.is_plain()):
            return False
        if any(getattr(type(policy), name) is not getattr(BasePolicy, name) for name in _METHODS):
            return False
        if not (vars(policy).keys().isdisjoint(_METHODS) and set(varying).isdisjoint(SAMPLING)):
            return False
        if not self._calls.holds():
            self._calls, self._steps = LearnCalls(policy), None
        if self._calls.at(policy.gradient_steps) is None:
            return False
        return learner.sampler_for(self._buffer)._can_bind() and self._prepare()

    def add_to(self, table: Table) -> None:
        """Rows that make one update."""
        table.attempt(self._slot, self._update_in_python)

    def check_buffer(self) -> None:
        """Call this when the buffer may have got other columns."""
        if self._steps is not None and not self._steps.sample.holds():
            self._slot.use(None)

    def take_losses(self) -> list[dict[str, Any]]:
        """What the updates since this was last asked have returned."""
        self._gather()
        losses, self._losses = self._losses, []
        return losses

    def _gather(self) -> None:
        if self._steps is not None:
            self._losses += self._steps.take_losses()

    def _update_in_python(self) -> None:
        self._gather()
        self._losses.append(self._policy.update(self._buffer))
        self._prepare()

    def _prepare(self) -> bool:
        """Plan the coming updates. Returns false if `learn` reads what a schedule assigns."""
        policy, learner = self._policy, self._learner
        assert isinstance(learner, ReplayLearner)
        self._slot.use(None)
        first, each, calls = policy.gradient_steps, getattr(policy, "updates", 1), self._calls
        starts = range(first, first + BIND_EVERY, each)
        end = next((start for start in starts if not start % BIND_EVERY), starts[-1] + each)
        coming = [calls.at(step) for step in range(first, end)]
        if None in coming:
            del coming[coming.index(None) // each * each :]
        if not calls.settings.keys().isdisjoint(self._varying):
            return False
        sampler = learner.sampler_for(self._buffer)
        steps = self._steps
        if steps is None or steps.sampler is not sampler or not steps.sample.holds():
            sample = learner.bind_sample(sampler)
            steps = self._steps = sample and _GradientSteps(policy, learner, sampler, sample)
        if steps is not None:
            self._slot.use(steps.plan([calls for calls in coming if calls], each))
        return True


class _GradientSteps:
    """The rows of an update, for one set of arrays that samples go into."""

    def __init__(
        self, policy: BasePolicy, learner: ReplayLearner, sampler: object, sample: BoundSample
    ) -> None:
        self._policy, self._learner, self.sampler, self.sample = policy, learner, sampler, sample
        self._numbers: dict[int, int] = {}
        """By the id of some `Calls`, their place in `_branches`."""
        self._branches: dict[Calls, tuple[Table, MetricLog]] = {}
        self._seen: list[Calls] = []
        # For each gradient step: whether its rewards are observed, and which branch it takes.
        self._plan = Series(np.zeros(2, np.int64))
        self._unit = np.ones(())
        self._units = Series(self._unit)
        self._each, self._left = np.zeros((), np.int64), np.zeros((), np.int64)
        self._table, self._normalizes = Table(), False

    def plan(self, coming: list[Calls], each: int) -> Table:
        """The rows for an update of `each` gradient steps, as long as those that are `coming`."""
        policy, units, count = self._policy, self._learner.units, len(self._branches)
        numbers = self._numbers
        branches = [numbers[id(x)] if id(x) in numbers else self._number(x) for x in coming]
        observed = units.observes(policy.gradient_steps + np.arange(len(coming)))
        self._plan.load(np.stack([observed, branches], 1))
        self._units.load(np.zeros(len(coming)))
        self._unit[()], self._each[()] = units.unit, each
        if len(self._branches) > count or not count or self._normalizes != bool(policy.normalizers):
            self._link()
        return self._table

    def _number(self, calls: Calls) -> int:
        """Hashing calls would take longer than all else that is done for a step."""
        if calls not in self._branches:
            table, logs = Table(), []
            for method, training, reads_batch, is_returned in calls:
                inputs = self.sample.batch if reads_batch else {}
                step = self._policy.captured(method, training).bind(inputs)
                logs += [MetricLog(step, "priority")] * is_returned
                (logs[0] if is_returned else step).add_to(table)
            self._branches[calls] = table, logs[0]
        self._seen.append(calls)
        number = self._numbers[id(calls)] = list(self._branches).index(calls)
        return number

    def _link(self) -> None:
        policy, learner, batch = self._policy, self._learner, self.sample.batch
        step, converting, observing = Table(), Table(), Table()
        self._plan.add_read(step)
        step.extend(self.sample.table)
        if learner.units.scale is not None:
            if "rew" in batch:
                converting.call(partial(np.divide, batch["rew"], self._unit, batch["rew"]))
            observing.call(self._observe)
            step.switch(self._plan.cell[:1], [converting, observing])
        step.switch(self._plan.cell[1:], [table for table, _ in self._branches.values()])
        self._units.add_write(step)
        step.increase(vars(policy), "gradient_steps", np.array(1))
        self._table, self._normalizes = Table(), bool(policy.normalizers)
        for _, normalizer in policy.normalizers:
            self._table.call(normalizer.merge_if_due)
        self._table.copy(self._left, self._each)
        self._table.repeat(self._left, step)

    def _observe(self) -> None:
        batch = wrap(dict(self.sample.batch))
        self._learner.convert_rewards(batch)
        self._unit[()] = self._learner.units.latest_unit
        if "rew" in batch:
            self.sample.batch["rew"][...] = batch.rew

    def take_losses(self) -> list[dict[str, Any]]:
        """Those of the whole updates since the last `plan`. None can follow before the next."""
        units, each = self._units.take().tolist(), int(self._each)
        branches = self._plan.take()[: len(units), 1].tolist()
        logs = [iter(log.take()) for _, log in self._branches.values()]
        records = [next(logs[branch]) for branch in branches]
        for record, unit in zip(records, units, strict=True):
            if unit != 1:
                self._learner.units.report(record, unit)
        if each == 1:
            return records
        return [mean_metrics(records[n - each : n]) for n in range(each, len(records) + 1, each)]
