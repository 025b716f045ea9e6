"""A run's periodic evaluations: starting them when due, and keeping the best weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from rlkit.data import CollectStats
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.evaluation_process import EvaluationProcess
from rlkit.trainer.folder import RunFolder
from rlkit.trainer.record import summarise_evaluation

if TYPE_CHECKING:
    from rlkit.trainer.loop import Trainer


class EvaluationRounds:
    """At most one evaluation is under way. It is no part of a checkpoint: a resume drops it."""

    def __init__(self, trainer: "Trainer", folder: RunFolder | None, hooks: Hooks) -> None:
        self._trainer = trainer
        self._folder = folder
        self._hooks = hooks
        self._process: EvaluationProcess | None = None
        self._revision: int | None = None
        self._pending: dict[str, int] | None = None
        """The step whose weights the other process is evaluating."""
        self.is_reporting = False
        """Whether hooks are hearing of an evaluation, before its iteration has a record."""

    def advance(self, steps_before: int) -> None:
        """After an iteration: take a result that is ready, and start an evaluation that is due."""
        trainer, evaluation = self._trainer, self._trainer.evaluation
        if evaluation is None:
            return
        every = evaluation.video_every
        if self._folder and every and steps_before // every != trainer.totals.steps // every:
            path = self._folder.video_path(trainer.totals, evaluation.video_format)
            evaluation.film(trainer.policy, path)
        due = evaluation.is_due(trainer.iteration, steps_before, trainer.totals.steps)
        if due or (self._process is not None and self._process.is_ready()):
            self.wait()
        if due and evaluation.parallel:
            # Weights are sent as a checkpoint, but a changed set of policies may bring new code.
            if self._revision != (revision := getattr(trainer.policy, "revision", None)):
                self._revision = revision
                self.close()
            if self._folder is not None:  # training will have moved on before it proves best
                trainer.save(self._folder.candidate_path, buffer=False)
            self._process = self._process or EvaluationProcess(evaluation, trainer.policy)
            self._process.start(trainer.policy)
            self._pending = trainer.totals.counts()
        elif due:
            self._note(evaluation.run(trainer.policy), trainer.totals.counts(), None)

    def wait(self) -> None:
        if self._process is not None and self._pending is not None:
            counts, self._pending = self._pending, None
            try:
                stats = self._process.result()
            except BaseException:
                self.close()
                raise
            self._note(stats, counts, self._folder.candidate_path if self._folder else None)

    def close(self) -> None:
        """End the other process. The next parallel evaluation starts a new one."""
        process, self._process, self._pending = self._process, None, None
        if process is not None:
            process.close()
            if self._folder is not None:
                self._folder.candidate_path.unlink(missing_ok=True)

    def _note(self, stats: CollectStats, counts: dict[str, int], weights: Path | None) -> None:
        """`weights` is the checkpoint of what was evaluated, if that is not the present state."""
        summary = self._trainer.totals.evaluation = summarise_evaluation(stats, **counts)
        folder, score, is_best = self._folder, summary["return_mean"], False
        if folder is not None:
            folder.log_evaluation(summary)
            if score is not None and score > folder.best_return:
                if weights is None:
                    self._trainer.save(folder.best_path, buffer=False)
                else:
                    weights.replace(folder.best_path)
                folder.record_best(counts, score)
                is_best = True
        self.is_reporting = True
        try:
            if folder is not None and is_best:
                for hook in self._hooks["on_checkpoint"]:
                    hook(folder.best_path)
            for hook in self._hooks["on_evaluation"]:
                hook(stats)
        finally:
            self.is_reporting = False
