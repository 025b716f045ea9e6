"""A run's periodic evaluations: starting them when due, and keeping the best weights."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rlkit.data import CollectStats
from rlkit.run_files import position
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.process import EvaluationProcess
from rlkit.trainer.evaluation.score import Score
from rlkit.trainer.folder import RunFolder, Writer

if TYPE_CHECKING:
    from rlkit.trainer.loop import Trainer


class EvaluationRounds:
    """At most one evaluation is under way. It is no part of a checkpoint: a resume drops it."""

    def __init__(
        self, trainer: "Trainer", folder: RunFolder | None, hooks: Hooks, score: Score | None = None
    ) -> None:
        self._score = score or Score()
        if self._score.is_against_random and trainer.evaluation is not None:
            trainer.evaluation.against_random = True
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
            film = partial(evaluation.film, trainer.policy)
            self._folder.save_video(trainer.totals, evaluation.video_format, film)
        due = evaluation.is_due(trainer.iteration, steps_before, trainer.totals.steps)
        if due or (self._process is not None and self._process.is_ready()):
            self.wait()
        if due and evaluation.parallel:
            # Weights are sent as a checkpoint, but a changed set of policies may bring new code.
            if self._revision != (revision := getattr(trainer.policy, "revision", None)):
                self._revision = revision
                self.close()
            if self._folder is not None:  # training will have moved on before it proves best
                self._folder.save_candidate(self._save)
            self._process = self._process or EvaluationProcess(evaluation, trainer.policy)
            self._process.start(trainer.policy, EvaluationCallbacks(trainer))
            self._pending = trainer.totals.counts()
        elif due:
            stats = evaluation.run(trainer.policy, callbacks=EvaluationCallbacks(trainer))
            self._note(stats, trainer.totals.counts(), self._save)

    def wait(self) -> None:
        if self._process is not None and self._pending is not None:
            counts, self._pending = self._pending, None
            try:
                stats = self._process.result()
            except BaseException:
                self.close()
                raise
            self._note(stats, counts, None)

    def close(self) -> None:
        """End the other process. The next parallel evaluation starts a new one."""
        process, self._process, self._pending = self._process, None, None
        if process is not None:
            process.close()
            if self._folder is not None:
                self._folder.drop_candidate()

    def log_final(self, stats: CollectStats) -> None:
        """Log an evaluation of the present weights that no record carries."""
        totals = self._trainer.totals
        summary = totals.summarise(stats, totals.counts())
        if self._folder is not None:
            with self._folder.writing(totals):
                self._folder.follow(totals)
                self._folder.save_final_evaluation(summary)
                if totals.evaluation is None or position(totals.evaluation) != totals.position:
                    self._folder.log_evaluation(summary)
        for logger in self._trainer.loggers:
            logger.write_evaluation(summary)

    def _save(self, path: Path) -> None:
        self._trainer.save(path, buffer=False)

    def _note(self, stats: CollectStats, counts: dict[str, int], save: Writer | None) -> None:
        """`save` writes what was evaluated. Without it, that is the folder's candidate."""
        totals, folder, best = self._trainer.totals, self._folder, None
        summary = totals.evaluation = totals.summarise(stats, counts)
        self._score.of_evaluation(summary)
        if folder is not None:
            folder.log_evaluation(summary)
            if folder.is_best(summary, self._score.name):
                best = folder.save_best(counts, summary, save)
        self.is_reporting = True
        try:
            if best is not None:
                for hook in self._hooks["on_checkpoint"]:
                    hook(best)
            for hook in self._hooks["on_evaluation"]:
                hook(stats)
        finally:
            self.is_reporting = False
