"""Checks, counts and stores the step in a `StepBuffer`, and makes it the envs' present state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlkit.capture.table import Table
from rlkit.data.buffers.native_table import DOUBT, SOME_DONE, NativeTable
from rlkit.data.collect.env_state import EnvState
from rlkit.data.collect.episode_stats import EpisodeStats
from rlkit.data.collect.faults import Checks, check_rewards
from rlkit.data.collect.hooks import FollowedEpisodes
from rlkit.data.collect.recorder import Destination, Recorder, write_enabled
from rlkit.env.step_buffer import EMPTY, Layout, StepBuffer
from rlkit.spaces import Columns, leaves_with_paths, take

_MAX_BINDINGS = 256


@dataclass(slots=True, eq=False)
class Binding:
    """The way of one layout of arrays to the buffer."""

    columns: dict[str, Columns]  # Of a transition.
    score: np.ndarray
    table: NativeTable
    run: Callable[[], int]
    run_unchecked: Callable[[], int]  # For a step that Python has checked.
    destination: Destination | None
    is_new: bool  # Whether the buffer has yet to see this layout.
    moves_on: bool  # Whether the table makes the next observations the present ones.
    is_complete: bool  # Whether it does everything.
    remainder: Table | None  # What then remains of a step of all envs, unless that takes `write`.
    loop: object = None  # The rollout's table over the same arrays, which goes when this does.


class Writer:
    """Takes each step by one native call, whose table is made once for each layout of the arrays.

    Python does what the table cannot: it explains a fault, shows the buffer the first rows of a
    layout, stores objects, and calls hooks.

    Attributes:
        done: The envs whose stored episode ended with the last step.
        goes_on: To be set for envs whose episode only the collector ends, with no reset.
    """

    def __init__(
        self, steps: StepBuffer, now: EnvState, stats: EpisodeStats, episodes: FollowedEpisodes
    ) -> None:
        self._steps, self._now, self._stats, self._episodes = steps, now, stats, episodes
        self._num_envs = len(steps.all_envs)
        self.recorder = Recorder(episodes, steps.all_envs)
        self.checks = Checks(None, None)
        self.done, self.goes_on, self._live = np.zeros((3, self._num_envs), bool)
        self._bindings: dict[tuple[Layout, ...], Binding] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bindings": {}}  # They hold addresses.

    def use(self, checks: Checks) -> None:
        self.checks, self.recorder.codec = checks, checks.observations
        self.unbind()

    def unbind(self) -> None:
        """Call this after replacing the buffer, the hooks or the episodes' counts."""
        self._bindings.clear()

    def write(self, decided: Layout, added: Layout) -> bool:
        """Take the step, and say whether an episode is done.

        Args:
            decided: The arrays of a bound acting step, if one has acted.
            added: The transition's other columns, such as a decision that was made in Python.

        Raises:
            ValueError: If an env returned what the policy cannot read. Nothing is stored then.
        """
        binding = self.binding(decided, added) or self._bind_new(decided, added)
        steps = self._steps
        if (outcome := self._observing(binding, binding.run)()) == DOUBT:
            if (mask := self._check()) is not None:
                binding.columns["mask_next"][steps.envs] = mask
            outcome = self._observing(binding, binding.run_unchecked)()
        self._stats.log.steps += len(steps.moved)
        if not binding.is_complete:
            self._complete(binding, decided, added)
        return outcome == SOME_DONE

    def binding(self, decided: Layout, added: Layout) -> Binding | None:
        """That for the arrays as they are now, unless `write` has yet to make it."""
        found = self._bindings.get((self._now.arrays.layout, self._steps.layout, decided, added))
        return None if found and found.destination and found.destination.is_stale() else found

    def _observing(self, binding: Binding, run: Callable[[], int]) -> Callable[[], int]:
        """One of the binding's tables, after which any normalisers see what it has stored."""
        if self.recorder.observe is None or binding.destination is None:
            return run
        return partial(self._run_and_observe, run, binding.columns["obs"])

    def _run_and_observe(self, run: Callable[[], int], obs: Columns) -> int:
        obs = take(obs, moved := self._steps.moved)  # The table may overwrite them.
        if (outcome := run()) != DOUBT and len(moved):
            self.recorder.note(obs)
        return outcome

    def _check(self) -> np.ndarray | None:
        """Raises if the step is at fault, or else returns the mask of the envs that made it."""
        steps, envs = self._steps, self._steps.envs
        rows = take(steps.layout.columns, envs)
        final = (rows["terminated"] | rows["truncated"]) & ~self.goes_on[envs]
        step_numbers = (self._stats.lens[envs] + 1) * steps.real[envs]
        check_rewards(envs, rows["rew"], step_numbers)
        self.checks.check_costs(envs, rows["info"], step_numbers)
        seen = rows["obs_next"], rows["info"], self._now.mask_width
        return self.checks.check_observations(envs, *seen, final, step_numbers)

    def _complete(self, binding: Binding, decided: Layout, added: Layout) -> None:
        steps, now, columns = self._steps, self._now, binding.columns
        if self._stats.info_sums:
            self._stats.add_infos(steps.layout.columns["info"], steps.real)
        if len(moved := steps.moved):
            if binding.destination is not None and binding.destination.needs_python:
                binding.destination.complete(moved)
            if self._episodes.hooks.follows_episodes:
                self._episodes.step(moved, columns, binding.score)
            if binding.destination is None and self.recorder.wants_rows:
                write_enabled(self.recorder, take(columns, moved), moved)
                if binding.is_new:
                    self._bind(decided, added, "mask_next" in columns, is_new=False)
        # A final mask may allow nothing, yet an env that resets itself needs one more action.
        # So the policy goes on seeing the step before, until the new episode replaces it.
        envs, mask = steps.envs, columns.get("mask_next")
        if mask is not None and 1 in self.done.tobytes():
            envs = self._live.nonzero()[0]
        if not binding.moves_on:
            now.see(envs, take(columns["obs_next"], envs), take(mask, envs))
        if decided is EMPTY:
            now.see_info(envs, take(columns["info"], envs))

    def _bind_new(self, decided: Layout, added: Layout) -> Binding:
        results = self._steps.layout.columns
        if results["terminated"].ndim > 1 or results["truncated"].ndim > 1:
            raise ValueError("The envs must return one flag each as terminated and as truncated.")
        if (mask := self._check()) is not None:
            self._now.expect_masks(mask.shape[1])
        self._stats.infos.read(results["info"], self._num_envs)  # refuses what it could not sum
        reshaped = self._stats.reshape_for(results["score" if "score" in results else "rew"])
        if reshaped or len(self._bindings) >= _MAX_BINDINGS:
            self.unbind()
        return self._bind(decided, added, mask is not None, is_new=True)

    def _bind(self, decided: Layout, added: Layout, has_mask: bool, is_new: bool) -> Binding:
        steps, stats, seen = self._steps, self._stats, self._now.arrays.layout
        results, mask = steps.layout.columns, None
        columns = {"obs": seen.columns["obs"], **decided.columns, **added.columns}
        for key in ("rew", "terminated", "truncated", "obs_next", "info"):
            columns.setdefault(key, results[key])
        following = {"obs": results["obs_next"]}
        if has_mask:
            columns["mask"] = seen.columns["mask"]
            columns["mask_next"] = following["mask"] = mask = np.ones_like(columns["mask"])

        ends, rest = NativeTable(), NativeTable()
        flags = results["terminated"], results["truncated"], self.goes_on, self.done, self._live
        ends.find_ends(steps.stepped, *flags)
        checks = self.checks.table(results, steps.stepped, self._live, mask)
        score = results["score" if "score" in results else "rew"]  # The rewards that are reported.
        rest.count(steps.real, score, stats.returns, stats.lens)
        destination = None if is_new else self.recorder.destination({**columns, "done": self.done})
        if destination is not None:
            rest = NativeTable(rest, destination.table(steps.real))
        is_stored = not destination.needs_python if destination else not self.recorder.wants_rows
        pairs, moving, remainder = alike(seen.columns, following), NativeTable(), Table()
        for target, source in pairs:
            moving.copy(self._live if has_mask else steps.stepped, target, steps.all_envs, source)
        if is_stored:
            rest = NativeTable(rest, moving)
        elif destination is not None:
            remainder.call(partial(destination.complete, steps.all_envs))
            moving.add_to(remainder, self._num_envs)
        if stats.info_sums:
            remainder.call(partial(stats.add_infos, results["info"], steps.real))

        is_bound = decided is not EMPTY and not self._episodes.hooks.follows_episodes
        moves_on = bool(pairs) and is_stored
        loops = bool(pairs) and is_bound and (is_stored or destination is not None)
        table = NativeTable(ends, checks, self.checks.cost_table(results["info"], steps.real), rest)
        runners = [each.runner(self._num_envs) for each in (table, NativeTable(ends, rest))]
        is_complete = moves_on and is_bound and not stats.info_sums
        state = is_new, moves_on, is_complete, remainder if loops else None
        binding = Binding(columns, score, table, runners[0], runners[1], destination, *state)
        self._bindings[seen, steps.layout, decided, added] = binding
        return binding


def alike(targets: Columns, sources: Columns) -> list[tuple[np.ndarray, np.ndarray]]:
    """The arrays of both in pairs, or none unless all can be copied as bytes."""
    ours, theirs = dict(leaves_with_paths(targets)), dict(leaves_with_paths(sources))
    pairs = [(ours[path], theirs[path]) for path in ours] if ours.keys() == theirs.keys() else []
    fit = ((a.shape, a.dtype) == (b.shape, b.dtype) and not a.dtype.hasobject for a, b in pairs)
    return pairs if all(fit) else []
