"""The rows that make an update from replay natively: sample, convert units, learn and count."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from rlkit.capture.series import Series
from rlkit.capture.step import NOT_RUN
from rlkit.capture.table import Slot, Table
from rlkit.data import ReplayBuffer
from rlkit.data.batch.core import wrap
from rlkit.data.sampling.transitions import BoundSample
from rlkit.policy.base import BasePolicy
from rlkit.policy.global_generators import has_users_code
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
        self._losses: list[dict[str, Any]] = []

    def is_for(self, policy: BasePolicy, buffer: ReplayBuffer) -> bool:
        return policy.learner is self._learner and buffer is self._buffer

    def begin(self, scheduled: Collection[str]) -> bool:
        """Get ready for updates between which those attributes of the policy keep changing.

        Returns:
            Whether they can be native. If not, the rows must not be used.
        """
        policy, learner = self._policy, self._learner
        if not (type(learner) is ReplayLearner and policy.capture and learner.is_plain()):
            return False
        for name in _METHODS:
            if name in vars(policy) or getattr(type(policy), name) is not getattr(BasePolicy, name):
                return False
        # Only between updates do the rows see whether a step has changed what `learn` reads.
        if getattr(policy, "updates", 1) > 1 and has_users_code(type(policy)):
            return False
        if not learner.sampler_for(self._buffer).is_plain():
            return False
        self._prepare()
        calls = self._calls
        if (next_calls := calls.at(policy.gradient_steps)) is None:
            return False
        is_eager = any(how.startswith("eager") for how in self._reports(calls.found[next_calls]))
        return not is_eager and {*SAMPLING, *calls.settings}.isdisjoint(scheduled)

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

    def _reports(self, calls: Calls) -> list[str]:
        return [self._policy.captured(call.method, call.training).report() for call in calls]

    def _prepare(self) -> None:
        """Plan the coming updates."""
        policy, learner = self._policy, self._learner
        assert isinstance(learner, ReplayLearner)
        self._slot.use(None)
        if not self._calls.holds():
            self._calls, self._steps = LearnCalls(policy), None
        each = getattr(policy, "updates", 1)
        if not (coming := self._coming(each)):
            return
        sampler, steps = learner.sampler_for(self._buffer), self._steps
        if steps is None or steps.sampler is not sampler or not steps.sample.holds():
            sample = learner.bind_sample(sampler)
            steps = self._steps = sample and _GradientSteps(policy, learner, sampler, sample)
        if steps is not None:
            table = Table()
            for name in (*SAMPLING, *self._calls.settings):
                table.expect_entry(vars(policy), name)
            table.extend(steps.plan(self._calls.found, coming, each))
            self._slot.use(table)

    def _coming(self, each: int) -> list[int]:
        """Which calls each gradient step makes, for as many whole updates as can be native.

        A step that runs eagerly, or has yet to run, may do anything in Python.
        """
        calls, first = self._calls, self._policy.gradient_steps
        starts = range(first, first + BIND_EVERY, each)
        near = each if self._learner.inputs.costs else 1  # Multipliers cannot wait for a multiple.
        end = next((start for start in starts if start % BIND_EVERY < near), starts[-1] + each)
        coming: list[int] = []
        native: set[int] = set()
        for number in map(calls.at, range(first, end)):
            if number is None:
                break
            if number not in native:
                reports = self._reports(calls.found[number])
                if any(how == NOT_RUN or how.startswith("eager") for how in reports):
                    break
                native.add(number)
            coming.append(number)
        return coming[: len(coming) // each * each]


class _GradientSteps:
    """The rows of an update, for one set of arrays that samples go into."""

    def __init__(
        self, policy: BasePolicy, learner: ReplayLearner, sampler: object, sample: BoundSample
    ) -> None:
        self._policy, self._learner, self.sampler, self.sample = policy, learner, sampler, sample
        self._branches: list[tuple[Table, MetricLog]] = []
        # For each gradient step: whether its rewards are observed, and which branch it takes.
        self._plan = Series(np.zeros(2, np.int64))
        self._unit = np.ones(())
        self._units = Series(self._unit)
        self._each, self._left = np.zeros((), np.int64), np.zeros((), np.int64)
        self._table = Table()
        self._normalizers: object = None

    def plan(self, branches: list[Calls], coming: list[int], each: int) -> Table:
        """The rows for an update of `each` gradient steps, which take the `coming` branches."""
        policy, units = self._policy, self._learner.units
        observed = units.observes(policy.gradient_steps + np.arange(len(coming)))
        self._plan.load(np.array([observed, coming]).T)
        self._units.load(np.zeros(len(coming)))
        self._unit[()], self._each[()] = units.unit, each
        if len(branches) > len(self._branches) or self._normalizers != policy.normalizers:
            self._branches += map(self._branch, branches[len(self._branches) :])
            self._link()
        return self._table

    def _branch(self, calls: Calls) -> tuple[Table, MetricLog]:
        table, logs = Table(), []
        for method, training, reads_batch, is_returned in calls:
            inputs = self.sample.batch if reads_batch else {}
            step = self._policy.captured(method, training).bind(inputs)
            if is_returned:
                logs.append(MetricLog(step, "priority"))
            (logs[0] if is_returned else step).add_to(table)
        return table, logs[0]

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
        step.switch(self._plan.cell[1:], [table for table, _ in self._branches])
        self._units.add_write(step)
        step.increase(vars(policy), "gradient_steps", np.array(1))
        self._table, self._normalizers = Table(), policy.normalizers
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
        logs = [iter(log.take()) for _, log in self._branches]
        records = [next(logs[branch]) for branch in branches]
        for record, unit in zip(records, units, strict=True):
            if unit != 1:
                self._learner.units.report(record, unit)
        if each == 1:
            return records
        return [mean_metrics(records[n - each : n]) for n in range(each, len(records) + 1, each)]
