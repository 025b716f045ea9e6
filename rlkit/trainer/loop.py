"""The Trainer: one resumable step, and the loop that repeats it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Self, overload

from rlkit.checks import check_flag, check_optional_count, check_path
from rlkit.data import CollectStats
from rlkit.errors import InexactResumeWarning
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import reseed, seeded_globals
from rlkit.trainer import callbacks as callback_hooks
from rlkit.trainer import checkpointer as saving
from rlkit.trainer import config, env_attributes
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import Callback
from rlkit.trainer.envs import follow_envs
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.evaluator import Evaluation
from rlkit.trainer.evaluation.schedule import EvaluationRounds
from rlkit.trainer.evaluation.score import Score
from rlkit.trainer.finding import Saved, find
from rlkit.trainer.folder import RunFolder
from rlkit.trainer.interrupts import HeldSignals
from rlkit.trainer.limits import Limits
from rlkit.trainer.logging.health import Health
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.logging.loggers import Logger, as_loggers
from rlkit.trainer.logging.plain_data import with_safe_names
from rlkit.trainer.logging.progress import Progress
from rlkit.trainer.logging.record import Result, Totals
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.agents import agent_source
from rlkit.trainer.sources.base import source_for
from rlkit.trainer.warmup import WarmupIteration

KEEP_CHECKPOINTS = 3


class Trainer:
    """Drives a policy, and owns the run's counters, schedules, evaluation, logs and checkpoints.

    `collector` is a Collector with a buffer, or a `Source` for another way to get data. `resume`
    is a checkpoint to start from; only then may `run_dir` hold a run, the checkpoint's own.
    `score` names the metric that the best checkpoint and `target_return` go by.
    For `warmup_steps` the actor stays as it is, and over as many again it begins to learn.
    `recipe` is internal: how `rlkit.train` built the parts, kept in checkpoints for `rlkit.load`.
    """

    policy: BasePolicy
    config: dict[str, Any]
    """The run's settings, as in config.json."""
    result: Result | None
    """The record of the latest iteration."""
    stop_reason: str | None
    """What ended the latest `run`: the name of a limit, "stop" or "signal"."""

    # Settings and handles belong to this process. The policy is saved beside the trainer.
    _unsaved: ClassVar[tuple[str, ...]] = (
        *("policy", "evaluation", "callbacks", "loggers", "progress", "recipe", "config"),
        *("checkpoint_every", "checkpoint_buffer", "stop_reason", "_folder", "_hooks"),
        *("_is_sampling", "_is_logging", "_is_closed", "_restored_at", "_saved_at"),
        *("_is_running", "_rounds", "score", "_health", "_added"),
        *("warmup_steps", "_callback_states"),
    )

    def __init__(
        self,
        policy: BasePolicy,
        collector: Any,
        *,
        schedules: Mapping[str, Any] | None = None,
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
    ) -> None:
        if not isinstance(policy, BasePolicy):
            raise TypeError(f"Trainer needs an instance of a BasePolicy subclass, not {policy!r}.")
        self.policy = policy
        choose_source = agent_source if isinstance(policy, MultiAgentPolicy) else source_for
        self.source = choose_source(policy, collector, iteration_steps)
        follow_envs(policy, self.collector)
        self.evaluation = evaluation
        self.score = Score(score)
        self.callbacks = callback_hooks.as_callbacks(callbacks)
        self._callback_states = CallbackStates(self.callbacks)
        self.warmup_steps = check_optional_count("warmup_steps", warmup_steps, 0) or 0
        if self.warmup_steps and not policy.has_actor:
            raise ValueError(f"warmup_steps has no effect: {type(policy).__name__} has no Actor.")
        self.loggers = as_loggers(loggers)
        self.progress = check_flag("progress", progress)
        self.checkpoint_every = check_optional_count("checkpoint_every", checkpoint_every)
        self.checkpoint_buffer = check_flag("checkpoint_buffer", checkpoint_buffer)
        self.recipe = recipe
        keep = check_optional_count("keep_checkpoints", keep_checkpoints)
        if run_dir is None and (checkpoint_every is not None or keep != KEEP_CHECKPOINTS):
            raise ValueError("checkpoint_every and keep_checkpoints need a run_dir to write to.")
        if not checkpoint_buffer and not self.source.replays:
            raise ValueError("checkpoint_buffer has no effect: this run has no replay buffer.")
        if evaluation is not None:
            if not isinstance(evaluation, Evaluation):
                raise TypeError(f"evaluation must be an Evaluation(env, ...), not {evaluation!r}.")
            if self.collector is not None:
                evaluation.join(self.collector)
            if evaluation.video_every is not None and run_dir is None:
                raise ValueError("video_every needs a run_dir to write to.")
            if evaluation.is_periodic or evaluation.video_every is not None:
                evaluation.check(policy)

        span = check_optional_count("schedule_steps", schedule_steps)
        self.scheduler = Scheduler(policy, schedules or {}, span)
        self.totals = Totals(count_steps_by)
        self.limits = Limits()
        self.result = self.stop_reason = None
        self._folder = None if run_dir is None else RunFolder(check_path("run_dir", run_dir), keep)
        self._is_sampling = self._is_running = self._is_logging = self._is_closed = False
        self._restored_at = Totals().mark()
        self._saved_at: int | None = None
        self._hooks = callback_hooks.bind(self.callbacks, self)
        self._rounds = EvaluationRounds(self, self._folder, self._hooks, self.score)
        self._health = Health(self)
        self._added: dict[str, list[float]] = {}

        found = None if resume is None else find(resume)
        # Before restoring: a collector with no hooks drops what they kept about open episodes.
        if self.collector is not None:
            callback_hooks.attach(self._hooks, self.collector)
        if found is not None:
            self.restore(found)
        self.config = config.describe(self)
        if self._folder is not None:
            self._folder.open(self.config, None if found is None else found.run_dir)

    @property
    def collector(self) -> Any:
        return self.source.collector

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
        """
        limits = Limits(steps, iterations, seconds, target_return)
        if limits.given():
            self.limits = limits
        elif not self.limits.given():
            raise ValueError("Say when to stop: give steps, iterations, seconds or target_return.")
        judged = self.collector is not None or (self.evaluation and self.evaluation.is_periodic)
        if self.limits.target_return is not None and not judged:
            raise ValueError("target_return needs eval_every: an offline run plays no episodes.")
        if self.scheduler.span is None and self.limits.steps:
            self.scheduler.set_span(self.limits.steps)
        self.stop_reason = self._reached()
        if self.stop_reason is not None:
            return self.result
        if self.limits.steps is not None:
            self.scheduler.warn_if_decayed(self.limits.steps - 1)
        with HeldSignals() as signals, self._working(), ExitStack() as cleanup:
            cleanup.enter_context(self._seeded("run"))
            cleanup.callback(self._rounds.close)
            cleanup.callback(setattr, self, "_is_running", False)
            self._is_running = True
            bar = None
            if self.progress:
                bar = cleanup.enter_context(closing(Progress(self.totals, self.limits.steps)))
            while self.stop_reason is None:
                reseed(self.policy.seed, "iteration", self.iteration)
                result = self._step(in_run=True)
                if bar is not None:
                    bar.show(result)
                reason = "signal" if signals.received else self._reached()
                self.stop_reason = self.stop_reason or reason
            if not signals.received:
                self._rounds.wait()
            if self._saved_at != self.iteration:
                self._checkpoint()
        return self.result

    def step(self) -> Result:
        """Do one iteration, with the evaluation, logs and checkpoint that fall due in it."""
        with self._working(), self._seeded("iteration"):
            return self._step(in_run=False)

    def stop(self) -> None:
        """End `run` after the present iteration."""
        self.stop_reason = "stop"

    def add_metric(self, name: str, value: float) -> None:
        """Report a number in `result["metrics"]`. Several in one iteration are averaged."""
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a string, not {name!r}.")
        self._added.setdefault(name, []).append(float(value))

    def schedule(self, name: str, schedule: Any) -> None:
        """Set or replace the schedule of a float hyperparameter."""
        self.scheduler.add(name, schedule, self.totals.steps)

    def set_env_attr(self, name: str, value: Any) -> None:
        """Assign an attribute of every training env, wherever it runs. It is saved with the run.

        The envs of evaluation stay as they were made, so that scores can be compared.
        """
        env_attributes.assign(self.collector, name, value)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        steps: int | None = None,
        deterministic: bool | None = None,
        seed: int | None = None,
        video: str | os.PathLike[str] | None = None,
        log: bool = False,
    ) -> CollectStats:
        """Evaluate the present weights, here and now. The run is left as it was.

        `video` names an .mp4 or .gif file in which to show the policy as well. With `log`, this is
        the run's final evaluation, which goes to its folder and loggers and so into reports.
        """
        if self.evaluation is None:
            raise ValueError(
                "This run has no env to evaluate on; any that it trains on are in mid-episode. "
                "Pass eval_env= to rlkit.train, or evaluation=Evaluation(env) to Trainer."
            )
        if video is not None:
            self.evaluation.film(self.policy, video, deterministic, seed)
        if check_flag("log", log) and self._is_closed and self.loggers:
            raise ValueError("This trainer's loggers are closed. Evaluate before closing it.")
        callbacks = EvaluationCallbacks(self)
        stats = self.evaluation.run(self.policy, episodes, steps, deterministic, seed, callbacks)
        if log:
            self._start_loggers()
            self._rounds.log_final(stats)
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
        wanted = self.checkpoint_buffer if buffer is None else check_flag("buffer", buffer)
        file = None if path is None else check_path("The checkpoint's path", path)
        saved = saving.write(self, file, wanted, self._callback_states.read())
        if file is not None and self._folder is not None:
            self._folder.give_up(file)
        return saved

    def restore(self, saved: Saved) -> None:
        """Load a checkpoint, from a file, a run folder or bytes, into this trainer's objects."""
        self._check_between_iterations("restored", self._rounds.is_reporting)
        found = find(saved)
        saving.check_fit(self, found)
        self._rounds.close()
        limits = self.limits.given()
        reasons = saving.restore(self, found)
        if self._is_running:  # a hook rolled the run back, and it goes on as it was asked to
            self.limits = Limits(**limits)
            self.policy.train()
        else:  # such a hook must remember that it did, or it would do so for ever
            reasons += self._callback_states.write(found.checkpoint.meta.get("callbacks", {}))
        self._restored_at = self.totals.mark()
        self._saved_at = None
        self._added.clear()
        if self._folder is not None:
            self._folder.release()
        for reason in reasons:
            warnings.warn(f"The resume is inexact: {reason}.", InexactResumeWarning, stacklevel=2)

    def close(self, envs: bool = True) -> None:
        """Close the loggers and the training envs. The policy can still act and be evaluated."""
        if not self._is_closed:
            self._is_closed = True
            with ExitStack() as cleanup:
                if envs:
                    cleanup.callback(self.source.close)
                cleanup.callback(self._rounds.close)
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
            self._folder.follow(totals)
        if steps_before:
            self.scheduler.warn_if_spanless()
            self.scheduler.warn_if_decayed(steps_before)
        parts = self.policy, totals, self.scheduler, self._hooks["on_update_end"]
        is_early = steps_before < 2 * self.warmup_steps
        iteration = WarmupIteration(*parts, self.warmup_steps) if is_early else Iteration(*parts)
        self._is_sampling = True
        try:
            self.source.iterate(iteration)
        finally:
            self._is_sampling = False
        iteration.finish()
        trained = perf_counter()
        totals.seconds += trained - started
        self._rounds.advance(steps_before)
        if in_run and self.limits.spent(totals):  # no later record could carry the result
            self._rounds.wait()
        evaluated = perf_counter()
        totals.seconds += evaluated - trained

        result = self.result = iteration.result(
            evaluated - started, evaluated - trained, self._restored_at
        )
        if hasattr(self.collector, "report_workers"):
            result["workers"] = self.collector.report_workers()
            result["data_age"] += result["workers"]["lag"]
        self._take_metrics(result)
        for hook in self._hooks["on_result"]:
            hook(result)
            self._take_metrics(result)
        if self._folder is not None:
            self._folder.log(result)
        for logger in self.loggers:
            logger.write(result)
        every = self.checkpoint_every
        if every is not None and steps_before // every != totals.steps // every:
            self._checkpoint()
        totals.seconds += perf_counter() - evaluated
        self._health.check(result)
        return result

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._is_closed:
            raise ValueError("This trainer is closed, and so are its envs.")
        self._check_between_iterations("stepped")
        folder, was_training = self._folder, self.policy.training
        with nullcontext() if folder is None else folder.writing(self.totals):
            self._start_loggers()
            # Someone who called policy.eval() to watch it would otherwise train with no exploring.
            if not was_training:
                self.policy.train()
            try:
                yield
            finally:
                if not was_training:
                    self.policy.eval()

    def _start_loggers(self) -> None:
        if not self._is_logging:
            for logger in self.loggers:
                logger.start(self.config, self.run_dir)
            self._is_logging = True

    def _seeded(self, purpose: str) -> AbstractContextManager[None]:
        """For the user's code: policy, callbacks, hooks, schedules and envs of this process."""
        return seeded_globals(self.policy.seed, purpose, self.iteration)

    def _check_between_iterations(self, done: str, is_busy: bool = False) -> None:
        if self._is_sampling or is_busy:
            raise RuntimeError(
                f"A run cannot be {done} in the middle of an iteration. Use the hook on_result."
            )

    def _reached(self) -> str | None:
        evaluates = self.evaluation is not None and self.evaluation.is_periodic
        if self.limits.on_target(self.totals, evaluates, self.score):
            return "target_return"
        return self.limits.spent(self.totals)

    def _take_metrics(self, result: Result) -> None:
        added = {name: sum(values) / len(values) for name, values in self._added.items()}
        result["metrics"] = with_safe_names(result["metrics"] | added)
        self._added.clear()

    def _checkpoint(self) -> None:
        if self._folder is not None:
            self._folder.follow(self.totals)
            path = self._folder.save_step(self.totals, self.save)
            self._saved_at = self.iteration
            for hook in self._hooks["on_checkpoint"]:
                hook(path)
