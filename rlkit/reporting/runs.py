"""Finds run folders and reads their logs. It needs neither torch nor a checkpoint."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.redaction import find_secrets, hide
from rlkit.run_files import (
    CONFIG,
    FINAL_EVALUATION,
    INCIDENTAL,
    PROGRESS,
    RETURN,
    SUPERSEDED,
    TRIAL,
    check_version,
    position,
    read_json,
    score_name,
    split_score,
)

INTERVALS = 50
_RECENT_EPISODES = 100
LOGGED = ("losses", "metrics")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
# Runs that differ in these alone are seeds of one method.
_INCIDENTAL = {*INCIDENTAL, "seed", "version", "versions", "evaluation"}


@dataclass
class Run:
    path: Path
    """With any secrets hidden, so it is for display only."""
    algorithm: str
    env: str
    seed: Any
    settings: dict[str, Any]
    method: str | None = None
    """What a sweep or the user called it."""
    steps: int = 0
    seconds: float = 0.0
    """Of training, without evaluation."""
    is_offline: bool = False
    evaluation_return: float | None = None
    """The mean return of the final weights, if they were evaluated."""
    training_return: float | None = None
    """The last record's `return_mean`."""
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """`[point, (steps, seconds, value)]`, under "training", "evaluation", "losses/NAME"..."""
    metrics: dict[str, dict[str, float]] = field(
        default_factory=lambda: {"evaluation": {}, "training": {}}
    )
    """The final means, under "evaluation" and "training"."""

    @property
    def own_score(self) -> str:
        """What the run itself was judged by."""
        chosen = self.settings.get("score")
        chosen = chosen if isinstance(chosen, str) else None
        return score_name({"metrics": self.metrics["evaluation"]}, chosen)

    def score(self, kind: str, metric: str = RETURN) -> float | None:
        """`kind` is "evaluation" or "training"."""
        sign, name = split_score(metric)
        value = getattr(self, f"{kind}_return") if name == RETURN else self.metrics[kind].get(name)
        return None if value is None else sign * value


class LeftOut(ValueError):
    """A run cannot be compared. The message completes the sentence "It was left out: ..."."""


def find(path: Path) -> Iterator[Path]:
    """The run folders at or under `path`, in order."""
    if not path.is_dir():
        raise NotADirectoryError(
            f"{path} is no folder. Give that of a run, or one that holds runs."
        )
    for folder, folders, names in os.walk(path):
        is_run = TRIAL in names or (CONFIG in names and PROGRESS in names)
        kept = (name for name in folders if name != SUPERSEDED and not name.startswith("."))
        folders[:] = sorted(kept, key=lambda name: (len(name), name))
        if is_run:
            yield Path(folder)


def shown(folder: Path) -> Path:
    """A folder's name for readers. The first release named a sweep's folders after secrets too."""
    parts = [hide(part) for part in folder.parts]
    with suppress(*_MALFORMED, OSError):
        trial = read_json(folder / TRIAL)
        for place, name in ((-2, trial["method"]), (-3, trial["settings"]["env"])):
            if len(parts) >= -place and (safe := hide(name, find_secrets(trial))) != name:
                parts[place] = safe.replace("/", "_")
    return Path(*parts)


def read(folder: Path) -> Run:
    name = TRIAL
    try:
        trial = _json(folder / name) if (folder / name).exists() else None
        if trial is not None and "result" not in trial:
            raise LeftOut(
                f"it failed: {trial['error']}" if "error" in trial else "it is unfinished"
            )
        run = _describe(shown(folder), _json(folder / (name := CONFIG)))
        name = PROGRESS
        points = _read_log(run, folder / name)
        if trial is not None:
            name, run.method = TRIAL, str(trial["method"])
            run.env = str(trial["settings"]["env"] or run.env)
            if (final := trial["result"]["evaluation"]) is not None:
                _add_evaluation(points, final)
        if (folder / (name := FINAL_EVALUATION)).exists():
            final = _json(folder / name)
            if position(final) == run.steps:  # or else the run has gone on since
                for key in [key for key in points if key.partition("/")[0] == "evaluation"]:
                    points[key] = [point for point in points[key] if point[0] < run.steps]
                _add_evaluation(points, final)
        points.pop("clock", None)
        run.curves = {hide(key): np.array(x, np.float64) for key, x in points.items() if x}
    except LeftOut:
        raise
    except (*_MALFORMED, OSError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise LeftOut(f"its {name} cannot be read ({type(error).__name__}: {why})") from None
    if "evaluation" in run.curves and run.curves["evaluation"][-1, 0] == run.steps:
        run.evaluation_return = float(run.curves["evaluation"][-1, 2])
        for key, curve in run.curves.items():
            if key.startswith("evaluation/") and curve[-1, 0] == run.steps:
                run.metrics["evaluation"][key.removeprefix("evaluation/")] = float(curve[-1, 2])
    if run.training_return is None and run.evaluation_return is None:
        raise LeftOut("it has no return, from training or from evaluating its final weights")
    return run


def _json(path: Path) -> Any:
    """With no secrets, which the first release wrote."""
    contents = read_json(path)
    check_version(Path(path.name), contents)
    secrets = find_secrets(contents)
    texts = {key: hide(contents[key], secrets) for key in ("method", "error") if key in contents}
    return hide(contents | texts)


def _describe(folder: Path, config: dict[str, Any]) -> Run:
    slots = config.pop("slots", {})
    # A schedule says more than the value that it starts from.
    flat = {**config.pop("hyperparameters"), **(config.pop("schedules", None) or {})}
    settings = {**slots, **config, **flat}
    env = settings.pop("env", None) or settings.get("eval_env") or "unnamed env"
    algorithm = settings["algorithm"].rpartition(":")[2].lower()
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL}
    return Run(folder, algorithm, str(env), config.get("seed"), _without_seeds(kept))


def _without_seeds(tree: dict[str, Any]) -> dict[str, Any]:
    """The settings less the seeds, which each member of a set of policies has too."""
    return {
        key: _without_seeds(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if key != "seed" and not key.endswith("/seed")
    }


def _read_log(run: Run, path: Path) -> dict[str, list[Any]]:
    points: dict[str, list[Any]] = {}
    ended: list[tuple[int, float, float, int]] = []
    measured: list[tuple[int, dict[str, Any]]] = []
    evaluating = 0.0
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError:
                if line.endswith("\n"):
                    raise LeftOut(f"line {number} of its {PROGRESS} is not JSON") from None
                break  # it is being written just now
            if record is None:
                continue
            evaluating += record["time"]["evaluation"]
            run.steps, run.seconds = position(record), record["time"]["total"] - evaluating
            run.is_offline = bool(record.get("offline_steps"))
            values = {f"{key}/{n}": value for key in LOGGED for n, value in record[key].items()}
            for name, value in values.items():
                if _is_number(value):
                    points.setdefault(name, []).append((run.steps, run.seconds, value))
            if _is_number(record["return_mean"]):
                run.training_return = float(record["return_mean"])
            newest = record["recent_returns"][::-1][: record["new_episodes"]]
            if returns := list(filter(_is_number, newest)):
                ended.append((run.steps, run.seconds, sum(returns), len(returns)))
            if record["new_episodes"]:
                measured.append((record["new_episodes"], record["metrics"]))
            points.setdefault("clock", []).append((run.steps, run.seconds, 0))
            if record["evaluation"] is not None:
                _add_evaluation(points, record["evaluation"])
    if ended:
        points["training"] = _by_interval(ended, run.steps)
    run.metrics["training"] = _recent_means(measured)
    return points


def _recent_means(measured: list[tuple[int, dict[str, Any]]]) -> dict[str, float]:
    """Over the last iterations that hold 100 episodes. `measured` has their counts and metrics."""
    sums: dict[str, tuple[float, int]] = {}
    episodes = 0
    for count, metrics in reversed(measured):
        for name, value in metrics.items():
            if _is_number(value):
                total, weight = sums.get(name, (0.0, 0))
                sums[name] = total + count * value, weight + count
        if (episodes := episodes + count) >= _RECENT_EPISODES:
            break
    return {hide(name): total / weight for name, (total, weight) in sums.items()}


def _is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _by_interval(ended: list[tuple[int, float, float, int]], length: int) -> list[Any]:
    """The mean return of the episodes that ended in each part of a run, at the last of them.

    `ended` has (steps, seconds, sum of returns, episodes) by iteration. A record's own
    `return_mean` would lag by 100 episodes, which may be all that a run has.
    """
    points = []
    for _, group in groupby(ended, lambda row: (row[0] - 1) * INTERVALS // max(length, 1)):
        steps, seconds, sums, counts = zip(*group, strict=True)
        points.append((steps[-1], seconds[-1], sum(sums) / sum(counts)))
    return points


def _add_evaluation(points: dict[str, list[Any]], evaluation: dict[str, Any]) -> None:
    """Records repeat the latest evaluation, and a parallel one arrives after its step."""
    steps, earlier = position(evaluation), points.get("evaluation", [])
    if evaluation["return_mean"] is not None and not (earlier and earlier[-1][0] >= steps):
        times = (seconds for at, seconds, _ in reversed(points.get("clock", [])) if at <= steps)
        place = steps, next(times, 0.0)
        points["evaluation"] = [*earlier, (*place, evaluation["return_mean"])]
        for name, value in evaluation.get("metrics", {}).items():
            if _is_number(value):
                points.setdefault(f"evaluation/{name}", []).append((*place, value))
