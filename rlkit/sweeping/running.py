"""`rlkit.sweep`: runs trials side by side, skipping those that a folder already holds."""

import dataclasses
import math
import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Self

import torch

from rlkit.checks import check_count, check_flag, check_optional_count, check_path
from rlkit.experiment.env_ids import stay_on_workers
from rlkit.process.child import Call, Child, Lost
from rlkit.process.local import LocalLauncher
from rlkit.process.pool import Pool
from rlkit.process.ray import RayLauncher
from rlkit.process.resources import Resources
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
    with Runner(run_dir, jobs, cluster, modules, progress, smoke).open() as runner:
        return runner.run(trials, retries)


@dataclasses.dataclass
class Runner:
    """Runs each trial in a new process. The arguments are those of `sweep`."""

    run_dir: str | os.PathLike[str] | None
    jobs: int | None
    cluster: str | None
    modules: Sequence[str]
    progress: bool
    smoke: bool = False

    @contextmanager
    def open(self) -> Iterator[Self]:
        """Lock `root`, which holds the trials' folders, and start the pool of processes."""
        self.jobs, cluster = check_optional_count("jobs", self.jobs), self.cluster
        root = None if self.run_dir is None else check_path("run_dir", self.run_dir).absolute()
        if cluster is not None and root is None:
            raise ValueError("Trials on a cluster need a run_dir that all of its nodes share.")
        if root is not None and root.is_file():
            raise NotADirectoryError(f"run_dir {root} is a file. Choose a folder.")
        check_flag("progress", self.progress)
        with exiting_cleanly(), ExitStack() as stack:
            if root is not None and (cluster is not None or not self.smoke):
                root.mkdir(parents=True, exist_ok=True)
            if root is None or self.smoke:
                scratch = TemporaryDirectory(prefix=".rlkit-", dir=root if cluster else None)
                root = Path(stack.enter_context(scratch))
            lock = stack.enter_context((root / ".sweep.lock").open("ab"))
            stack.enter_context(locked(lock, root))
            context = "spawn" if torch.cuda.is_initialized() else None  # CUDA survives no fork
            launcher = LocalLauncher(context) if cluster is None else RayLauncher(cluster)
            self.root, self.pool = root, Pool(launcher, _SECONDS_TO_SAVE, interrupts=True)
            with closing(self.pool):
                yield self

    def width(self, trials: Sequence[Trial]) -> int:
        """How many run at once."""
        return self.jobs or max(1, int(self.pool.launcher.cpus() / max(map(_cpus, trials))))

    def run(self, trials: Sequence[Trial], retries: int = 0) -> list[Outcome]:
        """The last attempt at each trial."""
        retries = check_count("retries", retries, 0)
        if self.smoke:
            firsts = {trial.home: trial for trial in reversed(trials)}
            trials = [dataclasses.replace(each, criteria={}) for each in reversed(firsts.values())]
        for trial in trials:  # a folder of another experiment stops the sweep before it starts
            rename_revealing(trial, self.root)
            earlier_result(trial, self.root / trial.folder)
        # Trials go by their position. `latest` has the present attempt at each.
        latest, waiting, told = list(trials), deque(range(len(trials))), monotonic()
        running: dict[int, tuple[Child, Call]] = {}
        outcomes: dict[int, Outcome] = {}
        # The same seed would only repeat the run, so each attempt takes one that no trial has.
        stride, width = max(trial.seed for trial in trials) + 1, self.width(trials)

        def end(position: int, ending: Ending, remark: str = "") -> None:
            outcome = self._outcome(trial := latest[position], ending)
            if outcome.passed or trial.seed // stride == retries:
                outcomes[position] = outcome
            else:
                latest[position] = dataclasses.replace(trial, seed=trial.seed + stride)
                waiting.appendleft(position)
                remark += f"; trying seed {trial.seed + stride}"
            self.say(f"[{len(outcomes)}/{len(trials)}] {trial.folder}: {_verdict(outcome)}{remark}")

        while waiting or running:
            while waiting and len(running) < width:
                trial = latest[position := waiting.popleft()]
                if (result := earlier_result(trial, self.root / trial.folder)) is not None:
                    end(position, {"result": result}, " (done before)")
                else:
                    running[position] = self._start(trial)
            self.pool.poll(math.inf if running else 0.0)
            for position in [each for each, (_, call) in running.items() if call.is_done]:
                end(position, self._finish(latest[position], *running.pop(position)))
                told = monotonic()
            if monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = monotonic()
                for folder in (latest[position].folder for position in running):
                    self.say(f"      {folder}: {_last_line(self.root / folder / LOG)}")
        return [outcomes[position] for position in range(len(trials))]

    def say(self, line: str) -> None:
        if self.progress:
            say(line)

    def _start(self, trial: Trial) -> tuple[Child, Call]:
        folder = self.root / trial.folder
        call = Call("carry_out", Packed(trial), folder, self.smoke)
        open_folder(trial, folder)
        # On this machine, trials share the devices that they name.
        needs_gpu = bool(self.cluster) and str(trial.settings.get("device")).startswith("cuda")
        server, resources = partial(TrialServer, self.modules), Resources(gpus=int(needs_gpu))
        child = self.pool.start(Program("a trial", server, resources=resources))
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
        run_dir = None if self.run_dir is None or self.smoke else self.root / trial.folder
        names = trial.method, trial.settings["env"], trial.seed, run_dir
        if (result := ending.get("result")) is None:
            return Outcome(*names, error=ending["error"])
        numbers = {name: result[name] for name in ("training_return", "steps", "seconds")}
        final = result["evaluation"] or {}
        numbers.update(metrics=final.get("metrics", {}), score_name=result.get("score", RETURN))
        numbers["cost_limits"] = final.get("cost_limits", {})
        outcome = Outcome(*names, final.get("return_mean"), **numbers)
        return dataclasses.replace(outcome, shortfalls=criteria.shortfalls(trial.criteria, outcome))


def _cpus(trial: Trial) -> float:
    """One for each learner, and those of its workers, one of which may only evaluate."""
    settings = trial.settings
    workers = (settings.get("num_workers") or 0) + stay_on_workers(settings)
    each = 1 if settings.get("worker_cpus") is None else settings["worker_cpus"]
    return (settings.get("num_learners") or 1) + workers * each


def _verdict(outcome: Outcome) -> str:
    if outcome.error is not None:
        return f"FAILED: {outcome.error}"
    value = outcome.score
    score = "" if value is None else f"{outcome.score_name} {value:.2f} after "
    missed = f"; MISSED: {' and '.join(outcome.shortfalls)}" if outcome.shortfalls else ""
    broken = "".join(f"; {x}" for x in criteria.over_limits(outcome) if x not in outcome.shortfalls)
    return f"{score}{outcome.steps:,} steps, {outcome.seconds:.1f} s{broken}{missed}"


def _last_line(log: Path) -> str:
    with suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 300))
        return file.read().decode(errors="replace").splitlines()[-1]
    return "running"
