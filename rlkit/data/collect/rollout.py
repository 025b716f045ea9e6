"""The episodes in flight, and the one routine that moves them on by a step."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.data.acting import Acting, BoundActing, CollectorBuffer
from rlkit.data.collect.env_state import EnvState
from rlkit.data.collect.episode_stats import EpisodeStats
from rlkit.data.collect.faults import Checks
from rlkit.data.collect.hooks import FollowedEpisodes, Hooks
from rlkit.data.collect.inexact_resume import unsaved_rows, warn_inexact
from rlkit.data.collect.info_metrics import Metrics, read_success
from rlkit.data.collect.options import CollectOptions
from rlkit.data.collect.preprocess import Preprocessor
from rlkit.data.collect.random_actions import RandomActions, codec_for
from rlkit.data.collect.step_loop import Reached, StepLoop
from rlkit.data.collect.writer import Writer
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.step_buffer import EMPTY, NOBODY, EnvArrays, Layout, StepBuffer
from rlkit.errors import CheckpointError
from rlkit.spaces import Columns, as_objects, holds_objects, put_rows, take
from rlkit.spaces.masks import AUTO

_MAX_BOUND = 8

# Env ids: those that made a real transition, those whose stored episode ended with it, and those
# whose reported episode did. The last two differ where a game has several lives.
Outcome = tuple[np.ndarray, np.ndarray, np.ndarray]


class Rollout:
    """Joins a policy, envs and a buffer for one step at a time.

    The policy acts on the arrays of an `EnvState`, the envs write into a `StepBuffer`, and a
    `Writer` checks and stores both. Where nothing needs Python between steps, a `StepLoop` takes
    many of them in one call, with the same results.

    Flags have an entry for every env, whichever were stepped.
    They are searched as bytes, which at these sizes is ten times faster than `any()`.
    """

    def __init__(
        self, policy: Acting, env: ColumnarEnv, options: CollectOptions, seed: int | None
    ) -> None:
        self.env, self.options = env, options
        self._steps = StepBuffer(env.num_envs, options.costs)
        self.all_envs = self._steps.all_envs
        self._now, self._added = EnvState(self._steps), EnvArrays(self.all_envs)
        self.stats = EpisodeStats(env.num_envs, options.info_metrics)
        self.episodes = FollowedEpisodes(self.stats)
        self.writer = Writer(self._steps, self._now, self.stats, self.episodes)
        self.record_costs: Callable[[Metrics], None] | None = None
        spaces = [policy.action_space if space is None else space for space in env.action_spaces]
        self.random_actions = RandomActions(spaces, seed, getattr(policy, "seed", None))
        self._preprocessor: Preprocessor | None = None
        self._mask_key: str | None = None
        self._tracks_episodes = options.numbers_episodes
        self._stores_unclipped = False
        # Envs that reset themselves, and whose next row is a first observation.
        self._waiting = np.zeros(env.num_envs, bool)
        self._in_flight = np.zeros(env.num_envs, bool)
        self.left = np.zeros((), np.int64)  # The steps that a `StepLoop` has yet to take.
        self._counted: np.ndarray | None = None  # Whose episodes are reported, if not everyone's.
        self._sent: Columns = None  # What was decided for the envs in flight.
        self._acting: BoundActing | None = None
        self._bound: dict[Layout, BoundActing | None] = {}  # A reset may give other dtypes.

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bound": {}, "_acting": None}

    def use_buffer(self, buffer: CollectorBuffer | None) -> None:
        self.writer.recorder.buffer, self.writer.recorder.has_written = buffer, False
        self._stores_unclipped = getattr(buffer, "keeps_unclipped_rewards", False)
        self.writer.unbind()

    def use_hooks(self, hooks: Hooks) -> None:
        self.episodes.use(hooks)
        self._tracks_episodes = hooks.follows_episodes or self.options.numbers_episodes
        self.writer.unbind()

    def use_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        self._preprocessor = preprocessor
        self._now.info()
        self._steps.clear()  # The envs must not write into arrays that a function has laid out.

    def prepare(
        self,
        policy: Acting,
        exploration_noise: bool,
        random: bool,
        render: float | None,
        reset_kwargs: dict[str, Any] | None,
    ) -> None:
        """Take the settings that hold for one call of the collector."""
        self._policy, self._exploration_noise, self._random = policy, exploration_noise, random
        self._render, self._reset_kwargs = render, reset_kwargs
        self._acting_on: Layout | None = None
        writer, mask_key = self.writer, getattr(policy, "mask_key", AUTO)
        if policy.observation_codec is not writer.checks.observations or mask_key != self._mask_key:
            actions = codec_for(self.random_actions.spaces[0], mask_key)
            writer.use(Checks(policy.observation_codec, actions, self.options.costs))
            self._mask_key = mask_key
        self._reads_previous = policy.reads_previous
        self._amends_steps = render or self._reads_previous or self.options.amends_steps
        observe = policy.record_observations if policy.records_observations else None
        writer.recorder.observe = observe
        if costs := self.options.costs:  # The collector may have been given another policy since.
            are_its_own = costs == getattr(policy, "limited_costs", ())
            learns = are_its_own and writer.recorder.buffer is not None
            self.record_costs = getattr(policy, "record_costs", None) if learns else None

    def ready(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """The envs, among those wanted, that can take an action."""
        idle = ~self._in_flight if wanted is None else wanted & ~self._in_flight
        return idle.nonzero()[0] if 0 in idle.tobytes() else self.all_envs

    def reset(self, envs: np.ndarray) -> None:
        """Break off the episodes of `envs`, and start new ones."""
        if envs is self.all_envs:
            self._now.state = self._now.previous = None
        self._abandon(envs)
        self._begin(envs, *self.env.reset(envs, **self._reset_kwargs or {}))
        self._in_flight[envs] = False

    def run(self, count: int, stopped: StepLoop | None = None) -> list[np.ndarray]:
        """`step` all envs so many times. Returns who moved in each step in which not all did.

        Args:
            stopped: A loop that has been left in the first of those steps.
        """
        partial = []
        while count:
            if stopped is None and (loop := self.loop()) is not None:
                count = self._run_loop(loop, count, stops_at_ends=False)
                stopped = loop if count else None
                continue
            if stopped is None:
                self.step(self.all_envs)
            elif stopped.reached:
                self._finish_step(stopped)
            else:
                stopped = None
                continue
            count, stopped = count - 1, None
            if self._steps.moved is not self.all_envs:
                partial.append(self._steps.moved)
        return partial

    def play_on(self, envs: np.ndarray) -> np.ndarray:
        """Step `envs` at least once, and at most until an episode ends. Returns whose did."""
        if envs is not self.all_envs or (loop := self.loop()) is None:
            return self.step(envs)[2]
        self._run_loop(loop, sys.maxsize, stops_at_ends=True)
        return self._finish_step(loop) if loop.reached else NOBODY

    def has_free_envs(self) -> bool:
        """Whether stepping all envs costs less than stepping some, and leaves nothing behind."""
        is_unseen = self.writer.recorder.buffer is None and self.may_loop()
        return is_unseen and self.env.native() is not None

    def play_beside(self, wanted: np.ndarray) -> np.ndarray:
        """`play_on` for the envs that are `wanted`. The others play too, but count for nothing."""
        log, self._counted = self.stats.log, wanted
        before = log.steps
        try:
            return self.play_on(self.all_envs)
        finally:
            self._counted = None
            log.steps = before + (log.steps - before) // len(wanted) * int(wanted.sum())

    def _run_loop(self, loop: StepLoop, count: int, stops_at_ends: bool) -> int:
        """Returns how many of the steps it has not completed."""
        self.left[()] = count
        loop.enter(stops_at_ends)
        try:
            loop.run()
        finally:
            loop.leave()
        return self.left.item()

    def may_loop(self) -> bool:
        """Whether nothing in the settings of this call needs Python at every step."""
        if self._acting_on is not self._now.arrays.layout:
            self._bind_acting()
        return not (self._acting is None or self._amends_steps or self._tracks_episodes)

    def loop(self) -> StepLoop | None:
        """The table that takes the next steps, unless the next needs Python all through."""
        if not self.may_loop() or (acting := self._acting) is None:
            return None
        if (binding := self.writer.binding(acting.decided, EMPTY)) is None:
            return None
        if binding.remainder is None:
            return None
        native, loop = None if self._reset_kwargs else self.env.native(), binding.loop
        if not (isinstance(loop, StepLoop) and loop.holds(acting, native)):
            parts = self.writer, binding, (self._steps, self._now, self.stats)
            loop = binding.loop = StepLoop(acting, self.env, native, *parts, self.left)
        return loop

    def _finish_step(self, loop: StepLoop) -> np.ndarray:
        """Complete a step in which a loop has stopped. Returns whose episodes that reports."""
        reached, acting = loop.reached, loop.acting
        if reached == Reached.RESTARTED:
            closed = self.writer.done.nonzero()[0]
            self._begin(closed, *loop.first(closed))
            return NOBODY
        if reached == Reached.ACTED:
            self._now.state = acting.take_outputs()
            self.env.step_into(acting.env_act, self._steps)
        elif reached == Reached.STEPPED_NATIVELY:
            loop.put_native_step()
        some_done = reached == Reached.STORED or self.writer.write(acting.decided, EMPTY)
        return self._turn_over(some_done, None, None)[2]

    def step(self, envs: np.ndarray) -> Outcome:
        """Act in `envs`, and store the transitions that come back."""
        now, steps = self._now, self._steps
        if self._tracks_episodes:
            self._start_episodes(envs)
        if self._acting_on is not now.arrays.layout:
            self._bind_acting()
        rows: dict[str, Columns] | None
        ended = over = None
        if (acting := self._acting) is not None and envs is self.all_envs:
            now.state, now.own_info = acting.act(now.state, now.previous), None
            self.env.step_into(acting.env_act, steps)
            decided, rows = acting.decided, {}
        else:
            decided, (rows, ended) = EMPTY, self._step_unbound(envs)
            if rows is None:
                return NOBODY, NOBODY, NOBODY
        if self._amends_steps:
            ended, over = self._amend(rows, decided, ended)
        if rows:
            self._added.put(rows, steps.envs)
        some_done = self.writer.write(decided, self._added.layout if rows else EMPTY)
        return self._turn_over(some_done, ended, over)

    def _start_episodes(self, envs: np.ndarray) -> None:
        started = self.stats.number(envs[~self._waiting[envs]])
        if self.episodes.hooks.follows_episodes:
            if len(started):
                self.episodes.start(started, self._now.obs, self._now.info())
            self._acting_on = None  # A hook may have changed how the policy acts.

    def _bind_acting(self) -> None:
        self._acting_on = layout = self._now.arrays.layout
        bind = getattr(self._policy, "bind_acting", None)
        if bind is None or self._random or self._preprocessor is not None or self.env.is_async:
            self._acting = None
            return
        earlier = self._bound.get(layout)
        self._acting = bind(layout.columns, self._exploration_noise, earlier)
        if self._acting is not earlier:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            self._bound[layout] = self._acting

    def _step_unbound(
        self, envs: np.ndarray
    ) -> tuple[dict[str, Columns] | None, np.ndarray | None]:
        """Decide in Python, and fill the step buffer.

        Returns the columns that the envs have not given, or None if no env was ready; and, if
        `preprocess_fn` may have ended episodes, those that the envs ended themselves.
        """
        steps, env, ended = self._steps, self.env, None
        rows, actions = self._decide(envs) if len(envs) else ({}, NOBODY)
        if envs is self.all_envs and self._preprocessor is None and not env.is_async:
            env.step_into(actions, steps)
            return rows, None
        if env.is_async and len(envs):
            self._sent = put_rows(self._sent, envs, rows, len(self.all_envs))
            self._in_flight[envs] = True
        step = env.step(actions, envs)
        if env.is_async:
            if not len(envs := step.ids):
                return None, None
            self._in_flight[envs] = False
            rows = take(self._sent, envs)
        if self._preprocessor is not None:
            ended = np.zeros_like(self._waiting)
            ended[envs] = step.terminated | step.truncated
            step, rows = self._preprocessor.edit_step(step, rows)
        if envs is not self.all_envs and holds_objects(self._now.obs):
            # A few envs' observations may stack where all do not.
            step = step if holds_objects(step.obs) else step._replace(obs=as_objects(step.obs))
        steps.put_step(step, envs)
        return rows, ended

    def _decide(self, envs: np.ndarray) -> tuple[dict[str, Columns], Columns]:
        """The columns that are known before the step, and the envs' actions."""
        now, policy = self._now, self._policy
        mask, carried = take(now.mask, envs), (now.info(), now.state, now.previous)
        if self._random:
            actions = self.random_actions.sample(envs, mask)
            return {"act": policy.map_action_inverse(actions)}, actions
        info, state, previous = carried if envs is self.all_envs else take(carried, envs)
        previous = previous if self._reads_previous else None
        act, actions, state, columns = policy.decide(
            take(now.obs, envs), info, mask, state, previous, self._exploration_noise
        )
        if state is not None or now.state is not None:
            now.keep_state(envs, state)
        is_read = self.writer.recorder.wants_rows or self._preprocessor is not None
        return {"act": act, **columns} if is_read else {"act": act}, actions

    def _amend(
        self, rows: dict[str, Columns], decided: Layout, ended: np.ndarray | None
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Apply the options to a step that is not yet counted, and add their columns to `rows`.

        Returns `ended`, as for `_end_episodes`, and any envs that have reached the horizon.
        """
        steps, options, stats = self._steps, self.options, self.stats
        results, envs, over = steps.layout.columns, steps.envs, None
        if self._render:
            self.env.render()
            time.sleep(self._render)
        if options.horizon is not None:
            self.writer.goes_on.fill(False)
            if 1 in (reached := (stats.lens >= options.horizon - 1) & steps.real).tobytes():
                over, terminated, truncated = reached, results["terminated"], results["truncated"]
                ended = (terminated | truncated) & steps.stepped if ended is None else ended
                truncated |= over & ~terminated
                self.writer.goes_on[:] = over & ~ended & options.soft_horizon
        if options.clip_rewards is not None and not self._stores_unclipped:
            rows["rew"] = options.clip(results["rew"].take(envs, 0))
        if "episode_id" in options.extra_columns:
            rows["episode_id"] = stats.ids[envs]
        if "step_index" in options.extra_columns:
            rows["step_index"] = stats.lens[envs]
        if self._reads_previous or options.stores_previous:
            act = rows["act"] if decided is EMPTY else take(decided.columns["act"], envs)
            rew = rows["rew"] if "rew" in rows else options.clip(results["rew"].take(envs, 0))
            previous = self._now.swap_previous(envs, (act, rew))
            for key, column in zip(("prev_act", "prev_rew"), previous, strict=True):
                if self._reads_previous or key in options.extra_columns:
                    rows[key] = column
        return ended, over

    def _turn_over(
        self, some_done: bool, ended: np.ndarray | None, over: np.ndarray | None
    ) -> Outcome:
        """See to the episodes that began or ended with the step that was just written."""
        moved, fresh = self._steps.moved, self._steps.fresh
        if len(fresh):
            if 0 in (expected := self._waiting.take(fresh)).tobytes():
                self._abandon(fresh[~expected])  # These have lost their episodes.
            self._waiting[fresh] = False
            self._now.forget(fresh)
        return (moved, *self._end_episodes(ended, over)) if some_done else (moved, NOBODY, NOBODY)

    def _end_episodes(
        self, ended: np.ndarray | None, over: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Go on from done rows, and return those envs and the ones whose reported episode is over.

        Some may have lost only a life, or been cut short by the collector. Then `ended` marks the
        rows that the env itself ended, and `over` those at the horizon.
        """
        done, game_over = self.writer.done, self._steps.layout.columns.get("game_over")
        closed, kwargs = done.nonzero()[0], self._reset_kwargs or {}
        if ended is None and game_over is None and not kwargs:
            self._close(closed, closed)
            self._restart(closed)
            return closed, closed
        ended = done if ended is None else ended
        finished = ended if game_over is None else ended & game_over
        reset = done & ~ended
        if over is not None:
            reset = reset & ~over if self.options.soft_horizon else reset | (over & ~finished)
        if kwargs:
            reset = reset | finished
        reported = (finished | reset if over is None else finished | reset | over).nonzero()[0]
        self._close(closed, reported)
        if len(again := (ended & ~reset).nonzero()[0]):
            self._restart(again)
        has_lives = game_over is not None and not self.env.is_async
        if has_lives and len(unfinished := (ended & reset & ~finished).nonzero()[0]):
            self.env.restart(unfinished)  # or the reset below might only begin the next life
        if len(anew := reset.nonzero()[0]) and not self._start_reset(anew, kwargs):
            self._begin(anew, *self.env.reset(anew, **kwargs))
        return closed, reported

    def _close(self, closed: np.ndarray, finished: np.ndarray) -> None:
        if self._counted is not None:
            self.stats.drop(finished[~self._counted[finished]])
            finished = finished[self._counted[finished]]
        if len(finished):
            info = self._steps.layout.columns["info"]
            success = read_success(info, len(self.all_envs)) if len(info) > 1 else None
            metrics = self.stats.measure(finished, success)
            if self.episodes.hooks.follows_episodes:
                metrics = self.episodes.end(finished, metrics)
            self.stats.finish(finished, metrics)
        self._now.forget(closed)

    def _start_reset(self, envs: np.ndarray, kwargs: dict[str, Any]) -> bool:
        """Whether `envs` now reset in the background, so that the others need not wait."""
        if started := self.env.start_reset(envs, **kwargs):
            self._waiting[envs] = self._in_flight[envs] = True
        return started

    def _restart(self, envs: np.ndarray) -> None:
        if self.env.is_async and self._start_reset(envs, {}):
            return
        if (first := self.env.restart(envs)) is None:
            self._waiting[envs] = True
        else:
            self._begin(envs, *first)

    def _begin(self, envs: np.ndarray, obs: Columns, info: dict[str, Columns]) -> None:
        """Take the first observations of new episodes."""
        if self._preprocessor is not None:
            obs, info = self._preprocessor.edit_reset(envs, obs, info)
        now = self._now
        now.see(envs, obs, self.writer.checks.check_observations(envs, obs, info, now.mask_width))
        now.see_info(envs, info)
        self._waiting[envs] = False

    def _abandon(self, envs: np.ndarray) -> None:
        self.writer.recorder.cut(envs)
        self.episodes.drop(envs)
        self.stats.drop(envs)
        self._now.forget(envs)

    def saved(self) -> dict[str, Any]:
        """The episodes in flight, as plain data for a checkpoint."""
        return {
            "env": self.env.snapshot(),
            "now": self._now.saved(),
            **self.stats.saved(),
            **self.episodes.saved(),
            "has_written": self.writer.recorder.has_written,
            "waiting": self._waiting,
            "in_flight": self._in_flight,
            "rng": self.random_actions.rng,
        }

    def load(self, tree: dict[str, Any]) -> list[int]:
        """Go back to `saved`. Returns the envs that could not, and so need a reset."""
        if (saved_envs := len(tree["waiting"])) != len(self.all_envs):
            raise CheckpointError(
                f"The collector was saved with {saved_envs} envs, but this one has "
                f"{len(self.all_envs)}. Build it with {saved_envs}."
            )
        self.stats.load(tree)
        self.writer.unbind()
        reasons = dict.fromkeys(np.flatnonzero(tree["in_flight"]).tolist(), "a step was in flight")
        reasons |= dict.fromkeys(np.flatnonzero(self._in_flight).tolist(), "it is in mid-step")
        reasons |= dict.fromkeys(unsaved_rows(tree["now"]["obs"]), "its observation was not saved")
        reasons |= self.env.restore(tree["env"])
        self._now.load(tree["now"])
        self.episodes.load(tree)
        self.writer.recorder.has_written = tree["has_written"]
        self._waiting = np.array(tree["waiting"], bool)
        self.random_actions.rng = tree["rng"]
        if reasons:
            warn_inexact(reasons)
        return sorted(reasons)
