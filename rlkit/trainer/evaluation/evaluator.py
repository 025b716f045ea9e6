"""Measures a policy on envs of its own, leaving no trace on the run."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from rlkit.checks import check_count, check_flag, check_optional_count, check_optional_flag
from rlkit.data import CollectStats
from rlkit.data.collect.function_state import FunctionState, with_own_data
from rlkit.data.collect.info_metrics import check_names
from rlkit.data.collect.inputs import reads_rewards, transforms_of
from rlkit.data.collect.protocol import Collecting
from rlkit.env import BaseVectorEnv, atari_ids, make_envs, tensor_ids
from rlkit.env.adapting import as_vector_env
from rlkit.env.agents import has_agents
from rlkit.env.foreign import is_live
from rlkit.env.sharing import check_apart, kept_apart
from rlkit.env.statistics.access import EnvStatistics
from rlkit.multiagent.against_random import with_games_against_random
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.seeding import derive_seed
from rlkit.trainer.envs import (
    check_actions_fit,
    check_agents_fit,
    collector_class,
    place_envs,
    seed_envs,
    time_limit,
)
from rlkit.trainer.evaluation import video
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.overrides import Overrides

Seed = int | None

EPISODES = 10
MOST_ENVS = 10
MOST_ROWS = 128
"""Of a tensor env, whose rows cost next to nothing."""
FALLBACK_HORIZON = 10_000
"""A deterministic policy can circle for ever in an env with no time limit."""


class Evaluation:
    """How and when a run is evaluated.

    Results depend on the weights alone, so a checkpoint has nothing to save here.

    Args:
        env: An id or a function, from which each evaluation makes fresh envs with the same seeds;
            or a live env, which is reseeded.
        every: Steps between evaluations; or else `every_iterations`. With neither, none are due.
        episodes: In each evaluation, 10 by default; or else so many env `steps`.
        hyperparameters: Values that the policy has only while it is evaluated, such as
            `{"epsilon": 0.01}` beside `deterministic=False`. One that acting does not read is
            refused or, where that is the user's code, warned of.
        horizon: Cut episodes at this length.
        parallel: Evaluate in another process, while training goes on.
        hooks: As for a Collector; so are `preprocess_fn`, `clip_rewards` and `info_metrics`, which
            are by default those of training. Reported returns stay unclipped.
        against_random: Whether many agents also play random ones. By default, in a zero-sum game.
        video_every: Steps between videos, of `video_episodes` episodes, in the run's folder.
        **env_options: Go to `make_envs`.
    """

    def __init__(
        self,
        env: object,
        *,
        every: int | None = None,
        every_iterations: int | None = None,
        episodes: int | None = None,
        steps: int | None = None,
        num_envs: int | None = None,
        deterministic: bool = True,
        hyperparameters: Mapping[str, object] | None = None,
        horizon: int | None = None,
        parallel: bool = False,
        seed: int = 0,
        hooks: object = None,
        preprocess_fn: Callable[..., Any] | None = None,
        clip_rewards: str | tuple[float, float] | None = None,
        info_metrics: Iterable[str] | None = None,
        against_random: bool | None = None,
        video_every: int | None = None,
        video_episodes: int = 1,
        video_format: str = "mp4",
        **env_options: object,
    ) -> None:
        self.env: Any = (env := tensor_ids.as_maker(env))
        self.every = check_optional_count("eval_every", every)
        self.every_iterations = check_optional_count("eval_every_iterations", every_iterations)
        self.episodes, self.steps = _amount(episodes, steps) or (EPISODES, None)
        self.num_envs = check_optional_count("eval_num_envs", num_envs)
        self.deterministic = check_flag("eval_deterministic", deterministic)
        self.hyperparameters = Overrides(hyperparameters).values
        self._accepted: dict[str, object] = {}
        self.horizon = check_optional_count("eval_horizon", horizon)
        self.parallel = check_flag("eval_parallel", parallel)
        self.seed = check_count("seed", seed, 0)
        self.hooks, self.preprocess_fn, self.clip_rewards = hooks, preprocess_fn, clip_rewards
        self.info_metrics = None if info_metrics is None else check_names(info_metrics)
        self.against_random = check_optional_flag("eval_against_random", against_random)
        self.video_every = check_optional_count("video_every", video_every)
        self.video_episodes = check_count("video_episodes", video_episodes)
        self.video_format = video.check_format(video_format)
        self.env_options: dict[str, Any] = env_options
        self._policy: Any = None
        self._training_env: Any = None
        self._evaluators: dict[bool, Any] = {}
        self._kept: dict[int, BaseVectorEnv] = {}
        if not (isinstance(env, str) or callable(env) or is_live(env)):
            raise TypeError(f"The env to evaluate on must be an id, a function or an env: {env!r}.")
        if every is not None and every_iterations is not None:
            raise ValueError("Give eval_every (env steps) or eval_every_iterations, not both.")
        if parallel and not self.is_periodic:
            raise ValueError("eval_parallel has no effect without eval_every.")
        if is_live(env) and (parallel or num_envs is not None or env_options):
            wanted = "parallel" if parallel else next(iter(env_options), "num_envs")
            raise ValueError(
                f"Evaluation with {wanted} makes its own envs, but was given a live one. "
                "Give an id or a function that makes an env."
            )

    @property
    def is_periodic(self) -> bool:
        return self.every is not None or self.every_iterations is not None

    def join(self, policy: Trainable, collector: Collecting | None, against_random: bool) -> None:
        """Become part of a run: take what must be the same here from its collector; try an env."""
        self.against_random = against_random or self.against_random
        if collector is not None:
            if is_live(self.env):
                check_apart(self.env, collector.env)
            self._training_env = collector.env
        for name in ("preprocess_fn", "clip_rewards", "info_metrics"):
            if getattr(self, name) is None:
                setattr(self, name, getattr(collector, name, None))
        if self.video_every is not None or self.is_periodic:
            self._try_env(policy)

    def close(self) -> None:
        """Called as its run closes. It can still evaluate afterwards."""

    def _try_env(self, policy: Trainable) -> None:
        """Make and reset an env, so that a wrong setting stops a run at its start."""
        draws = self.video_every is not None
        with seeded_globals(self.seed, "evaluation"), ExitStack() as stack:
            try:
                envs = self._trial_envs(stack, policy, draws)
                self._collector(self._evaluator(policy, self.deterministic), envs, hooks=self.hooks)
                if draws:
                    if has_agents(envs):  # their collector resets them only when it collects
                        envs.reset()
                    video.frame_of(envs)
            except (TypeError, ValueError) as error:
                error.add_note("This is about the env to evaluate on.")
                raise

    def check_hyperparameters(self, policy: Trainable) -> None:
        """Raise `ValueError` unless evaluating `policy` reads all of `hyperparameters`."""
        if self.hyperparameters != self._accepted:
            self._check_read(policy, Overrides(self.hyperparameters), self.deterministic)
            self.accept_hyperparameters()

    def accept_hyperparameters(self) -> None:
        """Check them no more. Those of a saved run may name a policy that has since left it."""
        self._accepted = dict(self.hyperparameters)

    def run(
        self,
        policy: Trainable,
        episodes: int | None = None,
        steps: int | None = None,
        deterministic: bool | None = None,
        seed: int | None = None,
        callbacks: EvaluationCallbacks | None = None,
        hyperparameters: Mapping[str, object] | None = None,
    ) -> CollectStats:
        """Play the policy, which is not changed. The arguments override this object's own."""
        episodes, steps = _amount(episodes, steps) or (self.episodes, self.steps)
        hooks = self.hooks if callbacks is None else callbacks.after(self.hooks, policy)
        with self._overrides(policy, hyperparameters, deterministic).applied(policy):
            return self._play(policy, episodes, steps, deterministic, seed, hooks)

    def film(
        self,
        policy: Trainable,
        file: object,
        deterministic: bool | None = None,
        seed: Seed = None,
        hyperparameters: Mapping[str, object] | None = None,
    ) -> CollectStats:
        """Write `video_episodes` episodes of one env to an .mp4 or .gif file."""
        path = video.check_file(file)
        with self._overrides(policy, hyperparameters, deterministic).applied(policy):
            return self._play(policy, None, None, deterministic, seed, film=path)

    def _overrides(
        self, policy: Trainable, given: Mapping[str, object] | None, deterministic: bool | None
    ) -> Overrides:
        """Those that are `given` for one evaluation, or else this object's own."""
        if given is None:
            self.check_hyperparameters(policy)
            return Overrides(self.hyperparameters)
        deterministic = self.deterministic if deterministic is None else deterministic
        self._check_read(policy, overrides := Overrides(given), deterministic)
        return overrides

    def _check_read(self, policy: Trainable, overrides: Overrides, deterministic: bool) -> None:
        if not overrides.values:
            return
        self._evaluator(policy, check_flag("deterministic", deterministic))
        with seeded_globals(self.seed, "evaluation"), ExitStack() as stack:
            envs = self._trial_envs(stack, policy)
            # Not a subclass's collector, which may keep what it plays.
            collector_for = partial(Evaluation._collector, self, envs=envs)
            overrides.check_read(policy, deterministic, collector_for)

    def _play(
        self,
        policy: Trainable,
        episodes: int | None,
        steps: int | None,
        deterministic: bool | None,
        seed: int | None,
        hooks: object = None,
        film: Path | None = None,
    ) -> CollectStats:
        seed = self.seed if seed is None else check_count("seed", seed, 0)
        deterministic = self.deterministic if deterministic is None else deterministic
        env_seed, policy_seed, global_seed = (
            derive_seed(seed, "evaluation", part) for part in ("envs", "policy", "globals")
        )
        evaluator = self._evaluator(policy, check_flag("deterministic", deterministic))
        evaluator.reseed(policy_seed)
        with seeded_globals(global_seed, "evaluation"), ExitStack() as stack:
            envs = self._envs(stack, self._count(episodes), env_seed, film is not None)
            if film is not None:
                hooks = stack.enter_context(video.filming(envs, film))
                episodes = self.video_episodes * len(envs)
            _lend_statistics(stack, policy, envs)
            guarded = time_limit(envs) is None and self.horizon is None and steps is None
            options = {"hooks": hooks, "horizon": FALLBACK_HORIZON if guarded else self.horizon}
            collector = self._collector(evaluator, envs, seed=policy_seed, **options)
            # A collector of many agents always shares the episodes equally.
            share: Any = {} if has_agents(envs) else {"equal_share": episodes is not None}
            stats = collector.collect(steps, episodes, **share)
            if has_agents(envs) and film is None and self.against_random is not False:
                always = bool(self.against_random)
                stats = with_games_against_random(stats, collector, steps, episodes, always)
        if guarded and stats.lens.max() >= FALLBACK_HORIZON:
            warnings.warn(
                f"An evaluation episode was cut after {FALLBACK_HORIZON:,} steps, because the env "
                "declares no time limit. Set eval_horizon to choose the length, or horizon if the "
                "policy is a saved one.",
                stacklevel=4,
            )
        return stats

    def settings(self) -> dict[str, Any]:
        """The arguments, as config.json shows them."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _count(self, episodes: int | None) -> int:
        are_rows = tensor_ids.names_one(self.env) and not any(
            self.env_options.get(name) for name in ("wrappers", "vectorize", "num_agents")
        )
        return min(episodes or 1, MOST_ROWS if are_rows else MOST_ENVS)

    def _trial_envs(
        self, stack: ExitStack, policy: Trainable, draws: bool = False
    ) -> BaseVectorEnv:
        """Few, for a check; but of a tensor env those that evaluations will go on to use."""
        count = self._count(self.episodes) if tensor_ids.names_one(self.env) else 1
        _lend_statistics(stack, policy, envs := self._envs(stack, count, 0, draws))
        return envs

    def _envs(self, stack: ExitStack, count: int, seed: int, draws: bool = False) -> BaseVectorEnv:
        """One if it `draws`, else `num_envs` or `count`. Those made here close with the stack."""
        env, count, options = self.env, self.num_envs or count, self.env_options
        if is_live(env):
            seed_envs(envs := as_vector_env(env), seed)
            return envs
        if draws:
            count, options = 1, video.drawing_options(env, options)
        elif count in self._kept:
            self._kept[count].seed(seed)
            return self._kept[count]
        is_here = options.get("vectorize") in (None, "dummy")
        if callable(env) and is_here and self._training_env is not None:
            env = kept_apart(env, self._training_env)
        with video.headless() if draws else nullcontext():
            envs = make_envs(env, count, seed, **options)
        is_fixed = tensor_ids.names_one(self.env) and not draws
        if is_fixed and tensor_ids.is_tensor_vector(envs) and not envs.get_env_attr("per_env")[0]:
            # After a reset nothing is left of their past, and new ones would be compiled anew.
            return self._kept.setdefault(count, envs)
        return stack.enter_context(envs)

    def _collector(self, evaluator: Any, envs: BaseVectorEnv, **options: Any) -> Any:
        self._check_kind(envs)
        carried, function = transforms_of(evaluator).present(), self.preprocess_fn
        if carried.preprocessed:  # It may keep statistics or frames, which are those of training.
            function = with_own_data(function)
            FunctionState(function).write(carried.preprocess_state)
        if function is not None:
            options["preprocess_fn"] = function
        options["clip_rewards"] = self.clip_rewards or carried.clip_rewards
        options["info_metrics"] = self.info_metrics or ()
        place_envs(envs, self._policy)
        collector = collector_class(envs)(evaluator, envs, **options)
        check_actions_fit(self._policy, envs)
        return collector

    def _check_kind(self, envs: BaseVectorEnv) -> None:
        check_agents_fit(self._policy, envs)
        if has_agents(envs):
            return
        if self.against_random:
            raise ValueError(
                "Games against random play need a PettingZoo env. Leave out eval_against_random, "
                "and any score that names them."
            )
        if atari_ids.is_raw(self.env) and self.preprocess_fn is None:
            own = getattr(self._policy, "observation_space", None)
            if own is not None and own.shape != envs.single_observation_space.shape:
                raise ValueError(
                    f"The policy observes {own}, but {self.env} gives "
                    f"{envs.single_observation_space}. For the frames that rlkit.train learns "
                    f'from, write "{atari_ids.PREFIX}{self.env}".'
                )

    def _evaluator(self, policy: Trainable, deterministic: bool) -> Any:
        """Kept between evaluations, since each new one compiles its acting step."""
        if policy is not self._policy:
            self._policy, self._evaluators = policy, {}
        if deterministic not in self._evaluators:
            self._evaluators[deterministic] = policy.evaluator(deterministic=deterministic)
        return self._evaluators[deterministic]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": None, "_training_env": None, "_evaluators": {}, "_kept": {}}


def _lend_statistics(stack: ExitStack, policy: Trainable, envs: BaseVectorEnv) -> None:
    """Until the stack closes, the envs' wrappers use what those of training have learnt.

    Returns are in the env's own units, which stay the same from one evaluation to the next,
    unless the policy reads its rewards and so needs those of training.
    """
    learnt = transforms_of(policy).present(again=True).learnt
    stack.enter_context(EnvStatistics(envs).borrowing(learnt, not reads_rewards(policy)))


def _amount(episodes: int | None, steps: int | None) -> tuple[int | None, int | None] | None:
    if episodes is not None and steps is not None:
        raise ValueError("Evaluate for a number of episodes or of steps, not both.")
    if episodes is None and steps is None:
        return None
    return check_optional_count("episodes", episodes), check_optional_count("steps", steps)
