"""A run's folder: its settings, logs and checkpoints, written by one run at a time."""

import json
import math
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from rlkit import checkpoint
from rlkit.errors import CheckpointError
from rlkit.trainer import checks, tensorboard
from rlkit.trainer.loggers import plain, scalars, to_json
from rlkit.trainer.record import EvaluationResult, Result, position

CONFIG, PROGRESS, CHECKPOINTS, BEST = "config.json", "progress.jsonl", "checkpoints", "best.ckpt"
_STEP_FILE = re.compile(r"step-(\d+)\.ckpt")


class Found(NamedTuple):
    checkpoint: checkpoint.Checkpoint
    run_dir: Path | None
    """The run folder that the file lies in, if any."""


Saved = str | os.PathLike[str] | bytes | Found
"""A checkpoint file, a run folder, or a checkpoint in memory."""


def numbered_checkpoints(run_dir: Path) -> list[tuple[int, Path]]:
    """(env steps, file), oldest first."""
    matches = ((_STEP_FILE.fullmatch(p.name), p) for p in (run_dir / CHECKPOINTS).glob("step-*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def find(saved: Saved) -> Found:
    """The checkpoint that `saved` stands for: for a run folder, its newest good one."""
    if isinstance(saved, Found):
        return saved
    if isinstance(saved, bytes | bytearray | memoryview):
        return Found(checkpoint.read(saved), None)
    if not isinstance(saved, str | os.PathLike):
        raise TypeError(
            f"Expected a path or the bytes of a checkpoint, not {type(saved).__name__}."
        )
    path = checks.path("The checkpoint's path", saved)
    if not path.is_dir():
        home = path.absolute().parent
        in_run = home.name == CHECKPOINTS and (home.parent / CONFIG).exists()
        return Found(checkpoint.read(path), home.parent if in_run else None)
    damaged: list[str] = []
    for _, file in reversed(numbered_checkpoints(path)):
        try:
            found = checkpoint.read(file)
        except CheckpointError as error:
            damaged.append(str(error))
            continue
        if damaged:
            warnings.warn(
                f"Using {file}, because newer checkpoints cannot be read. {' '.join(damaged)}",
                stacklevel=3,
            )
        return Found(found, path)
    if damaged:
        raise CheckpointError(f"No checkpoint of the run {path} can be read. {' '.join(damaged)}")
    if (path / CONFIG).exists():
        raise CheckpointError(
            f"The run in {path} has no {CHECKPOINTS}/step-*.ckpt: it has not got as far as its "
            "first. If it has stopped, start it again in an empty folder."
        )
    raise CheckpointError(
        f"{path} has no {CHECKPOINTS}/step-*.ckpt. Give a run folder or a checkpoint file."
    )


def read_meta(found: Found, *kinds: str) -> dict[str, Any]:
    """The checkpoint's description of itself, which must be one of these kinds."""
    meta = found.checkpoint.meta
    kind = meta.get("kind") if isinstance(meta, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        held = (
            "a policy alone; rlkit.load_policy reads it" if kind == "policy" else "something else"
        )
        raise CheckpointError(f"This checkpoint holds no {' or '.join(kinds)}, but {held}.")
    policy = meta.get("policy")
    is_sound = isinstance(policy, dict) and isinstance(policy.get("slots"), list)
    if kind == "trainer":
        is_sound &= isinstance(meta.get("schedules"), dict) and "has_buffer" in meta
    if not is_sound:
        raise CheckpointError(f"The checkpoint's description of its {kind} is malformed.")
    return meta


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
    """Touches nothing until `create` or `writing`, so that loading a run only reads it."""

    def __init__(self, path: Path, keep: int | None) -> None:
        self.path = path.absolute()
        self.keep = keep
        self.best_path = self.path / CHECKPOINTS / BEST
        self.candidate_path = self.path / CHECKPOINTS / "evaluating.ckpt"
        self.best_return = -math.inf
        self._claim: bytes | None = None
        self._events: Path | None = None
        self._is_locked = self._has_jumped = False

    def is_at(self, path: Path | None) -> bool:
        return path is not None and path.resolve() == self.path.resolve()

    def create(self, config: dict[str, Any]) -> None:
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

    def follow(self, iteration: int, env_steps: int) -> None:
        """Rewind, if the trainer jumped while it held the folder."""
        if self._has_jumped:
            self._rewind(iteration, env_steps)

    @contextmanager
    def writing(self, iteration: int, env_steps: int) -> Iterator[None]:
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
                self._rewind(iteration, env_steps)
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

    def step_path(self, env_steps: int) -> Path:
        return self.path / CHECKPOINTS / f"step-{env_steps:010d}.ckpt"

    def video_path(self, steps: int, video_format: str) -> Path:
        return self.path / "videos" / f"step-{steps:010d}.{video_format}"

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

    def _rewind(self, iteration: int, env_steps: int) -> None:
        """Set aside what the folder holds of the run after this point. Nothing is deleted."""
        self._has_jumped = False
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        later = [path for steps, path in numbered_checkpoints(self.path) if steps > env_steps]
        progress = self.path / PROGRESS
        end, rest = _split_log(progress, iteration)
        if later or rest:
            names = (self.path / "superseded" / str(number) for number in count(1))
            aside = next(name for name in names if not name.exists())
            aside.mkdir(parents=True)
            for path in reversed(later):
                path.rename(aside / path.name)
            if rest:
                (aside / PROGRESS).write_bytes(rest)
                os.truncate(progress, end)
        with suppress(OSError, ValueError, KeyError, TypeError):
            best = json.loads(self.best_path.with_suffix(".json").read_text())
            if self.best_path.exists():
                self.best_return = float(best["return_mean"])
        self._events = tensorboard.start_file(self.path, env_steps)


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
