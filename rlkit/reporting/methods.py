"""Sorts runs into methods: those with the same settings on one env, which differ by seed."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.reporting import statistics
from rlkit.reporting.runs import Run
from rlkit.run_files import RETURN

POINTS = 100
AXES = ("steps", "seconds")
_MOST_SETTINGS_IN_A_NAME = 2


@dataclass
class Method:
    env: str
    name: str
    runs: list[Run]
    score: str = "training"
    """Whose episodes the methods on this env are compared by: "training" or "evaluation"."""
    metric: str = RETURN
    """What is compared in those episodes."""

    @property
    def scores(self) -> list[Any]:
        return [run.score(self.score, self.metric) for run in self.runs]

    def curve(self, name: str, axis: str) -> tuple[np.ndarray, np.ndarray, Any, Any] | None:
        """(x, middle, low, high) where every run has points, so no run's end moves the line."""
        if not all(name in run.curves for run in self.runs):
            return None
        lines = [run.curves[name][:, [AXES.index(axis), 2]].T for run in self.runs]
        start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
        if start > end:
            return None
        grid = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in lines]))
        if len(grid) > POINTS:
            grid = np.linspace(start, end, POINTS)
        return grid, *statistics.band(np.array([np.interp(grid, *line) for line in lines]))


def group(runs: Iterable[Run]) -> list[Method]:
    by_name: dict[tuple[str, str], dict[str, list[Run]]] = {}
    for run in runs:
        kinds = by_name.setdefault((run.env, run.method or run.algorithm), {})
        kinds.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    methods = []
    for (env, name), kinds in by_name.items():
        keys = differing([each[0] for each in kinds.values()])
        folders = [run.path.absolute() for each in kinds.values() for run in each]
        for members in kinds.values():
            words = [f"{key}={as_text(members[0].settings.get(key))}" for key in keys]
            if len(keys) > _MOST_SETTINGS_IN_A_NAME:
                words = [f"({os.path.relpath(members[0].path, os.path.commonpath(folders))})"]
            methods.append(Method(env, " ".join([name, *words]), members))
    return methods


def differing(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    first = runs[0].settings
    return [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
