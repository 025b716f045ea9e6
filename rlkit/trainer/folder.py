"""A run's folder: its settings, logs and checkpoints, written by one run at a time."""

import math
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from rlkit import run_files
from rlkit.atomic import lock, naming, replace_bytes, unlock
from rlkit.run_files import CHECKPOINTS, CONFIG, FINAL_EVALUATION, PROGRESS, position, read_json
from rlkit.trainer.finding import check_layout
from rlkit.trainer.ledger import Ledger, numbered_checkpoints
from rlkit.trainer.logging.plain_data import scalars, to_json, write_json
from rlkit.trainer.logging.record import EvaluationResult, Result, Totals
from rlkit.trainer.logging.tensorboard import EventFile

_LOCK = ".lock"
_CLAIM = re.compile(rb"([0-9a-f]{16})?")

Writer = Callable[[Path], object]
"""Writes a file at the path that it is given."""


def check_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"run_dir {path} is a file. Choose a folder.")
    for name in (CONFIG, PROGRESS, CHECKPOINTS):
        if (path / name).exists():
            raise _taken(path, name)
    if (path / _LOCK).exists() and not _CLAIM.fullmatch((path / _LOCK).read_bytes()):
        raise _taken(path, _LOCK)


def resume_command(path: Path) -> str:
    return f"rlkit resume {shlex.quote(str(path))}"


def _taken(path: Path, name: str) -> FileExistsError:
    has_our_config = False
    with suppress(OSError, ValueError, KeyError, TypeError):
        has_our_config = "rlkit" in read_json(path / CONFIG)["versions"]
    if numbered_checkpoints(path) and (has_our_config or (path / PROGRESS).exists()):
        return FileExistsError(
            f"{path} already holds a run. Choose another run_dir, or go on with that run: "
            f"rlkit.load({str(path)!r}) or `{resume_command(path)}`."
        )
    if has_our_config:
        said = f"{path} already holds a run, which has no checkpoint to go on from."
        return FileExistsError(f"{said} Choose another run_dir.")
    return FileExistsError(
        f"{path / name} exists, and a new run needs that name for itself. Choose another run_dir, "
        f"such as {path / 'run-1'}."
    )


class RunFolder:
    """A resumed run touches nothing until `writing`, so that loading it only reads.

    `keep` is how many numbered checkpoints stay. `totals` are the run's, and say where it is.
    """

    def __init__(self, path: Path, keep: int | None, totals: Totals) -> None:
        self.path, self.keep, self._totals = path.absolute(), keep, totals
        self.best_path = self.path / CHECKPOINTS / "best.ckpt"
        self.candidate_path = self.path / CHECKPOINTS / "evaluating.ckpt"
        self._best: dict[str, Any] | None = None
        """The evaluation of the best checkpoint."""
        self.ledger = Ledger(self.path)
        self._claim: bytes | None = None
        self._events: EventFile
        """Made by each rewind, and so before anything is logged."""
        self._is_locked = self._has_jumped = False

    def open(self, config: dict[str, Any], resumed_from: Path | None) -> None:
        """Start a new run here, unless this is the folder of the run that was resumed."""
        if resumed_from is not None and resumed_from.resolve() == self.path.resolve():
            check_layout(self.path)
            return
        check_unused(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # Of two runs that start at the same moment, only one can create this.
            (self.path / CONFIG).touch(exist_ok=False)
        except FileExistsError:
            raise _taken(self.path, CONFIG) from None
        try:
            write_json(self.path / CONFIG, config)
            self.ledger.begin()
        except BaseException:
            (self.path / CONFIG).unlink()  # or the next attempt would find the folder taken
            raise

    def note_restore(self) -> None:
        """The run has jumped to another point, so its next write must rewind the folder."""
        if self._is_locked:
            self._has_jumped = True
        else:
            self._claim = None

    def catch_up(self) -> None:
        """Rewind, if the run was restored while it held the folder."""
        if self._has_jumped:
            self._rewind()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder, and first rewind it to where the run is.

        The lock is held only while a trainer works, so that an idle one does not keep its run from
        being loaded. A claim in the lock file stops it from writing after another has gone on.
        """
        if self._is_locked:
            yield
            return
        with (self.path / _LOCK).open("a+b", buffering=0) as file, locked(file, self.path):
            file.seek(0)
            if self._claim is None:
                claim = os.urandom(8).hex().encode()
                with naming(self.path / _LOCK):
                    file.truncate(0)
                    file.write(claim)
                self._rewind()
                self._claim = claim
            elif file.read() != self._claim:
                raise FileExistsError(
                    f"Another trainer has gone on with the run in {self.path}. Load it again, or "
                    "load this trainer's own checkpoint with another run_dir."
                )
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False

    def log(self, result: Result) -> None:
        path = self.path / PROGRESS
        with naming(path), path.open("a", encoding="utf-8") as file:
            file.write(to_json(result) + "\n")
        numbers = scalars({**result, "evaluation": None, "since_restore": None})
        self._events.write(position(result), numbers)

    def log_evaluation(self, evaluation: EvaluationResult) -> None:
        """Drawn once, at the step whose weights it measured."""
        measured = {**evaluation, "env_steps": None, "offline_steps": None}
        self._events.write(position(evaluation), scalars(measured, "evaluation/"))

    def save_final_evaluation(self, evaluation: EvaluationResult) -> None:
        if b"\n" in _split_log(self.path / PROGRESS, self._totals.iterations)[1]:
            raise ValueError(
                f"The run in {self.path} went on past these weights, so their evaluation is not "
                "its final one. Leave out log=True, or load them with another run_dir."
            )
        with self.writing():
            self.catch_up()
            self.ledger.write(self.path / FINAL_EVALUATION, partial(write_json, tree=evaluation))
            periodic = self._totals.evaluation
            if periodic is None or position(periodic) != position(evaluation):
                self.log_evaluation(evaluation)

    def save_step(self, save: Writer, prunes: bool = True) -> Path:
        """Write the checkpoint of this step. Pruning deletes the run's own beyond `keep`."""
        self.catch_up()
        path = self.ledger.write(self._numbered(CHECKPOINTS, "ckpt"), save)
        if prunes and self.keep is not None:
            for old in self.ledger.own([x for _, x in self.ledger.checkpoints()])[: -self.keep]:
                old.unlink()
        return path

    def save_video(self, video_format: str, film: Writer) -> None:
        self.ledger.write(self._numbered("videos", video_format), film)

    def save_candidate(self, save: Writer) -> None:
        """Keep the weights that are being evaluated, in case they prove the best."""
        self.ledger.write(self.candidate_path, save)

    def drop_candidate(self) -> None:
        self.ledger.place_for(self.candidate_path).unlink(missing_ok=True)

    def save_if_best(self, best: Mapping, score: str | None, save: Writer | None) -> Path | None:
        """Keep the weights if they beat all before. Without `save`, they are the candidate."""
        limits = best.get("cost_limits", {})  # for both, as they may have changed
        if not _rank(best, score, limits) > _rank(self._best, score, limits):
            return None
        path = self.ledger.write(self.best_path, save or self._promote_candidate)
        if path != self.best_path:
            said = f"This run did not write {self.best_path}, so its own best is {path.name}."
            warnings.warn(said, stacklevel=2)
        kept = ("env_steps", "offline_steps", "return_mean", "metrics", "cost_limits")
        self._best = {name: value for name, value in best.items() if name in kept and value != {}}
        self.ledger.write(path.with_suffix(".json"), partial(write_json, tree=self._best))
        return path

    def _numbered(self, folder: str, extension: str) -> Path:
        return self.path / folder / f"step-{self._totals.position:010d}.{extension}"

    def _promote_candidate(self, best: Path) -> None:
        candidate = self.ledger.place_for(self.candidate_path)
        if best.exists():
            shutil.copymode(best, candidate)
        candidate.replace(best)

    def _rewind(self) -> None:
        """Set aside what the folder holds of the run after this point. Nothing is deleted."""
        self._has_jumped, totals = False, self._totals
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        later = [path for steps, path in numbered_checkpoints(self.path) if steps > totals.position]
        for path in [path for path in later if not self.ledger.is_listed(path)]:
            self.ledger.leave_behind(path)
            later.remove(path)
        progress = self.path / PROGRESS
        end, rest = _split_log(progress, totals.iterations)
        if later or rest:
            aside = run_files.make_superseded(self.path)
            for path in (*reversed(later), *self.ledger.own([self.path / FINAL_EVALUATION])):
                path.rename(aside / path.name)
            if rest:
                replace_bytes(aside / PROGRESS, rest)
                os.truncate(progress, end)
        with suppress(OSError, ValueError, KeyError, TypeError):
            best = self.ledger.place_for(self.best_path)
            if best.exists():
                saved = read_json(self.ledger.place_for(best.with_suffix(".json")))
                self._best = {**saved, "return_mean": float(saved["return_mean"])}
        self._events = EventFile(self.path, totals.position)


def _rank(
    evaluation: Mapping[str, Any] | None, score: str | None, limits: Mapping[str, float]
) -> tuple[float, float, float]:
    """By the least excess over the limits, by the score and, as a rate stops rising, by return."""
    value = None if evaluation is None else run_files.score_of({"metrics": {}, **evaluation}, score)
    if evaluation is None or value is None or math.isnan(value):
        return -math.inf, -math.inf, -math.inf
    excess = run_files.excess_cost(evaluation.get("metrics", {}), limits)
    return -excess, value, evaluation["return_mean"]


def _split_log(path: Path, iteration: int) -> tuple[int, bytes]:
    """Where the lines up to this iteration end, and all that follows, a torn line included."""
    if not path.exists():
        return 0, b""
    end = 0
    with path.open("rb") as file:
        for line in file:
            match = re.match(rb'\{"iteration": (\d+),', line)
            if not line.endswith(b"\n") or (match and int(match[1]) > iteration):
                break
            end += len(line)
        file.seek(end)
        return end, file.read()


@contextmanager
def locked(file: BinaryIO, folder: Path) -> Iterator[None]:
    """Windows and some network file systems have no locks, and so only the claim."""
    try:
        lock(file, wait=False)
    except BlockingIOError:
        raise FileExistsError(
            f"Another run is writing to {folder} right now. Stop it, or choose another run_dir."
        ) from None
    except OSError:
        pass
    try:
        yield
    finally:
        with suppress(OSError):  # closing would not do: a forked worker may share the descriptor
            unlock(file)
