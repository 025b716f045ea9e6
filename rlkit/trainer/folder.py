"""A run's folder: its settings, logs and checkpoints, written by one run at a time."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rlkit.run_files import CHECKPOINTS, CONFIG, PROGRESS, make_superseded, position
from rlkit.trainer import tensorboard
from rlkit.trainer.finding import check_layout, numbered_checkpoints
from rlkit.trainer.plain_data import plain, scalars, to_json
from rlkit.trainer.record import EvaluationResult, Result, Totals


def check_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"run_dir {path} is a file. Choose a folder.")
    if any((path / name).exists() for name in (CONFIG, PROGRESS, CHECKPOINTS)):
        raise _taken(path)


def resume_command(path: Path) -> str:
    return f"rlkit resume {shlex.quote(str(path))}"


def _taken(path: Path) -> FileExistsError:
    if not numbered_checkpoints(path):
        return FileExistsError(
            f"{path} already holds a run, which has no checkpoint to go on from. Choose another "
            "run_dir, or delete this one if its run has stopped."
        )
    return FileExistsError(
        f"{path} already holds a run. Choose another run_dir, or go on with that run: "
        f"rlkit.load({str(path)!r}) or `{resume_command(path)}`."
    )


class RunFolder:
    """A resumed run touches nothing until `writing`, so that loading it only reads."""

    def __init__(self, path: Path, keep: int | None) -> None:
        self.path = path.absolute()
        self.keep = keep
        self.best_path = self.path / CHECKPOINTS / "best.ckpt"
        self.candidate_path = self.path / CHECKPOINTS / "evaluating.ckpt"
        self.best_return = -math.inf
        self._claim: bytes | None = None
        self._events: Path | None = None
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
            with (self.path / CONFIG).open("x") as file:
                file.write(json.dumps(plain(config), indent=2) + "\n")
        except FileExistsError:
            raise _taken(self.path) from None

    def release(self) -> None:
        """The trainer has jumped to another point, so its next write must rewind the folder."""
        if self._is_locked:
            self._has_jumped = True
        else:
            self._claim = None

    def follow(self, totals: Totals) -> None:
        """Rewind, if the trainer jumped while it held the folder."""
        if self._has_jumped:
            self._rewind(totals)

    @contextmanager
    def writing(self, totals: Totals) -> Iterator[None]:
        """Hold the folder for a trainer that is at this point of the run.

        The lock is held only while a trainer works, so that an idle one does not keep its run from
        being loaded. A claim in the lock file stops it from writing after another has gone on.
        """
        if self._is_locked:
            yield
            return
        with (self.path / ".lock").open("a+b") as file, locked(file, self.path):
            file.seek(0)
            if self._claim is None:
                claim = os.urandom(8).hex().encode()
                file.truncate(0)
                file.write(claim)
                file.flush()
                self._rewind(totals)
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
        with (self.path / PROGRESS).open("a") as file:
            file.write(to_json(result) + "\n")
        if self._events is not None:
            numbers = scalars({**result, "evaluation": None, "since_restore": None})
            tensorboard.append_scalars(self._events, position(result), numbers)

    def log_evaluation(self, evaluation: EvaluationResult) -> None:
        """Drawn once, at the step whose weights it measured."""
        if self._events is not None:
            numbers = scalars(
                {**evaluation, "env_steps": None, "offline_steps": None}, "evaluation/"
            )
            tensorboard.append_scalars(self._events, position(evaluation), numbers)

    def step_path(self, totals: Totals) -> Path:
        return self.path / CHECKPOINTS / f"step-{totals.position:010d}.ckpt"

    def video_path(self, totals: Totals, video_format: str) -> Path:
        return self.path / "videos" / f"step-{totals.position:010d}.{video_format}"

    def prune(self) -> None:
        if self.keep is not None:
            for _, path in numbered_checkpoints(self.path)[: -self.keep]:
                path.unlink()

    def record_best(self, counts: dict[str, int], mean_return: float) -> None:
        self.best_return = mean_return
        note = self.best_path.with_suffix(".json")
        draft = note.with_suffix(".tmp")
        draft.write_text(to_json({**counts, "return_mean": mean_return}) + "\n")
        draft.replace(note)

    def _rewind(self, totals: Totals) -> None:
        """Set aside what the folder holds of the run after this point. Nothing is deleted."""
        self._has_jumped = False
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        later = [path for steps, path in numbered_checkpoints(self.path) if steps > totals.position]
        progress = self.path / PROGRESS
        end, rest = _split_log(progress, totals.iterations)
        if later or rest:
            aside = make_superseded(self.path)
            for path in reversed(later):
                path.rename(aside / path.name)
            if rest:
                (aside / PROGRESS).write_bytes(rest)
                os.truncate(progress, end)
        with suppress(OSError, ValueError, KeyError, TypeError):
            best = json.loads(self.best_path.with_suffix(".json").read_text())
            if self.best_path.exists():
                self.best_return = float(best["return_mean"])
        self._events = tensorboard.start_file(self.path, totals.position)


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
def locked(file: IO[bytes], folder: Path) -> Iterator[None]:
    """An advisory lock, which the system drops if the process dies. Windows has only the claim."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FileExistsError(
            f"Another run is writing to {folder} right now. Stop it, or choose another run_dir."
        ) from None
    except OSError:  # some network file systems have no locks
        yield
        return
    try:
        yield
    finally:
        # Closing would not be enough: a forked worker may share the descriptor.
        fcntl.flock(file, fcntl.LOCK_UN)
