"""Collectors: run a policy in envs, fill a buffer and report the finished episodes."""

from collections.abc import Iterable
from numbers import Real
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from rlkit.checks import check_count
from rlkit.data.acting import Acting, CollectorBuffer
from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.data.collect import quotas
from rlkit.data.collect.hooks import Episode, Hooks
from rlkit.data.collect.inputs import CollectorInputs
from rlkit.data.collect.options import CollectOptions, RewardClip
from rlkit.data.collect.preprocess import PreprocessFn
from rlkit.data.collect.rollout import Rollout
from rlkit.data.collect.stats import CollectStats
from rlkit.data.collect.turns import Turns
from rlkit.env.adapting import as_columnar
from rlkit.env.successors import take_over

__all__ = ["AsyncCollector", "CollectStats", "Collector", "Episode"]

_TOTALS = ("collect_step", "collect_episode", "collect_time")


class Collector:
    """Steps envs in lockstep with a policy, and stores each transition in a buffer.

    The constructor resets the envs. A checkpoint of a collector holds its envs, open episodes,
    recurrent state and generator, but not its policy, buffer, hooks or `preprocess_fn`.

    Args:
        policy: A `BasePolicy`.
        env: A single env, an rlkit vector env, an envpool pool or a `gymnasium.vector` env.
        buffer: Has a ring for each env. With None, only statistics are kept.
        preprocess_fn: Called with the keywords `obs, info, env_id` after a reset, and `obs_next,
            rew, done, info, policy, act, env_id` after a step. The keys it returns replace ours.
        exploration_noise: Whether to pass actions through `policy.exploration_noise`.
        seed: For `random=True`. By default it comes from the env's action space, if that was
            seeded, or else from the policy.
        clip_rewards: "sign", or a range `(low, high)`. Reported returns stay unclipped.
        horizon: Truncate episodes at this length, and reset their env.
        soft_horizon: At the horizon, end the episode but let the env go on without a reset.
        whole_episodes: With `n_step`, each env plays on to the end of its episode.
        extra_columns: Any of "episode_id", "step_index", "prev_act" and "prev_rew" to store too.
        info_metrics: Keys of the env's `info`, whose sums over each episode go in `stats.metrics`.
            Those of the policy's `cost_limit` always do.
        hooks: An object with any of the methods `on_episode_start(episode)`,
            `on_episode_step(episode)`, `on_episode_end(episode)`, `on_trajectory(episode, batch)`
            and `on_sample_end(stats)`.

    Raises:
        TypeError: If the env is asynchronous, or the buffer has one ring for several envs.
        ValueError: If the buffer has too few rings, or the env lacks a wrapper of the policy's.
    """

    policy: Acting
    _takes_async_envs: ClassVar[bool] = False
    is_resizing = False
    """Set while a checkpoint of another number of envs is loaded, whose episodes are left out."""

    def __init__(
        self,
        policy: Acting,
        env: object,
        buffer: CollectorBuffer | None = None,
        preprocess_fn: PreprocessFn | None = None,
        exploration_noise: bool = False,
        *,
        seed: int | None = None,
        clip_rewards: RewardClip = None,
        horizon: int | None = None,
        soft_horizon: bool = False,
        whole_episodes: bool = False,
        extra_columns: Iterable[str] = (),
        info_metrics: Iterable[str] = (),
        hooks: object = None,
    ) -> None:
        costs = getattr(policy, "limited_costs", ())
        options = CollectOptions(
            clip_rewards, horizon, soft_horizon, whole_episodes, extra_columns, info_metrics, costs
        )
        if isinstance(policy, type) or not hasattr(policy, "decide"):
            raise TypeError(f"policy is {policy!r}. Pass an instance of a subclass of BasePolicy.")
        if preprocess_fn is not None and not callable(preprocess_fn):
            raise TypeError(f"preprocess_fn is {preprocess_fn!r}. Pass a function, or None.")
        columnar = as_columnar(env)
        if columnar.is_async and not self._takes_async_envs:
            raise TypeError(
                "This env is asynchronous, but Collector steps all envs together. Use "
                "AsyncCollector, or build the env without wait_num, timeout or batch_size."
            )
        self.policy = policy
        self._env = env
        self.env_num = columnar.num_envs
        self.inputs = CollectorInputs(policy, columnar, preprocess_fn, options.clip_rewards)
        self._rollout = Rollout(policy, self.inputs.completed(columnar), options, seed)
        self._run_steps = quotas.run_steps if columnar.is_async else quotas.run_equal_steps
        if whole_episodes:
            self._run_steps = quotas.run_whole_episodes
        self.preprocess_fn = preprocess_fn
        self.exploration_noise = exploration_noise
        # Envs whose state the collector no longer knows; the next `collect` resets them.
        self._stale: np.ndarray | None = None
        self._check_buffer(buffer)
        self.hooks = hooks
        self.reset_stat()
        self.reset_env()
        self.buffer = buffer
        if buffer is not None:
            self.inputs.offer(policy)

    @property
    def env(self) -> Any:
        """The env as it was given. Other envs need another collector."""
        return self._env

    @property
    def buffer(self) -> Any:
        """Where transitions go. Another buffer can be assigned between calls."""
        return self._rollout.writer.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: CollectorBuffer | None) -> None:
        self._check_buffer(buffer)
        if buffer is not self.buffer:
            seed_if_unseeded(buffer, self.policy)
            self._rollout.use_buffer(buffer)

    @property
    def preprocess_fn(self) -> PreprocessFn | None:
        return self.inputs.preprocessor.function

    @preprocess_fn.setter
    def preprocess_fn(self, function: PreprocessFn | None) -> None:
        self.inputs.preprocessor.use(function)
        self._rollout.use_preprocessor(None if function is None else self.inputs.preprocessor)

    @property
    def clip_rewards(self) -> RewardClip:
        return self._rollout.options.clip_rewards

    @property
    def info_metrics(self) -> tuple[str, ...]:
        return self._rollout.options.info_metrics

    @property
    def horizon(self) -> int | None:
        return self._rollout.options.horizon

    @property
    def hooks(self) -> Any:
        return self._rollout.episodes.hooks.hooks

    @hooks.setter
    def hooks(self, hooks: object) -> None:
        self._rollout.use_hooks(Hooks(hooks))

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        *,
        gym_reset_kwargs: dict[str, Any] | None = None,
        equal_share: bool = False,
    ) -> CollectStats:
        """Collect `n_step` transitions or `n_episode` episodes.

        If this raises, the next call cuts the open episodes and resets the envs.

        Args:
            n_step: Each env gives `ceil(n_step / env_num)` transitions.
            n_episode: Exactly so many episodes finish, and then all envs are reset.
            random: Sample the env's action space, under its mask, instead of asking the policy.
            render: Render the envs after each step, and sleep for so many seconds.
            gym_reset_kwargs: Passed to each `env.reset` during this call.
            equal_share: Give each env its own quota of `n_episode`. Without it, envs with short
                episodes give more of them, which biases an evaluation.

        Returns:
            The number of steps, and the episodes that finished.

        Raises:
            TypeError: Unless exactly one of the two counts is given.
            ValueError: If an env returns what the policy cannot read, such as NaN.
        """
        if type(n_step) is not int or n_step < 1 or n_episode is not None or equal_share:
            count, in_episodes = quotas.check_request(n_step, n_episode, equal_share)
            n_step, n_episode = (None, count) if in_episodes else (count, None)
        if render is not None or gym_reset_kwargs is not None:
            _check_extras(render, gym_reset_kwargs)
        policy: Any = self.policy
        if hasattr(policy, "wants_seeding") and policy.wants_seeding():
            # Once for the whole call, as it costs more than a step. That covers the hooks too.
            with policy.seeded_globals():
                options: Any = {"gym_reset_kwargs": gym_reset_kwargs, "equal_share": equal_share}
                return Collector.collect(self, n_step, n_episode, random, render, **options)
        self._rollout.prepare(policy, self.exploration_noise, random, render, gym_reset_kwargs)
        return self._collect(n_step, n_episode, equal_share, None)

    def _collect(
        self, n_step: int | None, n_episode: int | None, equal_share: bool, turns: Turns | None
    ) -> CollectStats:
        started = perf_counter()
        rollout, recorder = self._rollout, self._rollout.writer.recorder
        try:
            if self._stale is not None:
                rollout.reset(self._stale)
                self._stale = None
            if n_step is not None:
                self._run_steps(rollout, n_step)
            elif n_episode is not None:
                self._run_episodes(n_episode, equal_share)
            elif turns is not None:
                turns.run(rollout)
            if rollout.episodes.held:
                recorder.flush()
        except BaseException:
            if turns is None or turns.was_stepping(rollout):
                # The envs may have moved without the collector seeing where to.
                self._stale = rollout.all_envs
            raise
        finally:
            if recorder.observed:
                recorder.show_observed()
            if rollout.record_costs is not None:
                rollout.record_costs(rollout.stats.log.take_new())
            seconds = perf_counter() - started - (turns.other_seconds if turns else 0)
            stats = rollout.stats.log.report(seconds)
            self.collect_step += stats.n_collected_steps
            self.collect_episode += stats.n_collected_episodes
            self.collect_time += stats.collect_time
            if turns is not None:  # Its earlier turns have succeeded in any case.
                self.inputs.moved()
        self.inputs.moved(stats.n_collected_steps)
        if (on_sample_end := rollout.episodes.hooks.on_sample_end) is not None:
            on_sample_end(stats)
        return stats

    def is_plain(self) -> bool:
        """Whether `run_natively`, called next, can stand for so many calls of `collect`."""
        rollout, collect = self._rollout, getattr(self.collect, "__func__", None)
        if collect is not Collector.collect or self._run_steps is not quotas.run_equal_steps:
            return False
        if rollout.episodes.hooks.on_sample_end is not None or not rollout.env.can_pause:
            return False
        policy: Any = self.policy
        rollout.prepare(policy, self.exploration_noise, False, None, None)
        return self._stale is None and not policy.wants_seeding() and rollout.may_loop()

    def run_natively(self, turns: Turns) -> CollectStats:
        """Take all of `turns` in one native call."""
        return self._collect(None, None, False, turns)

    def reset(
        self, reset_buffer: bool = True, gym_reset_kwargs: dict[str, Any] | None = None
    ) -> None:
        """Reset the envs, the totals and, unless told not to, the buffer."""
        self.reset_env(gym_reset_kwargs)
        if reset_buffer:
            self.reset_buffer()
        self.reset_stat()

    def reset_env(self, gym_reset_kwargs: dict[str, Any] | None = None) -> None:
        """Start new episodes. The last stored transition of each open one becomes truncated."""
        _check_extras(None, gym_reset_kwargs)
        rollout = self._rollout
        rollout.prepare(self.policy, False, False, None, gym_reset_kwargs)
        self._stale = rollout.all_envs
        rollout.reset(rollout.all_envs)
        rollout.writer.recorder.show_observed()
        self._stale = None
        self.inputs.moved()

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        """Empty the buffer. Open episodes go on."""
        self._rollout.episodes.held.clear()
        if self.buffer is not None:
            self.buffer.reset(keep_statistics=keep_statistics)

    def reset_stat(self) -> None:
        """Zero the totals `collect_step`, `collect_episode` and `collect_time`."""
        self.collect_step = self.collect_episode = 0
        self.collect_time = 0.0

    def buffer_size_for(self, n_step: int) -> int:
        """The total size of a vector buffer that holds all that one `collect(n_step)` can store."""
        options, env = self._rollout.options, self._rollout.env
        share = -(-check_count("n_step", n_step) // self.env_num)
        if not options.whole_episodes:
            # One async env may outrun all others. Envs that cannot pause step on while the slowest
            # spends up to every other step on a reset.
            most = n_step if env.is_async else share if env.can_pause else 2 * share
            return most * self.env_num
        limits = [limit for limit in (options.horizon, env.max_episode_steps) if limit]
        if not limits:
            raise ValueError(
                "whole_episodes=True needs room for the longest episode, but the env declares no "
                "time limit. Set `horizon` to the longest episode that you expect."
            )
        return (share - 1 + min(limits)) * self.env_num

    def _run_episodes(self, count: int, equal_share: bool) -> None:
        rollout, carries_over = self._rollout, self._takes_async_envs
        unshared = quotas.run_episodes if carries_over else quotas.run_exact_episodes
        (quotas.run_equal_episodes if equal_share else unshared)(rollout, count)
        if not carries_over or (equal_share and not rollout.env.can_pause):
            rollout.reset(rollout.all_envs)

    def _check_buffer(self, buffer: CollectorBuffer | None) -> None:
        if buffer is None:
            return
        if isinstance(buffer, type) or not hasattr(buffer, "buffer_num"):
            raise TypeError(f"buffer is {buffer!r}. Pass one of rlkit's replay buffers, or None.")
        if buffer.buffer_num < self.env_num:
            kind = TypeError if buffer.buffer_num == 1 else ValueError
            raise kind(
                f"This {type(buffer).__name__} can keep the episodes of {buffer.buffer_num} env(s) "
                f"apart, but there are {self.env_num}. Use a vector buffer, such as "
                f"VectorReplayBuffer(total_size={buffer.maxsize}, buffer_num={self.env_num})."
            )

    def _save_state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _TOTALS},
            **self._rollout.saved(),
            **self.inputs.preprocessor.saved(),
            "stale": [] if self._stale is None else self._stale.tolist(),
        }

    def _load_state(self, tree: dict[str, Any]) -> None:
        # The cut and the reset wait for the next `collect`, as the buffer may be restored later.
        rollout = self._rollout
        if self.is_resizing:  # Only what outlasts episodes is taken.
            rollout.stats.next_id = tree["tally"]["next_id"]
            rollout.random_actions.rng = rng = tree["rng"]
            take_over(self.env, tree["env"], int(rng.integers(2**63)))
            stale = rollout.all_envs
        else:
            stale = np.array(sorted({*rollout.load(tree), *tree["stale"]}), np.int64)
        everyone = len(stale) == self.env_num
        self._stale = rollout.all_envs if everyone else stale if len(stale) else None
        for name in _TOTALS:
            setattr(self, name, tree[name])
        self.inputs.preprocessor.load(tree)
        self.inputs.moved()


class AsyncCollector(Collector):
    """A collector that acts in whichever envs are ready, while the others are still stepping.

    It gives at least the count asked for, resets nothing at the end of a call, and carries the
    envs in flight over to the next one.
    """

    _takes_async_envs = True


def _check_extras(render: object, gym_reset_kwargs: object) -> None:
    if render is not None and not (isinstance(render, Real) and float(render) >= 0):
        raise ValueError(f"render is {render!r}. Give the seconds to sleep after each frame.")
    if gym_reset_kwargs is not None and not isinstance(gym_reset_kwargs, dict):
        raise TypeError(
            f"gym_reset_kwargs is {gym_reset_kwargs!r}. Give a dict of keywords for `env.reset`."
        )
