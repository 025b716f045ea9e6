"""Carries one trial out, in the process that was started for it."""

import io
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from rlkit.atomic import naming
from rlkit.experiment import env_ids, loading, recipe
from rlkit.experiment.training import find_algorithm, prepare
from rlkit.naming import import_module, module_of
from rlkit.policy.cost_limits import limits_of
from rlkit.process.serving import Server
from rlkit.process.shipping import Packed
from rlkit.redaction import hide
from rlkit.run_files import INCIDENTAL, TRIAL, score_name
from rlkit.sweeping.trial import Ending, Trial, settled
from rlkit.trainer import Trainer
from rlkit.trainer.finding import find
from rlkit.trainer.ledger import numbered_checkpoints

LOG = "log.txt"


class _Log(io.TextIOWrapper):
    """Takes what a trial prints, less its secrets."""

    def __init__(self, path: Path, secrets: set[str]) -> None:
        super().__init__(path.open("ab"), "utf-8", "backslashreplace", line_buffering=True)
        self._path, self._secrets = path, secrets

    def write(self, text: str) -> int:
        with naming(self._path):
            super().write(hide(text, self._secrets))
        return len(text)


class TrialServer(Server):
    """The process of one trial. `modules` are the user's, to which the trial may refer."""

    def __init__(self, modules: Sequence[str]) -> None:
        # One thread, so that a result does not depend on how many trials run beside it.
        torch.set_num_threads(1)
        for module in modules:
            import_module(module)

    def carry_out(self, packed: Packed[Trial], folder: Path, smoke: bool) -> Ending:
        """Train or resume, and then evaluate."""
        if not (folder / TRIAL).exists():
            advice = "Choose a run_dir that all nodes share."
            return {"error": f"This machine has no {folder}. {advice}"}
        trial = packed.open()
        secrets = trial.secrets()
        log, recording = _Log(folder / LOG, secrets), warnings.catch_warnings(record=True)
        with log, redirect_stdout(log), redirect_stderr(log), recording as caught:
            try:
                ending: Ending = {"result": _train(trial, folder, smoke)}
            except Exception as error:
                traceback.print_exc()
                ending = failed(error, secrets)
            texts = list(dict.fromkeys(hide(str(each.message), secrets) for each in caught))
            print(*(f"warning: {text}\n" for text in texts), sep="", end="", file=sys.stderr)
        return {**ending, "warnings": texts}


def failed(error: Exception, secrets: set[str]) -> Ending:
    said = hide(" ".join([str(error), *getattr(error, "__notes__", ())]), secrets).split()
    return {"error": f"{type(error).__name__}: {' '.join(said):.500}"}


def _train(trial: Trial, folder: Path, smoke: bool) -> dict[str, Any]:
    trainer, limits = _start(trial, folder)
    with trainer:
        last = trainer.run(**({**limits, "iterations": 1} if smoke else limits))
        training = None if last is None else last["return_mean"]
        result: dict[str, Any] = {"training_return": training, "evaluation": None}
        if trainer.evaluation is not None and smoke:
            trainer.evaluate(steps=10)
        elif trainer.evaluation is not None:
            stats = trainer.evaluate(log=True)
            totals = trainer.totals
            evaluation = totals.summarise(stats, totals.counts(), limits_of(trainer.policy))
            trainer.score.of_evaluation(evaluation)
            result.update(evaluation=evaluation, score=score_name(evaluation, trainer.score.name))
    return {**result, "steps": trainer.steps, "seconds": trainer.totals.seconds}


def _start(trial: Trial, folder: Path) -> tuple[Trainer, dict[str, Any]]:
    keywords = dict(trial.keywords)
    if not numbered_checkpoints(folder):
        steps = keywords.pop("steps", None)
        keywords.update(seed=trial.seed, run_dir=folder)
        trainer, limits = prepare(trial.algorithm, trial.env, steps, keywords)
        return trainer, limits.given()
    found, cls = find(folder), find_algorithm(trial.algorithm)
    known = {**settled(trial.algorithm, trial.env, keywords), "algorithm": cls}
    names = {*loading.slots(found), *(name for name in INCIDENTAL if name in keywords)}
    names |= {*recipe.LOCAL} - {"run_dir"}
    names |= {name for name in env_ids.KEYWORDS if module_of(known.get(name))}  # never from a file
    objects = {name: known[name] for name in names - {"preset"} if name in known}
    return loading.load(found, **objects), {}
