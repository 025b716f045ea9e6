"""The table that takes any number of steps of all envs in one native call."""

from enum import IntEnum

import numpy as np

from rlkit.capture.series import Series
from rlkit.capture.table import Table
from rlkit.data.acting import BoundActing
from rlkit.data.buffers.native_table import DOUBT, GOES_ON, NativeTable
from rlkit.data.collect.env_state import EnvState
from rlkit.data.collect.episode_stats import EpisodeStats, FinishedEpisodes
from rlkit.data.collect.faults import choice_checks
from rlkit.data.collect.writer import Binding, Writer, alike
from rlkit.env.protocol import ColumnarEnv, NativeEnvs, Step
from rlkit.env.step_buffer import StepBuffer
from rlkit.spaces import Columns, leaves, take, tree_map

_OBSERVED_STEPS, _OBSERVED_BYTES = 256, 2**22


class Reached(IntEnum):
    """How far a step had come when its table stopped."""

    NOTHING = 0
    ACTED = 1
    STEPPED = 2
    """The step buffer is filled, but what it holds needs a look from Python."""
    STEPPED_NATIVELY = 3
    """The step is still in the outputs of the native envs, which have another layout."""
    STORED = 4
    """Some episodes are done."""
    RESTARTED = 5
    """Their first observations are still in the outputs of the native envs."""


class StepLoop:
    """Acts, steps the envs, checks, counts and stores, for one layout of all those arrays.

    Native envs also have their episodes entered and restarted. Others are called back in Python,
    and an episode's end stops the table. Wherever it stops, Python goes on from `reached`.

    Args:
        left: A cell with the number of steps to take, which counts down as they are completed.

    Attributes:
        table: Call `enter` before it runs, and `leave` before Python takes part again.
    """

    def __init__(
        self,
        acting: BoundActing,
        env: ColumnarEnv,
        native: NativeEnvs | None,
        writer: Writer,
        binding: Binding,
        parts: tuple[StepBuffer, EnvState, EpisodeStats],
        left: np.ndarray,
    ) -> None:
        self.acting, self.native, self._writer = acting, native, writer
        self._steps, self._now, self._stats = parts
        self._made_for = self._settings(acting, native)
        self._reached, self._outcome = np.zeros((), np.int64), np.zeros((), np.int64)
        self._stops_at_ends = np.zeros((), np.int64)
        self._stored = np.zeros((), np.int64)
        self._finished: FinishedEpisodes | None = None
        self._observed: Columns = None

        step, goes_on, ends, doubts = Table(), Table(), Table(), Table()
        results = [] if native is None else self._results(native)
        if results:
            self._finished = FinishedEpisodes(self._stats, self._steps.layout.columns["info"])
            step.expect(self._finished.count, 0, self._finished.most)
        if writer.recorder.observe is not None and binding.destination is not None:
            size = sum(array.nbytes for array in leaves(self._now.obs))
            room = min(_OBSERVED_STEPS, 1 + _OBSERVED_BYTES // (1 + size))
            self._observed = tree_map(lambda array: Series(array, room), self._now.obs)
            self._observed_steps = next(leaves(self._observed)).position
            step.expect(self._observed_steps, 0, room - 1)

        step.assign(self._reached, Reached.ACTED)
        acting.add_to(step)
        if native is not None and results:
            tree_map(step.copy, native.actions, acting.env_act)
            if (space := env.action_space) is not None:  # In Python, the env explains a doubt.
                everyone = np.ones(env.num_envs, bool)
                choice_checks(space, native.actions, everyone).add_to(step, env.num_envs)
            self._add_native_step(step, native, results)
        else:
            step.assign(self._reached, Reached.STEPPED)
            step.check(env.bind_step(acting.env_act, self._steps), False)
        for series in () if self._observed is None else leaves(self._observed):
            series.add_write(step)
        binding.table.add_to(step, len(self._steps.all_envs), self._outcome)

        goes_on.count_up(self._stored)
        goes_on.extend(binding.remainder or Table())
        ends.extend(goes_on)
        ends.assign(self._reached, Reached.STORED)
        if native is not None and results:
            ends.expect(self._stops_at_ends, False, False)
            self._add_restart(ends, native)
        else:
            ends.stop()
        doubts.stop()
        step.switch(self._outcome, [goes_on, ends, doubts])
        step.assign(self._reached, Reached.NOTHING)
        self.table = Table()
        self.table.repeat(left, step)
        self.run = self.table.runner()

    @property
    def reached(self) -> int:
        return self._reached.item()

    def holds(self, acting: BoundActing, native: NativeEnvs | None) -> bool:
        """Whether it is the loop for these, given that its binding is the present one."""
        return native is self.native and self._made_for == self._settings(acting, native)

    def _settings(self, acting: BoundActing, native: NativeEnvs | None) -> tuple[object, ...]:
        revisions = native and (native.step.revision, native.restart.revision)
        return acting, acting.revision, revisions, self._writer.recorder.observe is None

    def enter(self, stops_at_ends: bool = False) -> None:
        """With `stops_at_ends`, native envs too leave the ends of episodes to Python."""
        self._stops_at_ends[()] = stops_at_ends
        self._reached[()], self._outcome[()] = Reached.NOTHING, GOES_ON
        self._now.state = self.acting.carry(self._now.state)
        if self._finished is not None:
            self._steps.mark(self._steps.all_envs, None)

    def leave(self) -> None:
        """Hand over what the table has kept, and leave all as the same steps in Python would."""
        if (stored := self._stored.item()) or self.reached:
            self._now.own_info, self._stored[()] = None, 0
            self._stats.log.steps += stored * len(self._steps.all_envs)
        self.hand_over_observed()
        self.hand_over_finished()
        if self._finished is not None and self._outcome.item() != GOES_ON and not self.reached:
            self._see_first_infos()

    def hand_over_finished(self) -> None:
        """Enter the episodes that the table has finished. It may then simply go on."""
        if self._finished is not None and self._finished.count:
            self._finished.enter()

    def hand_over_observed(self) -> None:
        """Likewise for the observations that it has stored."""
        if self._observed is None or not (steps := self._observed_steps.item()):
            return
        obs = tree_map(_rows_of, self._observed)
        if self._outcome.item() == DOUBT:  # That step is yet to be stored.
            obs, steps = take(obs, slice(-len(self._steps.all_envs))), steps - 1
        if steps:
            self._writer.recorder.note_steps(obs, steps)

    def _see_first_infos(self) -> None:
        assert self.native is not None
        if self.native.restart.outputs.get("info") or len(self._steps.layout.columns["info"]) > 1:
            envs = self._writer.done.nonzero()[0]
            self._now.see_info(envs, self.first(envs)[1])

    def put_native_step(self) -> None:
        """After `STEPPED_NATIVELY`: fill the step buffer."""
        assert self.native is not None
        outputs, envs = self.native.step.outputs, self._steps.all_envs
        rows = (outputs[key] for key in ("obs", "rew", "terminated", "truncated"))
        obs, rew, terminated, truncated = rows
        info = {**outputs.get("info", {}), "env_id": envs}
        self._steps.put_step(Step(envs, obs, rew, terminated, truncated, info), envs)

    def first(self, envs: np.ndarray) -> tuple[Columns, dict[str, Columns]]:
        """The first observations and infos that the last native restart gave those envs."""
        assert self.native is not None
        outputs = self.native.restart.outputs
        return take(outputs["obs"], envs), {**take(outputs.get("info", {}), envs), "env_id": envs}

    def _results(self, native: NativeEnvs) -> list[tuple[np.ndarray, np.ndarray]]:
        """The step buffer's arrays, each with its output of the envs. None, unless all fit."""
        columns, outputs = dict(self._steps.layout.columns), native.step.outputs
        if not outputs or columns["rew"].shape != outputs["rew"].shape:
            return []
        given = {key: outputs[key] for key in ("terminated", "truncated")}
        given["info"] = {**outputs.get("info", {}), "env_id": self._steps.all_envs}
        rew, given["obs_next"] = columns.pop("rew"), outputs["obs"]
        pairs = alike(columns, given)
        return pairs and [*pairs, (rew, outputs["rew"])]

    def _add_native_step(
        self, table: Table, native: NativeEnvs, results: list[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        table.assign(self._reached, Reached.STEPPED_NATIVELY)
        native.step.add_to(table)
        native.step.add_output_check(table)
        for target, source in results:
            table.copy(target, source)
        table.assign(self._reached, Reached.STEPPED)

    def _add_restart(self, table: Table, native: NativeEnvs) -> None:
        assert self._finished is not None
        done, envs, now = self._writer.done, self._steps.all_envs, self._now
        closing = self._finished.table(done)
        if (state := self.acting.carry(now.state)) is not None:
            for array in leaves(state):
                closing.copy(done, array, envs, None)
        closing.add_to(table, len(envs))
        table.copy(native.restarts, done)
        table.assign(self._reached, Reached.RESTARTED)
        native.restart.add_to(table)
        native.restart.add_output_check(table)
        outputs = native.restart.outputs
        if not (outputs and (pairs := alike(now.obs, outputs["obs"]))):
            table.stop()
            return
        first = {"obs_next": outputs["obs"], "info": outputs.get("info", {})}
        checks = self._writer.checks.table(self._steps.layout.columns | first, done, done, now.mask)
        seeing = NativeTable(checks)
        for target, source in pairs:
            seeing.copy(done, target, envs, source)
        seeing.add_to(table, len(envs))


def _rows_of(series: Series) -> np.ndarray:
    """Take `[step, env]` as one axis."""
    steps = series.take()
    return steps.reshape(len(steps) * len(series.cell), *steps.shape[2:])
