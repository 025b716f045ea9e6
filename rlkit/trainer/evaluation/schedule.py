"""A run's periodic evaluations: starting them when due, and keeping the best weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlkit.data import CollectStats
from rlkit.policy.cost_limits import limits_of
from rlkit.policy.protocol import Trainable
from rlkit.process.child import Call
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.evaluator import Evaluation
from rlkit.trainer.evaluation.on_worker import WorkerEvaluation
from rlkit.trainer.evaluation.process import EvaluationProcess
from rlkit.trainer.evaluation.score import Score
from rlkit.trainer.folder import RunFolder, Writer
from rlkit.trainer.logging.record import Counts, Totals


@dataclass(eq=False, repr=False)
class EvaluationSchedule:
    """At most one evaluation is under way. It is no part of a checkpoint: a resume drops it."""

    evaluation: Evaluation | None
    policy: Trainable
    totals: Totals
    score: Score
    hooks: Hooks
    folder: RunFolder | None
    save: Writer
    """Writes a checkpoint with no replay buffer."""
    copy_callbacks: Callable[[], EvaluationCallbacks]
    is_reporting: bool = False
    """Whether hooks are being told of an evaluation, before its iteration has a record."""
    _process: EvaluationProcess | None = None
    _pending: tuple[Call, Counts] | None = None
    """What the other process is doing, and the step whose weights it has."""

    def advance(self, steps_before: int) -> None:
        """After an iteration: take a result that is ready, and start an evaluation that is due."""
        evaluation, policy, totals = self.evaluation, self.policy, self.totals
        if evaluation is None:
            return
        if self.folder is not None and totals.has_passed(evaluation.video_every, steps_before):
            self.folder.save_video(evaluation.video_format, partial(evaluation.film, policy))
        period = evaluation.every_iterations
        due = totals.has_passed(evaluation.every, steps_before)
        due |= period is not None and totals.iterations % period == 0
        if due or (self._process and self._pending and self._process.is_done(self._pending[0])):
            self.wait()
        if due and evaluation.parallel:
            if self.folder is not None:  # training will have moved on before it proves best
                self.folder.save_candidate(self.save)
            if isinstance(evaluation, WorkerEvaluation):
                self._process = evaluation.process
            self._process = self._process or EvaluationProcess(evaluation)
            call = self._process.start("run", policy, callbacks=self.copy_callbacks())
            self._pending = call, totals.counts()
        elif due:
            stats = evaluation.run(policy, callbacks=self.copy_callbacks())
            self._report(stats, totals.counts(), self.save)

    def wait(self) -> None:
        """Take the result of the evaluation that is under way, if any."""
        if self._process is not None and self._pending is not None:
            (call, counts), self._pending = self._pending, None
            try:
                stats = self._process.stats(call)
            except BaseException:
                self.close()
                raise
            self._report(stats, counts, None)

    def close(self) -> None:
        """End the other process. The next parallel evaluation starts a new one."""
        process, self._process, self._pending = self._process, None, None
        if process is not None:
            process.close()
            if self.folder is not None:
                self.folder.drop_candidate()

    def _report(self, stats: CollectStats, counts: Counts, save: Writer | None) -> None:
        """`save` writes what was evaluated. Without it, that is the folder's candidate."""
        summary = self.totals.summarise(stats, counts, limits_of(self.policy))
        self.totals.evaluation = summary
        self.score.of_evaluation(summary)
        self.is_reporting = True
        try:
            if self.folder is not None:
                self.folder.log_evaluation(summary)
                if best := self.folder.save_if_best(summary, self.score.name, save):
                    self.hooks.call("on_checkpoint", best)
            self.hooks.call("on_evaluation", stats)
        finally:
            self.is_reporting = False
