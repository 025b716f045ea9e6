"""The Trainer: one resumable step, and the loop that repeats it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Self, overload

from rlkit.checks import check_flag, check_instances, check_optional_count, check_path
from rlkit.data import CollectStats
from rlkit.data.collect.protocol import Collecting
from rlkit.distributed import WorkerCollector
from rlkit.errors import InexactResumeWarning, LearnerError
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy.cost_limits import NO_DATASET, limits_of
from rlkit.policy.global_generators import reseed, seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import COLLECTOR_HOOKS, Callback, Hooks, as_callbacks
from rlkit.trainer.checkpointer import Checkpointer
from rlkit.trainer.description import describe
from rlkit.trainer.envs import assign_attribute
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.evaluator import Evaluation
from rlkit.trainer.evaluation.schedule import EvaluationSchedule
from rlkit.trainer.evaluation.score import Score
from rlkit.trainer.finding import Saved, find
from rlkit.trainer.folder import RunFolder
from rlkit.trainer.interrupts import HeldSignals
from rlkit.trainer.learners.leader import Leader, Plan
from rlkit.trainer.learners.member import Parts
from rlkit.trainer.limits import Limits
from rlkit.trainer.logging.health import Health
from rlkit.trainer.logging.loggers import Logger
from rlkit.trainer.logging.plain_data import with_safe_names
from rlkit.trainer.logging.progress import Progress
from rlkit.trainer.logging.record import Result, Totals
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.schedules import Curve, Schedule
from rlkit.trainer.sources.agents import agent_source
from rlkit.trainer.sources.base import Source, source_for
from rlkit.trainer.warmup import iteration_for

KEEP_CHECKPOINTS = 3
_FIXED = ("policy", "source", "callbacks", "score", "recipe", "keep_checkpoints", "iteration_steps")
_NEEDS_FOLDER = "checkpoint_every and keep_checkpoints need a run_dir to write to."


class Trainer:
    """Drives a policy, and owns the run's counters, schedules, evaluation, logs and checkpoints.

    Args:
        policy: A `BasePolicy` or a `MultiAgentPolicy`.
        collector: A collector with a buffer, or a `Source` for another way to get data.
        schedules: For float hyperparameters, by name. They span `schedule_steps`.
        iteration_steps: Env steps in an off-policy iteration.
        count_steps_by: "env" or "agent": the steps that limits and schedules count.
        warmup_steps: Steps in which the actor stays as it is. Over as many again it is eased in.
        score: The metric that the best checkpoint and `target_return` go by.
        run_dir: The folder for logs and checkpoints. Without it, no files are written.
        keep_checkpoints: How many stay of those written each `checkpoint_every` steps; None: all.
        checkpoint_buffer: False leaves the replay buffer out of checkpoints. This and
            `checkpoint_every` are attributes too, which may be assigned during a run.
        resume: A checkpoint to start from. Only then may `run_dir` hold a run: its own.
        recipe: Internal: how `rlkit.train` built the parts, kept in checkpoints for `rlkit.load`.
        learners: Internal: how it starts the further learners of `num_learners`.

    Raises:
        ValueError: If an argument could not take effect, or no episode could have the `score`.
        FileExistsError: If `run_dir` holds another run.
    """

    policy: Any
    """The policy, or set of policies, that was given."""
    config: dict[str, Any]
    """The run's settings, as in config.json."""
    result: Result | None
    """The record of the latest iteration."""
    stop_reason: str | None
    """What ended the latest `run`: the name of a limit, "stop" or "signal"."""

    # Settings and handles belong to this process. The policy is saved beside the trainer.
    _unsaved: ClassVar[tuple[str, ...]] = (
        *("policy", "callbacks", "loggers", "progress", "recipe", "config"),
        *("score", "warmup_steps", "stop_reason", "_folder", "_hooks", "_checkpointer"),
        *("checkpoint_every", "checkpoint_buffer", "_evaluations", "_health", "_added"),
        *("_restored_at", "_is_sampling", "_is_running", "_is_logging", "_is_closed", "_leader"),
    )

    def __init__(
        self,
        policy: Trainable,
        collector: Collecting | Source,
        *,
        schedules: Mapping[str, object] | None = None,
        schedule_steps: int | None = None,
        iteration_steps: int | None = None,
        count_steps_by: str = "env",
        warmup_steps: int | None = None,
        evaluation: Evaluation | None = None,
        score: str | None = None,
        callbacks: Callback | Iterable[Callback] = (),
        loggers: Logger | Iterable[Logger] = (),
        progress: bool = True,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int | None = KEEP_CHECKPOINTS,
        checkpoint_buffer: bool = True,
        resume: Saved | None = None,
        recipe: dict[str, Any] | None = None,
        learners: Plan | None = None,
    ) -> None:
        if isinstance(policy, type) or not isinstance(policy, Trainable):
            raise TypeError(f"Trainer needs an instance of a BasePolicy subclass, not {policy!r}.")
        if not isinstance(evaluation, Evaluation | None):
            raise TypeError(f"evaluation must be an Evaluation(env, ...), not {evaluation!r}.")
        self.policy, self.recipe = policy, recipe
        choose_source = agent_source if isinstance(policy, MultiAgentPolicy) else source_for
        self.source = choose_source(self.policy, collector, iteration_steps)
        if (inputs := getattr(self.collector, "inputs", None)) is not None:
            policy.input_transforms.source = inputs  # it carries what wrappers do to its inputs
        self.score, self.progress = Score(score), check_flag("progress", progress)
        self.callbacks = as_callbacks(callbacks)
        self.loggers: tuple[Logger, ...] = check_instances("loggers", loggers, Logger)
        self.warmup_steps = check_optional_count("warmup_steps", warmup_steps, 0) or 0
        if self.warmup_steps and not getattr(policy, "has_actor", False):
            raise ValueError(f"warmup_steps has no effect: {type(policy).__name__} has no Actor.")
        self.totals = totals = Totals(count_steps_by)
        keep = check_optional_count("keep_checkpoints", keep_checkpoints)
        if run_dir is None and keep != KEEP_CHECKPOINTS:
            raise ValueError(_NEEDS_FOLDER)
        path = None if run_dir is None else check_path("run_dir", run_dir)
        self._folder = folder = None if path is None else RunFolder(path, keep, totals)
        self.checkpoint_every, self.checkpoint_buffer = checkpoint_every, checkpoint_buffer
        if evaluation is not None:
            if evaluation.video_every is not None and run_dir is None:
                raise ValueError("video_every needs a run_dir to write to.")
            evaluation.join(policy, self.collector, self.score.is_against_random)

        span = check_optional_count("schedule_steps", schedule_steps)
        self.scheduler = Scheduler(policy, schedules or {}, span)
        self.limits = Limits()
        self.result = self.stop_reason = None
        self._is_sampling = self._is_running = self._is_logging = self._is_closed = False
        self._restored_at = totals.snapshot()
        self._added: dict[str, list[float]] = {}
        self._hooks = hooks = Hooks(self.callbacks, self)
        hooks.methods["on_checkpoint"].append(self._log_checkpoint)
        self._health = Health(policy, self.collector, totals, recipe or {})
        own_parts = Parts(self.policy, self.source, self.scheduler, totals)
        self._leader = leader = learners and Leader(
            learners, own_parts, self, self.callbacks, hooks, self.warmup_steps
        )
        states = CallbackStates(self.callbacks)
        self._checkpointer = Checkpointer(self, *own_parts, hooks, states, recipe, folder, leader)
        save = partial(self._checkpointer.save, with_buffer=False)
        copies = partial(EvaluationCallbacks, self.callbacks, self)
        self._evaluations = EvaluationSchedule(
            evaluation, policy, totals, self.score, hooks, folder, save, copies
        )
        self._check_score()
        self._check_cost_limits()

        # Before restoring: a collector with no hooks drops what they kept about open episodes.
        own = getattr(self.collector, "hooks", None)
        if self.collector is not None and (joined := hooks.after(own)) is not own:
            self.collector.hooks = joined
        if (found := None if resume is None else find(resume)) is not None:
            self.restore(found)
        if evaluation is not None:  # only now has a loaded set its mappings
            evaluation.check_hyperparameters(policy)
        self.config = describe(policy, self._settings())
        if folder is not None:
            folder.open(self.config, None if found is None else found.run_dir)

    def __setattr__(self, name: str, value: object) -> None:
        """A setting that is assigned takes effect, or is refused."""
        if name == "checkpoint_every":
            if (value := check_optional_count(name, value)) and self._folder is None:
                raise ValueError(_NEEDS_FOLDER)
        elif name == "checkpoint_buffer":
            if not (value := check_flag(name, value)) and not self.source.replays:
                raise ValueError("checkpoint_buffer has no effect: this run has no replay buffer.")
        elif name in _FIXED and "config" in vars(self):
            raise AttributeError(f"{name} is fixed once a trainer is built. Make or load another.")
        super().__setattr__(name, value)

    @property
    def collector(self) -> Any:
        return self.source.collector

    @property
    def evaluation(self) -> Evaluation | None:
        return self._evaluations.evaluation

    @property
    def env_steps(self) -> int:
        return self.totals.env_steps

    @property
    def steps(self) -> int:
        """What `run(steps=)` counts: env or agent steps, and gradient steps on a dataset alone."""
        return self.totals.steps

    @property
    def iteration(self) -> int:
        return self.totals.iterations

    @property
    def schedule_steps(self) -> int | None:
        return self.scheduler.span

    @property
    def run_dir(self) -> Path | None:
        return None if self._folder is None else self._folder.path

    def run(
        self,
        steps: int | None = None,
        *,
        iterations: int | None = None,
        seconds: float | None = None,
        target_return: float | None = None,
    ) -> Result | None:
        """Iterate until a limit is reached, and return the latest record.

        Limits are totals since the start of the run; with none, the last ones given hold.
        `target_return` goes by the run's `score`. Ctrl-C saves, and then raises as usual.
        """
        if (limits := Limits(steps, iterations, seconds, target_return)).given():
            self.limits = limits
        elif not self.limits.given():
            raise ValueError("Say when to stop: give steps, iterations, seconds or target_return.")
        if self.limits.target_return is not None and self.collector is None and not self._evaluates:
            raise ValueError("target_return needs eval_every: an offline run plays no episodes.")
        if self.scheduler.span is None and self.limits.steps:
            self.scheduler.set_span(self.limits.steps)
        self.stop_reason = self._reached()
        if self.stop_reason is not None:
            return self.result
        if self.limits.steps is not None:
            self.scheduler.warn_if_decayed(self.limits.steps - 1)
        with HeldSignals() as signals, self._working(), ExitStack() as cleanup:
            cleanup.enter_context(seeded_globals(self.policy.seed, "iteration", self.iteration))
            cleanup.callback(self._evaluations.close)
            cleanup.callback(setattr, self, "_is_running", False)
            self._is_running = True
            bar = Progress(self.totals, self.limits.steps) if self.progress else None
            if bar is not None:
                cleanup.callback(bar.close)
            while self.stop_reason is None:
                result = self._step(in_run=True)
                if bar is not None:
                    bar.show(result)
                reason = "signal" if signals.received else self._reached()
                self.stop_reason = self.stop_reason or reason
                if self.stop_reason is None:
                    reseed(self.policy.seed, "iteration", self.iteration)
            if not signals.received:
                self._evaluations.wait()
            self._checkpointer.save_to_folder(self.checkpoint_buffer)
        if 0 < self.steps <= self.warmup_steps and self.limits.spent(self.totals):
            warnings.warn(
                f"The run stopped within its warm-up of {self.warmup_steps:,} steps, so the actor "
                "has learnt nothing yet. Run for longer, or lower warmup_steps.",
                stacklevel=2,
            )
        return self.result

    def step(self) -> Result:
        """Do one iteration, with the evaluation, logs and checkpoint that fall due in it."""
        with self._working(), seeded_globals(self.policy.seed, "iteration", self.iteration):
            return self._step(in_run=False)

    def stop(self) -> None:
        """End `run` after the present iteration."""
        self.stop_reason = "stop"

    def add_metric(self, name: str, value: float) -> None:
        """Report a number in `result["metrics"]`. Several in one iteration are averaged."""
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a string, not {name!r}.")
        self._added.setdefault(name, []).append(float(value))

    def schedule(self, name: str, schedule: Schedule | Curve | str) -> None:
        """Set or replace the schedule of a float hyperparameter."""
        self.scheduler.add(name, schedule, self.totals.steps)

    def set_env_attr(self, name: str, value: object) -> None:
        """Assign an attribute of every training env, wherever it runs. It is saved with the run.

        The envs of evaluation stay as they were made, so that scores can be compared.
        """
        if self.collector is None:
            raise ValueError("This run learns from a dataset alone, so it has no envs to change.")
        assign_attribute(self.collector.env, name, value)
        if self._leader is not None:
            self._leader.set_env_attr(name, value)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        steps: int | None = None,
        deterministic: bool | None = None,
        hyperparameters: Mapping[str, object] | None = None,
        seed: int | None = None,
        video: str | os.PathLike[str] | None = None,
        log: bool = False,
    ) -> CollectStats:
        """Evaluate the present weights, here and now. The run is left as it was.

        `hyperparameters` take the place of the run's `eval_hyperparameters`. `video` names an .mp4
        or .gif file in which to show the policy as well. With `log`, this is the run's final
        evaluation, which goes to its folder and loggers and so into reports.
        Raises `ValueError` if the run has no env to evaluate on.
        """
        if self.evaluation is None:
            raise ValueError(
                "This run has no env to evaluate on; any that it trains on are in mid-episode. "
                "Pass eval_env= to rlkit.train, or evaluation=Evaluation(env) to Trainer."
            )
        if check_flag("log", log) and self._is_closed and self.loggers:
            raise ValueError("This trainer's loggers are closed. Evaluate before closing it.")
        if video is not None:
            self.evaluation.film(self.policy, video, deterministic, seed, hyperparameters)
        callbacks = EvaluationCallbacks(self.callbacks, self)
        stats = self.evaluation.run(
            self.policy, episodes, steps, deterministic, seed, callbacks, hyperparameters
        )
        if log:
            self._start_loggers()
            summary = self.totals.summarise(stats, self.totals.counts(), limits_of(self.policy))
            if self._folder is not None:
                self._folder.save_final_evaluation(summary)
            for logger in self.loggers:
                logger.write_evaluation(summary)
        return stats

    @overload
    def save(self, path: None = None, *, buffer: bool | None = None) -> bytes: ...
    @overload
    def save(self, path: str | os.PathLike[str], *, buffer: bool | None = None) -> None: ...
    def save(
        self, path: str | os.PathLike[str] | None = None, *, buffer: bool | None = None
    ) -> bytes | None:
        """Write the whole run to one file, or return it as bytes.

        `buffer` says whether a replay buffer goes in; the default is `checkpoint_buffer`.
        """
        self._check_between_iterations("saved")
        file = None if path is None else check_path("The checkpoint's path", path)
        with_buffer = self.checkpoint_buffer if buffer is None else check_flag("buffer", buffer)
        saved = self._checkpointer.save(file, with_buffer)
        if file is not None and self._folder is not None:
            self._folder.ledger.disown(file)
        return saved

    def restore(self, saved: Saved) -> None:
        """Load a checkpoint, from a file, a run folder or bytes, into this trainer's objects.

        Raises `CheckpointError`, and changes nothing, if it is damaged or of another kind of run.
        """
        self._check_between_iterations("restored", self._evaluations.is_reporting)
        found = find(saved)
        self._checkpointer.check_fit(found)
        self._evaluations.close()
        limits = self.limits.given()
        # A hook that rolls the run back must remember that it did, or it would do so for ever.
        reasons = self._checkpointer.restore(found, with_callbacks=not self._is_running)
        if self._is_running:  # it goes on as it was asked to
            self.limits = Limits(**limits)
            self.policy.train()
        self._restored_at = self.totals.snapshot()
        self._added.clear()
        for reason in reasons:
            warnings.warn(f"The resume is inexact: {reason}.", InexactResumeWarning, stacklevel=2)

    def close(self, envs: bool = True) -> None:
        """Close the loggers and the training envs. The policy can still act and be evaluated."""
        if not self._is_closed:
            self._is_closed = True
            with ExitStack() as cleanup:
                if envs:
                    cleanup.callback(self.source.close)
                if self._leader is not None:
                    cleanup.callback(self._leader.close)
                if self.evaluation is not None:
                    cleanup.callback(self.evaluation.close)
                cleanup.callback(self._evaluations.close)
                for logger in self.loggers:
                    cleanup.callback(logger.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trainer of {type(self.policy).__name__} at {self.totals.in_words()}>"

    def _step(self, in_run: bool) -> Result:
        started, totals, steps_before = perf_counter(), self.totals, self.totals.steps
        if self._folder is not None:
            self._folder.catch_up()
        self.scheduler.end_if_pinned()
        if steps_before:
            self.scheduler.warn_if_spanless()
            self.scheduler.warn_if_decayed(steps_before)
        on_update = self._hooks.methods["on_update_end"]
        iteration = iteration_for(self.policy, totals, self.scheduler, on_update, self.warmup_steps)
        self._is_sampling = True
        try:
            (self._leader or self.source).iterate(iteration)
        finally:
            self._is_sampling = False
        iteration.finish()
        trained = perf_counter()
        totals.seconds += trained - started
        self._evaluations.advance(steps_before)
        if in_run and self.limits.spent(totals):  # no later record could carry the result
            self._evaluations.wait()
        evaluated = perf_counter()
        totals.seconds += evaluated - trained

        result = iteration.result(evaluated - started, evaluated - trained, self._restored_at)
        self.result = result
        if isinstance(self.collector, WorkerCollector):
            workers = self.collector.report_workers()
            result["workers"] = self._leader.with_all_workers(workers) if self._leader else workers
            result["data_age"] += result["workers"]["lag"]
        if limits := limits_of(self.policy):
            result["cost_limits"] = limits
        self._take_metrics(result)
        for hook in self._hooks.methods["on_result"]:
            hook(result)
            self._take_metrics(result)
        if self._folder is not None:
            self._folder.log(result)
        for logger in self.loggers:
            logger.write(result)
        if totals.has_passed(self.checkpoint_every, steps_before):
            self._checkpointer.save_to_folder(self.checkpoint_buffer)
        totals.seconds += perf_counter() - evaluated
        self._health.check(result, self.limits.steps)
        if self.evaluation is None or self.evaluation.hooks is None:
            self.score.warn_if_unseen(totals)
        return result

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._is_closed:
            raise ValueError("This trainer is closed, and so are its envs.")
        self._check_between_iterations("stepped")
        with ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(self._folder.writing())
            self._start_loggers()
            # Someone who called policy.eval() to watch it would otherwise train with no exploring.
            if not self.policy.training:
                stack.callback(self.policy.eval)
                self.policy.train()
            try:
                yield
            except LearnerError as error:
                self._checkpointer.rescue(error, self.checkpoint_buffer)
                raise

    def _start_loggers(self) -> None:
        if not self._is_logging:
            for logger in self.loggers:
                logger.start(self.config, self.run_dir)
            self._is_logging = True

    def _log_checkpoint(self, path: Path) -> None:
        for logger in self.loggers:
            logger.write_checkpoint(path)

    def _check_between_iterations(self, done: str, is_busy: bool = False) -> None:
        if self._is_sampling or is_busy:
            advice = "Use the hook on_result."
            raise RuntimeError(f"A run cannot be {done} in the middle of an iteration. {advice}")

    @property
    def _evaluates(self) -> bool:
        return self.evaluation is not None and self.evaluation.is_periodic

    def _reached(self) -> str | None:
        if (target := self.limits.target_return) is not None:
            value = self.score.of_run(self.totals, self._evaluates, limits_of(self.policy))
            if value is not None and value >= target:
                return "target_return"
        return self.limits.spent(self.totals)

    def _check_score(self) -> None:
        """Refuse a score that no episode can have, where no hook or agent may add its own."""
        collecting = [each for each in (self.collector, self.evaluation) if each is not None]
        hooks = [getattr(each, "hooks", None) for each in collecting]
        hooks += [method for name in COLLECTOR_HOOKS for method in self._hooks.methods[name]]
        is_of_agents = isinstance(self.policy, MultiAgentPolicy) and "/" in self.score.metric
        if collecting and not is_of_agents and all(each is None for each in hooks):
            summed = [getattr(each, "info_metrics", None) or () for each in collecting]
            summed.append(limits_of(self.policy))
            self.score.check_among(name for names in summed for name in names)

    def _check_cost_limits(self) -> None:
        policy = self.policy
        if limits_of(policy) and self.source.data is not None:
            raise ValueError(NO_DATASET)
        if isinstance(policy, MultiAgentPolicy):
            for policy_id in policy.holders("cost_limit")[0]:
                if limits_of(policy[policy_id]):
                    raise ValueError(
                        f"cost_limit is for envs with one agent, and {policy_id!r} has one: costs "
                        "are summed over all agents of an episode, so no one policy answers for "
                        "them. Put the cost into the agents' rewards, and watch it by info_metrics."
                    )

    def _settings(self) -> dict[str, object]:
        settings = {**(self.recipe or {}), "schedules": self.scheduler.describe()}
        settings["schedule_steps"] = self.schedule_steps
        settings["evaluation"] = self.evaluation and self.evaluation.settings()
        optional = {"score": self.score.name, "data": self.source.data}
        return settings | {name: value for name, value in optional.items() if value is not None}

    def _take_metrics(self, result: Result) -> None:
        added = {name: sum(values) / len(values) for name, values in self._added.items()}
        result["metrics"] = with_safe_names(result["metrics"] | added)
        self._added.clear()
