"""Finds run folders and reads their logs. It needs neither torch nor a checkpoint."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import run_files
from rlkit.redaction import find_secrets, hide
from rlkit.run_files import CONFIG, FINAL_EVALUATION, PROGRESS, RETURN, TRIAL, position, read_json

INTERVALS = 50
LOGGED = ("losses", "metrics")
KINDS = ("evaluation", "training")
"""Of the episodes that a score may come from."""
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_EXTREME = re.compile(r"policy/[^/]*/return_(min|max)")
# Runs that differ in these alone are seeds of one method.
_INCIDENTAL = {*run_files.INCIDENTAL, "seed", "version", "versions", "evaluation"}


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
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """`[point, (steps, seconds, value)]`, under "training", "evaluation", "losses/NAME"..."""
    metrics: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    """For each of `KINDS`, the final means of the return and of the episodes' metrics."""

    cost_limits: dict[str, float] = field(default_factory=dict)
    """Those at its end, by key."""

    @property
    def own_score(self) -> str:
        """What the run itself was judged by."""
        chosen = self.settings.get("score")
        chosen = chosen if isinstance(chosen, str) else None
        return run_files.score_name({"metrics": self.metrics["evaluation"]}, chosen)

    def score(self, kind: str, metric: str = RETURN) -> float | None:
        sign, name = run_files.split_score(metric)
        return sign * self.metrics[kind][name] if name in self.metrics[kind] else None


class LeftOut(Exception):
    """A run cannot be compared. The message completes the sentence "It was left out: ..."."""


def find(path: Path) -> Iterator[Path]:
    """The run folders at or under `path`, in order."""
    if not path.is_dir():
        advice = "Give that of a run, or one that holds runs."
        raise NotADirectoryError(f"{path} is no folder. {advice}")
    for folder, folders, names in os.walk(path):
        kept = (name for name in folders if name != run_files.SUPERSEDED and name[0] != ".")
        folders[:] = sorted(kept, key=lambda name: (len(name), name))
        if TRIAL in names or (CONFIG in names and PROGRESS in names):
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
            state = f"failed: {trial['error']}" if "error" in trial else "is unfinished"
            raise LeftOut(f"it {state}")
        run = _describe(shown(folder), _json(folder / (name := CONFIG)))
        points = _read_log(run, folder / (name := PROGRESS))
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
    except (*_MALFORMED, OSError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise LeftOut(f"its {name} cannot be read ({type(error).__name__}: {why})") from None
    for key, curve in run.curves.items():
        kind, _, metric = key.partition("/")
        if kind == "evaluation" and curve[-1, 0] == run.steps:
            run.metrics[kind].setdefault(metric or RETURN, float(curve[-1, 2]))
    if all(run.score(kind) is None for kind in KINDS):
        raise LeftOut("it has no return, from training or from evaluating its final weights")
    return run


def _json(path: Path) -> Any:
    """With no secrets, which the first release wrote."""
    contents = read_json(path)
    run_files.check_version(Path(path.name), contents)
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
    kept = ((key, value) for key, value in tree.items() if key.rpartition("/")[2] != "seed")
    return {key: _without_seeds(value) if isinstance(value, dict) else value for key, value in kept}


def _read_log(run: Run, path: Path) -> dict[str, list[Any]]:
    points: dict[str, list[Any]] = defaultdict(list)
    ended: list[tuple[int, float, float, int]] = []
    measured: list[tuple[int, dict[str, Any]]] = []
    evaluating = 0.0
    with path.open(encoding="utf-8-sig") as file:
        for number, line in (each for each in enumerate(file, 1) if each[1].strip()):
            try:
                record = json.loads(line)
            except ValueError:
                if line.endswith("\n"):
                    raise LeftOut(f"line {number} of its {PROGRESS} is not JSON") from None
                break  # it is being written just now
            evaluating += record["time"]["evaluation"]
            run.steps, run.seconds = position(record), record["time"]["total"] - evaluating
            run.is_offline = bool(record.get("offline_steps"))
            limits = record.get("cost_limits", {})
            run.cost_limits = {hide(key): float(limit) for key, limit in limits.items()}
            for key in LOGGED:
                _add_points(points, key, record[key], (run.steps, run.seconds))
            if _is_number(record["return_mean"]):
                run.metrics["training"][RETURN] = float(record["return_mean"])
            newest = record["recent_returns"][::-1][: record["new_episodes"]]
            if returns := list(filter(_is_number, newest)):
                ended.append((run.steps, run.seconds, sum(returns), len(returns)))
            if record["new_episodes"]:
                measured.append((record["new_episodes"], record["metrics"]))
            points["clock"].append((run.steps, run.seconds, 0))
            if record["evaluation"] is not None:
                _add_evaluation(points, record["evaluation"])
    points["training"] = _by_interval(ended, run.steps)
    run.metrics["training"] = _recent_means(measured) | run.metrics["training"]
    return points


def _recent_means(measured: list[tuple[int, dict[str, Any]]]) -> dict[str, float]:
    """Over the last iterations that hold 100 episodes. `measured` has their counts and metrics."""
    sums: dict[str, tuple[float, int]] = {}
    extremes: dict[str, float] = {}
    episodes = 0
    for count, metrics in reversed(measured):
        for name, value in metrics.items():
            if _is_number(value) and (extreme := _EXTREME.fullmatch(name)):
                choose = min if extreme[1] == "min" else max
                extremes[hide(name)] = choose(value, extremes.get(hide(name), value))
            elif _is_number(value):
                total, weight = sums.get(name, (0.0, 0))
                sums[name] = total + count * value, weight + count
        if (episodes := episodes + count) >= run_files.RECENT_EPISODES:
            break
    return {hide(name): total / weight for name, (total, weight) in sums.items()} | extremes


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
    steps, earlier = position(evaluation), points["evaluation"]
    if evaluation["return_mean"] is not None and not (earlier and earlier[-1][0] >= steps):
        time = next((seconds for at, seconds, _ in reversed(points["clock"]) if at <= steps), 0.0)
        earlier.append((steps, time, evaluation["return_mean"]))
        _add_points(points, "evaluation", evaluation.get("metrics", {}), (steps, time))


def _add_points(points: dict[str, list[Any]], key: str, values: dict, at: tuple) -> None:
    for name, value in values.items():
        if _is_number(value):
            points[f"{key}/{name}"].append((*at, value))
