"""The episodes in flight, and the one routine that moves them on by a step."""

import time
from typing import Any

import numpy as np

from rlkit.data.acting import Acting, Repeating
from rlkit.data.collect.env_state import Situation
from rlkit.data.collect.episode_stats import Tally
from rlkit.data.collect.faults import fault_error, mask_fault, reward_fault
from rlkit.data.collect.hooks import HookCaller
from rlkit.data.collect.info_metrics import read_success
from rlkit.data.collect.options import CollectOptions
from rlkit.data.collect.preprocess import Preprocessor, preprocess_reset, preprocess_step
from rlkit.data.collect.random_actions import RandomActions, codec_for
from rlkit.data.collect.recorder import Recorder
from rlkit.data.collect.rows import as_objects, put_rows, take_rows
from rlkit.data.collect.step_check import GOES_ON, SOME_DONE, UNSURE, example_for, screen
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.spaces import Columns, Fault, ObservationCodec
from rlkit.spaces.masks import AUTO
from rlkit.spaces.observation import all_finite

NOBODY = np.zeros(0, np.int64)

# Env ids: those that made a real transition, those whose stored episode ended with it, and those
# whose reported episode did. The last two differ where a game has several lives.
Outcome = tuple[np.ndarray, np.ndarray, np.ndarray]


class Rollout:
    """Joins a policy, envs and a buffer for one step at a time.

    Passing `all_envs` itself as the ids selects the path that copies nothing. Boolean arrays are
    searched as bytes, which at these sizes is ten times faster than `any()`.
    """

    def __init__(
        self, policy: Acting, env: ColumnarEnv, options: CollectOptions, seed: int | None
    ) -> None:
        self.env = env
        self.options = options
        self.all_envs = np.arange(env.num_envs, dtype=np.int64)
        self.now = Situation(self.all_envs)
        self.tally = Tally(env.num_envs, options.info_metrics)
        self.hooks = HookCaller(self.tally)
        self.recorder = Recorder(self.hooks)
        spaces = [policy.action_space if space is None else space for space in env.action_spaces]
        self.random_actions = RandomActions(spaces, seed, getattr(policy, "seed", None))
        self._look_for_masks(getattr(policy, "mask_key", AUTO))
        self.waiting = np.zeros(env.num_envs, bool)
        """Envs that reset themselves, and whose next row is a first observation."""
        self.in_flight = np.zeros(env.num_envs, bool)
        self.sent: Columns = None
        """What was decided for the envs in flight."""
        self.observation_codec: ObservationCodec | None = None
        self.obs_example: np.ndarray | None = None
        self.staged: tuple[dict[str, Any], np.ndarray] | None = None
        """The rows and the slots that `sprint` uses again and again."""

    def prepare(
        self,
        policy: Acting,
        preprocess_fn: Preprocessor | None,
        exploration_noise: bool,
        random: bool,
        render: float | None,
        reset_kwargs: dict[str, Any] | None,
    ) -> None:
        """Take the settings that hold for one call of the collector."""
        self.policy = policy
        self.preprocess_fn = preprocess_fn
        self.exploration_noise = exploration_noise
        self.random = random
        self.render = render
        self.reset_kwargs = reset_kwargs
        undisturbed = not (random or preprocess_fn or self.hooks.follows_episodes)
        offer = getattr(policy, "repeater", None) if undisturbed else None
        self.repeater: Repeating | None = offer and offer(exploration_noise)
        if (codec := policy.observation_codec) is not self.observation_codec:
            self.observation_codec, self.obs_example = codec, example_for(codec)
            self.staged = None
        if (mask_key := getattr(policy, "mask_key", AUTO)) != self.mask_key:
            self._look_for_masks(mask_key)
        self.reads_previous = policy.reads_previous
        self.recorder.observe = policy.record_observations if policy.records_observations else None

    def ready(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """The envs, among those wanted, that can take an action."""
        idle = ~self.in_flight if wanted is None else wanted & ~self.in_flight
        return idle.nonzero()[0] if 0 in idle.tobytes() else self.all_envs

    def reset(self, envs: np.ndarray) -> None:
        """Break off the episodes of `envs`, and start new ones."""
        if envs is self.all_envs:
            self.now.state = self.now.previous = None
        self._abandon(envs)
        self._begin(envs, *self.env.reset(envs, **self.reset_kwargs or {}))
        self.in_flight[envs] = False

    def step(self, envs: np.ndarray) -> Outcome:
        """Act in `envs`, and store the transitions that come back."""
        if not self.env.is_async:
            rows, actions = self._decide(envs)
            return self.absorb(envs, rows, self.env.step(actions, envs))
        actions = NOBODY
        if len(envs):
            rows, actions = self._decide(envs)
            del rows["obs"]
            self.sent = put_rows(self.sent, envs, rows, len(self.all_envs))
            self.in_flight[envs] = True
        step = self.env.step(actions, envs)
        if not len(step.ids):
            return NOBODY, NOBODY, NOBODY
        self.in_flight[step.ids] = False
        return self.absorb(step.ids, take_rows({"obs": self.now.obs, **self.sent}, step.ids), step)

    def _decide(self, envs: np.ndarray) -> tuple[dict[str, Columns], Columns]:
        """The columns that are known before the step, and the envs' actions."""
        now = self.now
        if self.hooks.follows_episodes or self.options.numbers_episodes:
            started = self.tally.number(envs[~self.waiting[envs]])
            if self.hooks.follows_episodes:
                self.hooks.start(started, now.obs, now.info)
        obs, info, mask, state, previous = now.obs, now.info, now.mask, now.state, now.previous
        if envs is not self.all_envs:
            obs, info, mask, state, previous = take_rows((obs, info, mask, state, previous), envs)
        if self.random:
            actions = self.random_actions.sample(envs, mask)
            return {"obs": obs, "act": self.policy.map_action_inverse(actions)}, actions
        if self.repeater is not None and mask is None and type(obs) is np.ndarray:
            act, actions = self.repeater.act(obs)
            return {"obs": obs, "act": act.copy()}, actions.copy()
        act, actions, state, columns = self.policy.decide(
            obs,
            info,
            mask,
            state,
            previous if self.reads_previous else None,
            self.exploration_noise,
        )
        if state is not None or now.state is not None:
            now.keep_state(envs, state)
        return {"obs": obs, "act": act, **columns}, actions

    def absorb(self, envs: np.ndarray, rows: dict[str, Columns], step: Step) -> Outcome:
        """Check what `envs` returned, complete their rows with it and store them."""
        if self.render:
            self.env.render()
            time.sleep(self.render)
        # Where the collector may end episodes too, `ended` keeps the envs' own verdict.
        ended: Any = None
        over = done = None
        if self.preprocess_fn is not None:
            ended = step.terminated | step.truncated
            step, rows = preprocess_step(self.preprocess_fn, step, rows)
        _, obs, rew, terminated, truncated, info, real, score, game_over = step
        options, now, tally = self.options, self.now, self.tally
        if real is not None and 0 not in real.tobytes():
            real = None
        score = rew if score is None else score
        verdict = UNSURE
        if self.obs_example is not None and type(step) is Step:
            parts = (step, envs, tally.returns, tally.lens, self.waiting, self.obs_example, None)
            verdict = screen(id(parts))
        if verdict == UNSURE:
            self._check(envs, obs, rew, real, terminated, truncated)
            tally.add(envs, score, real)
            verdict = SOME_DONE if 1 in terminated.tobytes() + truncated.tobytes() else GOES_ON
        if tally.info_sums is not None:
            tally.info_sums.add(envs, info, real)

        if options.horizon is not None and (over := self._at_horizon(envs, real)) is not None:
            ended = terminated | truncated if ended is None else ended
            truncated = truncated | (over & ~terminated)
        if verdict == SOME_DONE or over is not None:
            done = terminated | truncated
        if envs is not self.all_envs and _is_ragged(now.obs) and not _is_ragged(obs):
            obs = as_objects(obs)  # A few envs' observations may stack where all do not.
        rows["rew"] = rew if options.clip_rewards is None else options.clip(rew)
        rows["terminated"], rows["truncated"] = terminated, truncated
        rows["obs_next"], rows["info"] = obs, info
        unmasked = now.mask is None and type(obs) is not dict and self.maskless.issuperset(info)
        if unmasked and envs is self.all_envs:
            now.obs, now.info = obs, info
        elif (mask := self._find_mask(envs, obs, info)) is None:
            now.see(envs, obs, info, None)
        else:
            rows["mask"], rows["mask_next"] = now.mask_of(envs, mask.shape[1]), mask
            goes_on = over & ~ended if over is not None and options.soft_horizon else None
            self._see_masked(envs, rows, real, done if goes_on is None else done & ~goes_on)
        if self.reads_previous or options.extra_columns:
            self._add_history(envs, rows)

        moved, kept = envs, None
        if real is not None:
            kept = self._keep_real(envs, real)
            moved = envs.take(kept)
        if count := len(moved):
            if self.hooks.follows_episodes:
                if kept is not None:
                    rows, score, kept = take_rows(rows, kept), score.take(kept, 0), None
                self.hooks.step(rows, moved, score)
            if kept is None:
                self.recorder.record(rows, moved)
            else:
                self.recorder.record_some(rows, moved, kept, len(envs))
            tally.steps += count
        if done is None:
            return moved, NOBODY, NOBODY
        closed = envs[done]
        success = read_success(info, len(envs)) if len(info) > 1 else None
        if ended is None and game_over is None and not self.reset_kwargs:
            self._close(closed, closed, None if success is None else success[done])
            self._restart(closed)
            return moved, closed, closed
        ended = done if ended is None else ended
        return moved, closed, self._end_unevenly(envs, done, ended, game_over, over, success)

    def _check(
        self,
        envs: np.ndarray,
        obs: Columns,
        rew: np.ndarray,
        real: np.ndarray | None,
        *ends: np.ndarray,
    ) -> None:
        if not all_finite(rew):
            raise self._error(reward_fault(rew), envs, real, counted=False)
        codec = self.observation_codec
        # Final observations are judged less strictly, which takes longer.
        if codec and codec.find_fault(obs) and (fault := codec.find_fault(obs, ends[0] | ends[1])):
            raise self._error(fault, envs, real, counted=False)

    def _keep_real(self, envs: np.ndarray, real: np.ndarray) -> np.ndarray:
        """The positions of the rows that are real. The other rows start episodes."""
        fresh = envs[~real]
        expected = self.waiting.take(fresh)
        if 0 in expected.tobytes():
            self._abandon(fresh[~expected])
        self.waiting[fresh] = False
        self.now.forget(fresh)
        return real.nonzero()[0]

    def _at_horizon(self, envs: np.ndarray, real: np.ndarray | None) -> np.ndarray | None:
        over = self.tally.lens[envs] >= self.options.horizon
        if real is not None:
            over &= real
        return over if 1 in over.tobytes() else None

    def _look_for_masks(self, mask_key: str) -> None:
        self.mask_key = mask_key
        self.mask_codec = codec_for(self.random_actions.spaces[0], mask_key)
        self.maskless: set[str] = set()
        """Keys of `info` that are known to hold no mask."""

    def _find_mask(self, envs: np.ndarray, obs: Columns, info: Columns) -> np.ndarray | None:
        if self.mask_codec is None:
            return None
        is_known = self.maskless.issuperset(info)
        may_have_mask = type(obs) is dict or not is_known
        if may_have_mask and (mask := self.mask_codec.find_mask(obs, info)) is not None:
            return mask
        if self.now.mask is not None:
            return np.ones((len(envs), self.now.mask.shape[1]), bool)
        if not is_known:
            self.mask_codec.masks.check_optional()
            self.maskless |= self.mask_codec.masks.maskless_keys(info)
        return None

    def _find_blocked(self, mask: np.ndarray | None) -> int | None:
        if mask is None or self.mask_codec is None:
            return None
        return self.mask_codec.find_blocked(mask)

    def _see_masked(
        self,
        envs: np.ndarray,
        rows: dict[str, Columns],
        real: np.ndarray | None,
        final: np.ndarray | None,
    ) -> None:
        seen = rows["obs_next"], rows["info"], rows["mask_next"]
        if final is not None:
            # A final mask may allow nothing, yet an env that resets itself needs one more action.
            # So the policy goes on seeing the step before, until the new episode replaces it.
            live = (~final).nonzero()[0]
            envs, real, seen = take_rows((envs, real, seen), live)
        if len(envs) and (row := self._find_blocked(seen[2])) is not None:
            raise self._error(mask_fault(row), envs, real, counted=True)
        self.now.see(envs, *seen)

    def _add_history(self, envs: np.ndarray, rows: dict[str, Columns]) -> None:
        extra = self.options.extra_columns
        if "episode_id" in extra:
            rows["episode_id"] = self.tally.ids[envs]
        if "step_index" in extra:
            rows["step_index"] = self.tally.lens[envs] - 1
        if self.reads_previous or self.options.stores_previous:
            previous = self.now.swap_previous(envs, (rows["act"], rows["rew"]))
            for key, column in zip(("prev_act", "prev_rew"), previous, strict=True):
                if self.reads_previous or key in extra:
                    rows[key] = column

    def _end_unevenly(
        self,
        envs: np.ndarray,
        done: np.ndarray,
        ended: np.ndarray,
        game_over: np.ndarray | None,
        over: np.ndarray | None,
        success: np.ndarray | None,
    ) -> np.ndarray:
        """Go on from done rows of which some may be lost lives, or cut short by the collector.

        `ended` marks the rows that the env itself ended, and `over` those at the horizon. Returns
        the envs whose reported episode has finished.
        """
        finished = ended if game_over is None else ended & game_over
        reset = done & ~ended
        if over is not None:
            reset = reset & ~over if self.options.soft_horizon else reset | (over & ~finished)
        if self.reset_kwargs:
            reset = reset | finished
        finished = finished | reset if over is None else finished | reset | over
        self._close(envs[done], envs[finished], None if success is None else success[finished])
        if len(again := envs[ended & ~reset]):
            self._restart(again)
        if len(anew := envs[reset]) and not self._start_reset(anew, self.reset_kwargs or {}):
            self._begin(anew, *self.env.reset(anew, **self.reset_kwargs or {}))
        return envs[finished]

    def _close(self, closed: np.ndarray, finished: np.ndarray, success: np.ndarray | None) -> None:
        if len(finished):
            measured = self.tally.measure(finished, success)
            if self.hooks.follows_episodes:
                self.hooks.end(finished, measured)
            else:
                for name, values in measured.items():
                    self.tally.metrics.setdefault(name, []).extend(values)
            self.tally.finish(finished)
        self.now.forget(closed)

    def _start_reset(self, envs: np.ndarray, kwargs: dict[str, Any]) -> bool:
        """Whether `envs` now reset in the background, so that the others need not wait."""
        if started := self.env.start_reset(envs, **kwargs):
            self.waiting[envs] = self.in_flight[envs] = True
        return started

    def _restart(self, envs: np.ndarray) -> None:
        if self.env.is_async and self._start_reset(envs, {}):
            return
        first = self.env.restart(envs)
        if first is None:
            self.waiting[envs] = True
        else:
            self._begin(envs, *first)

    def _begin(self, envs: np.ndarray, obs: Columns, info: Columns) -> None:
        """Take the first observations of new episodes."""
        if self.preprocess_fn is not None:
            obs, info = preprocess_reset(self.preprocess_fn, envs, obs, info)
        if self.observation_codec is not None and (fault := self.observation_codec.find_fault(obs)):
            raise fault_error(fault, envs[fault.row], 0)
        mask = self._find_mask(envs, obs, info)
        if mask is not None and (row := self._find_blocked(mask)) is not None:
            raise fault_error(mask_fault(row), envs[row], 0)
        self.now.see(envs, obs, info, mask)
        self.waiting[envs] = False

    def _abandon(self, envs: np.ndarray) -> None:
        self.recorder.cut(envs)
        self.hooks.drop(envs)
        self.tally.drop(envs)
        self.now.forget(envs)

    def _error(
        self, fault: Fault, envs: np.ndarray, real: np.ndarray | None, counted: bool
    ) -> ValueError:
        env = envs[fault.row]
        is_reset = real is not None and not real[fault.row]
        return fault_error(fault, env, 0 if is_reset else self.tally.lens[env] + (not counted))


def _is_ragged(obs: Columns) -> bool:
    return isinstance(obs, np.ndarray) and obs.dtype == object
