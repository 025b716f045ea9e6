"""One run of a sweep: what it is, and how it ended."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.experiment.training import over_preset
from rlkit.run_files import INCIDENTAL
from rlkit.trainer.plain_data import code_name, plain
from rlkit.trainer.schedules import Schedule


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
    evaluation_return: float | None = None
    """The mean in the final evaluation."""
    training_return: float | None = None
    """The last record's `return_mean`."""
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
    return describe({name: value for name, value in merged.items() if name not in INCIDENTAL})
