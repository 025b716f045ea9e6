"""One run of a sweep: what it is, what its folder records of it, and how it is carried out."""

import functools
import json
import sys
import traceback
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rlkit.checkpoint.atomic import replace_file
from rlkit.experiment import loading
from rlkit.experiment.training import find_algorithm, over_preset, prepare
from rlkit.trainer import Trainer
from rlkit.trainer.folder import find, numbered_checkpoints
from rlkit.trainer.loggers import code_name, plain
from rlkit.trainer.record import summarise_evaluation
from rlkit.trainer.schedules import Schedule

RECORD, LOG, VERSION = "trial.json", "log.txt", 1
# They change where and how a run is watched and kept, but not what it learns.
_INCIDENTAL = (
    *(
        "preset",
        "run_dir",
        "progress",
        "loggers",
        "address",
        "checkpoint_every",
        "keep_checkpoints",
    ),
    *("video_every", "video_episodes", "video_format"),
)


@dataclass(frozen=True)
class Trial:
    method: str
    algorithm: Any
    env: Any
    seed: int
    keywords: Mapping[str, Any]
    settings: Mapping[str, Any]
    """All that decides the result, beside the seed, as plain data."""
    criteria: Mapping[str, float]
    home: Path
    """Holds the seeds of this method on this env, within the sweep's folder."""

    @property
    def folder(self) -> Path:
        return self.home / f"seed-{self.seed}"


@dataclass(frozen=True)
class Outcome:
    """How one trial of a sweep ended."""

    method: str
    env: str | None
    seed: int
    run_dir: Path | None
    """None if the sweep kept no files."""
    return_mean: float | None = None
    """In the final evaluation."""
    training_return: float | None = None
    steps: int = 0
    seconds: float = 0.0
    error: str | None = None
    shortfalls: tuple[str, ...] = ()
    """The criteria that it did not meet, in words."""

    @property
    def passed(self) -> bool:
        return self.error is None and not self.shortfalls


def describe(value: Any) -> Any:
    """As plain data. Code goes by its name."""
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, functools.partial):
        given = [
            *map(describe, value.args),
            *(f"{k}={describe(v)}" for k, v in value.keywords.items()),
        ]
        return f"{describe(value.func)}({', '.join(map(str, given))})"
    if isinstance(value, Schedule):
        return str(value)
    return code_name(value) if callable(value) else plain(value)


def settled(algorithm: Any, env: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords laid over the preset, as for a run with a folder."""
    return over_preset(algorithm, {**keywords, "env": env, "run_dir": "."})[1]


def settings_of(algorithm: Any, env: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    merged = {"algorithm": algorithm, "env": env, **settled(algorithm, env, keywords)}
    return describe({name: value for name, value in merged.items() if name not in _INCIDENTAL})


def read_record(file: Path) -> dict[str, Any] | None:
    if not file.exists():
        return None
    try:
        record = json.loads(file.read_text("utf-8-sig"))
        version = record["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{file} is damaged. Delete its folder to run that part again.") from None
    if version != VERSION:
        raise ValueError(f"{file} has version {version}, and this rlkit reads {VERSION}.")
    return record


def write_record(file: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps(plain({"version": VERSION, **record}), indent=2) + "\n"
    replace_file(file, lambda stream: stream.writelines([text.encode()]))


def earlier_result(trial: Trial, folder: Path) -> dict[str, Any] | None:
    """That of a finished run in the folder. Raises if the folder belongs to another experiment."""
    record = read_record(folder / RECORD)
    if record is None:
        if folder.is_dir() and any(folder.glob("[!.]*")):
            raise FileExistsError(f"{folder} is no trial of a sweep. Choose another run_dir.")
        return None
    old = record.get("settings", {})
    is_worth_keeping = record.get("result") or (
        numbered_checkpoints(folder) and not record.get("error")
    )
    if old != trial.settings and is_worth_keeping:
        name = next(
            n for n in {**old, **trial.settings} if old.get(n, ...) != trial.settings.get(n, ...)
        )
        raise FileExistsError(
            f"{folder} was run with {name} = {old.get(name, 'its default')}, and now that is "
            f"{trial.settings.get(name, 'its default')}. Choose another run_dir, or delete that "
            "method's folder."
        )
    return record.get("result")


def open_folder(trial: Trial, folder: Path) -> None:
    """Set aside an earlier attempt that cannot be resumed. Nothing is deleted."""
    record = read_record(folder / RECORD)
    if record and not (record.get("settings") == trial.settings and numbered_checkpoints(folder)):
        names = (folder / "superseded" / str(number) for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir(parents=True)
        for path in list(folder.iterdir()):
            if path.name != "superseded":
                path.rename(aside / path.name)
    note(trial, folder, {})


def note(trial: Trial, folder: Path, ending: Mapping[str, Any]) -> None:
    """`ending` has a "result" or an "error", or neither while the trial is unfinished."""
    write_record(
        folder / RECORD,
        {"method": trial.method, "seed": trial.seed, "settings": trial.settings, **ending},
    )


def carry_out(trial: Trial, folder: Path, smoke: bool) -> dict[str, Any]:
    """Train or resume, then evaluate, in this process. Returns the ending."""
    if not (folder / RECORD).exists():
        return {"error": f"This machine has no {folder}. Choose a run_dir that all nodes share."}
    with (
        (folder / LOG).open("a", buffering=1, encoding="utf-8") as log,
        redirect_stdout(log),
        redirect_stderr(log),
        warnings.catch_warnings(record=True) as caught,
    ):
        try:
            ending: dict[str, Any] = {"result": _train(trial, folder, smoke)}
        except Exception as error:
            traceback.print_exc()
            said = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
            ending = {"error": f"{type(error).__name__}: {' '.join(said):.500}"}
        texts = list(dict.fromkeys(str(each.message) for each in caught))
        print(*(f"warning: {text}\n" for text in texts), sep="", end="", file=sys.stderr)
    return {**ending, "warnings": texts}


def _train(trial: Trial, folder: Path, smoke: bool) -> dict[str, Any]:
    trainer, limits = _start(trial, folder)
    with trainer:
        last = trainer.run(**({**limits, "iterations": 1} if smoke else limits))
        training = None if last is None else last["return_mean"]
        evaluation = score = None
        if trainer.evaluation is not None and smoke:
            trainer.evaluate(steps=10)
        elif trainer.evaluation is not None:
            evaluation = summarise_evaluation(trainer.evaluate(), **trainer.totals.counts())
            score = evaluation["return_mean"]
    return {
        "return_mean": score,
        "training_return": training,
        "steps": trainer.steps,
        "seconds": trainer.totals.seconds,
        "evaluation": evaluation,
    }


def _start(trial: Trial, folder: Path) -> tuple[Trainer, dict[str, Any]]:
    keywords = dict(trial.keywords)
    if not numbered_checkpoints(folder):
        steps = keywords.pop("steps", None)
        keywords.update(seed=trial.seed, run_dir=folder)
        trainer, limits = prepare(trial.algorithm, trial.env, steps, keywords)
        return trainer, limits.given()
    found, cls = find(folder), find_algorithm(trial.algorithm)
    known = {**settled(trial.algorithm, trial.env, keywords), "algorithm": cls}
    names = {*loading.slots(found), "device", "capture", *(n for n in _INCIDENTAL if n in keywords)}
    objects = {name: known[name] for name in names - {"preset"} if name in known}
    return loading.load(found, **objects), {}
