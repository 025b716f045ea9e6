"""Short collects with other work between them, as one native call."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from rlkit.capture.series import Series
from rlkit.capture.table import Slot, Table
from rlkit.data.collect import quotas
from rlkit.data.collect.rollout import Rollout
from rlkit.data.collect.step_loop import StepLoop


class Turns:
    """Each turn runs `before`, does what a `collect` of so many steps would, and runs `after`.

    Neither table may change the collector, its envs or its buffer, or how the policy acts. A turn
    that the rollout's loop does not complete is completed in Python.

    Args:
        steps: Of each env, in each turn.
        on_python: Called after such a turn, in which the buffer may have got other columns.

    Attributes:
        other_seconds: The time that `after` took.
    """

    def __init__(
        self, steps: np.ndarray, before: Table, after: Table, on_python: Callable[[], None]
    ) -> None:
        self._steps, self._before, self._after, self._on_python = steps, before, after, on_python
        self._slot = Slot()
        self._loop: StepLoop | None = None
        self._is_in_python = False
        self.other_seconds = 0.0

    def run(self, rollout: Rollout) -> None:
        counts, clock = Series(rollout.left), Series(np.zeros(2), len(self._steps))
        counts.load(self._steps)
        turn, table = Table(self._before), Table()
        counts.add_read(turn)
        turn.attempt(self._slot, lambda: self._complete(rollout))
        if rollout.writer.recorder.observe is not None:
            turn.call(lambda: self._show_observed(rollout))
        if rollout.record_costs is not None:
            turn.call(lambda: self._show_costs(rollout))
        turn.read_float(perf_counter, clock.cell[:1])
        turn.extend(self._after)
        turn.read_float(perf_counter, clock.cell[1:])
        clock.add_write(turn)
        table.repeat(np.array(len(self._steps)), turn)
        rollout.left[()] = 0
        self._enter(rollout)
        try:
            table.runner()()
        finally:
            self._leave()
            self.other_seconds = float(np.diff(clock.take()).sum())

    def was_stepping(self, rollout: Rollout) -> bool:
        """Whether a run that raised did so in the middle of collecting."""
        return self._is_in_python or bool(rollout.left)

    def _enter(self, rollout: Rollout) -> None:
        self._loop = rollout.loop()
        self._slot.use(None if self._loop is None else self._loop.table)
        if self._loop is not None:
            self._loop.enter()

    def _leave(self) -> StepLoop | None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.leave()
        return loop

    def _complete(self, rollout: Rollout) -> None:
        self._is_in_python = True
        quotas.catch_up(rollout, rollout.run(int(rollout.left), self._leave()))
        rollout.left[()], self._is_in_python = 0, False
        self._enter(rollout)
        self._on_python()

    def _show_observed(self, rollout: Rollout) -> None:
        if self._loop is not None:
            self._loop.hand_over_observed()
        rollout.writer.recorder.show_observed()

    def _show_costs(self, rollout: Rollout) -> None:
        if self._loop is not None:
            self._loop.hand_over_finished()
        if rollout.record_costs is not None:
            rollout.record_costs(rollout.stats.log.take_new())
