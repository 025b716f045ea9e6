"""`rlkit.sweep`: runs trials side by side, skipping those that a folder already holds."""

import dataclasses
import math
import os
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from rlkit.checks import check_count, check_flag, check_optional_count, check_path
from rlkit.process.child import Call, Child, Lost
from rlkit.process.local import LocalLauncher
from rlkit.process.pool import Pool
from rlkit.process.ray import RayLauncher
from rlkit.process.serving import Program
from rlkit.process.shipping import Failure, Packed
from rlkit.run_files import RETURN
from rlkit.sweeping import criteria
from rlkit.sweeping.attempt import LOG, TrialServer, failed
from rlkit.sweeping.experiment import Experiment, Source
from rlkit.sweeping.records import earlier_result, note, open_folder, rename_revealing
from rlkit.sweeping.trial import Ending, Outcome, Trial
from rlkit.trainer.folder import locked
from rlkit.trainer.interrupts import exiting_cleanly
from rlkit.trainer.logging.progress import say

_SECONDS_BETWEEN_NEWS = 30.0
# An interrupted trial ends its iteration and writes a checkpoint.
_SECONDS_TO_SAVE = 60.0


def sweep(
    experiment: Source,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    retries: int = 0,
    smoke: bool = False,
    modules: Sequence[str] = (),
    progress: bool = True,
    **overrides: object,
) -> list[Outcome]:
    """Run every trial of an experiment that `run_dir` does not hold yet, and say how each ended.

    Args:
        experiment: A TOML or YAML file, or a dict with the same keys. docs/sweeps.md lists them.
        run_dir: Holds a folder for each trial. Without it, no files are kept.
        jobs: How many trials run at once; by default, as many as there are cores for.
        cluster: The address of a Ray cluster to run them on, or "auto".
        retries: How often a trial that fails or misses its criteria is run again, on a new seed.
        smoke: Run one iteration of each, on one seed, to find mistakes. No files are kept.
        modules: Imported in every trial. A file may name envs of these modules only.
        progress: False prints nothing.
        **overrides: Keys of the experiment, in place of its own.

    Returns:
        An outcome for each trial, in order. A trial that raises or dies has an `error` there.

    Raises:
        ValueError, TypeError: The experiment has a mistake. Nothing has run.
        FileExistsError: `run_dir` holds one of these trials with other settings.
    """
    trials = Experiment(experiment, overrides, modules).trials()
    with open_runner(run_dir, jobs, cluster, modules, progress, smoke) as runner:
        return runner.run(trials, retries)


@contextmanager
def open_runner(
    run_dir: str | os.PathLike[str] | None,
    jobs: int | None,
    cluster: str | None,
    modules: Sequence[str],
    progress: bool,
    smoke: bool = False,
) -> Iterator["Runner"]:
    jobs = check_optional_count("jobs", jobs)
    if cluster is not None and run_dir is None:
        raise ValueError("Trials on a cluster need a run_dir that all of its nodes share.")
    with exiting_cleanly(), ExitStack() as stack:
        root = None if run_dir is None else check_path("run_dir", run_dir).absolute()
        if root is not None and root.is_file():
            raise NotADirectoryError(f"run_dir {root} is a file. Choose a folder.")
        is_kept = root is not None and not smoke
        if root is not None and (is_kept or cluster is not None):
            root.mkdir(parents=True, exist_ok=True)
        if root is None or smoke:
            scratch = tempfile.TemporaryDirectory(prefix=".rlkit-", dir=root if cluster else None)
            root = Path(stack.enter_context(scratch))
        stack.enter_context(locked(stack.enter_context((root / ".sweep.lock").open("ab")), root))
        context = "spawn" if torch.cuda.is_initialized() else None  # CUDA does not survive a fork
        progress = check_flag("progress", progress)
        launcher = LocalLauncher(context) if cluster is None else RayLauncher(cluster)
        pool = stack.enter_context(closing(Pool(launcher, _SECONDS_TO_SAVE, interrupts=True)))
        yield Runner(root, is_kept, pool, jobs, modules, progress, smoke)


class _Attempt(NamedTuple):
    position: int
    """The trial's, in the sweep."""
    retry: int
    trial: Trial


@dataclasses.dataclass
class Runner:
    """Runs each trial in a new process, with its folder under `root`."""

    root: Path
    is_kept: bool
    pool: Pool
    jobs: int | None
    modules: Sequence[str]
    progress: bool
    smoke: bool

    def width(self, trials: Sequence[Trial]) -> int:
        """How many run at once."""
        workers = max(trial.settings.get("num_workers") or 0 for trial in trials)
        return self.jobs or max(1, self.pool.launcher.cpus() // (1 + workers))

    def run(self, trials: Sequence[Trial], retries: int = 0) -> list[Outcome]:
        """The last attempt at each trial."""
        retries = check_count("retries", retries, 0)
        if self.smoke:
            firsts = {trial.home: trial for trial in reversed(trials)}
            trials = [dataclasses.replace(each, criteria={}) for each in reversed(firsts.values())]
        for trial in trials:  # a folder of another experiment stops the sweep before it starts
            rename_revealing(trial, self.root)
            earlier_result(trial, self.root / trial.folder)
        waiting = deque(_Attempt(position, 0, trial) for position, trial in enumerate(trials))
        running: dict[tuple[Child, Call], _Attempt] = {}
        outcomes: dict[int, Outcome] = {}
        # The same seed would only repeat the run, so each attempt takes one that no trial has.
        stride, width = max(trial.seed for trial in trials) + 1, self.width(trials)
        told = monotonic()

        def end(attempt: _Attempt, ending: Ending, remark: str = "") -> None:
            position, retry, trial = attempt
            outcome = self._outcome(trial, ending)
            if outcome.passed or retry == retries:
                outcomes[position] = outcome
            else:
                again = dataclasses.replace(trial, seed=trial.seed + stride)
                waiting.appendleft(_Attempt(position, retry + 1, again))
                remark += f"; trying seed {again.seed}"
            self.say(f"[{len(outcomes)}/{len(trials)}] {trial.folder}: {_verdict(outcome)}{remark}")

        while waiting or running:
            while waiting and len(running) < width:
                *_, trial = attempt = waiting.popleft()
                if (result := earlier_result(trial, self.root / trial.folder)) is not None:
                    end(attempt, {"result": result}, " (done before)")
                else:
                    running[self._start(trial)] = attempt
            self.pool.poll(math.inf if running else 0.0)
            for child, call in [job for job in running if job[1].is_done]:
                attempt = running.pop((child, call))
                end(attempt, self._finish(attempt.trial, child, call))
                told = monotonic()
            if monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = monotonic()
                for *_, trial in running.values():
                    self.say(f"      {trial.folder}: {_last_line(self.root / trial.folder / LOG)}")
        return [outcomes[position] for position in range(len(trials))]

    def say(self, line: str) -> None:
        if self.progress:
            say(line)

    def _start(self, trial: Trial) -> tuple[Child, Call]:
        folder = self.root / trial.folder
        call = Call("carry_out", Packed(trial), folder, self.smoke)
        open_folder(trial, folder)
        child = self.pool.start(Program("a trial", partial(TrialServer, self.modules)))
        return child, child.submit(call)

    def _finish(self, trial: Trial, child: Child, call: Call) -> Ending:
        self.pool.dismiss(child)
        ending = call.outcome
        if isinstance(ending, Lost):
            ending = {"error": f"Its process {ending}."}
        elif isinstance(ending, Failure):  # before its log was open
            ending = failed(ending.rebuild(), trial.secrets())
        note(trial, self.root / trial.folder, ending)
        for text in ending.get("warnings", ()):
            warnings.warn(f"{trial.method}: {text}", stacklevel=4)
        return ending

    def _outcome(self, trial: Trial, ending: Ending) -> Outcome:
        run_dir = self.root / trial.folder if self.is_kept else None
        names = trial.method, trial.settings["env"], trial.seed, run_dir
        if (result := ending.get("result")) is None:
            return Outcome(*names, error=ending["error"])
        numbers = {name: result[name] for name in ("training_return", "steps", "seconds")}
        final = result["evaluation"] or {}
        numbers.update(metrics=final.get("metrics", {}), score_name=result.get("score", RETURN))
        outcome = Outcome(*names, final.get("return_mean"), **numbers)
        return dataclasses.replace(outcome, shortfalls=criteria.shortfalls(trial.criteria, outcome))


def _verdict(outcome: Outcome) -> str:
    if outcome.error is not None:
        return f"FAILED: {outcome.error}"
    value = outcome.score
    score = "" if value is None else f"{outcome.score_name} {value:.2f} after "
    missed = f"; MISSED: {' and '.join(outcome.shortfalls)}" if outcome.shortfalls else ""
    return f"{score}{outcome.steps:,} steps, {outcome.seconds:.1f} s{missed}"


def _last_line(log: Path) -> str:
    with suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 300))
        return file.read().decode(errors="replace").splitlines()[-1]
    return "running"
