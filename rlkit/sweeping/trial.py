"""One run of a sweep: what it is, and how it ended."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from rlkit.experiment.training import Algorithm, over_preset
from rlkit.redaction import find_secrets, hide
from rlkit.run_files import INCIDENTAL, RETURN, score_of
from rlkit.trainer.logging.plain_data import code_name, plain
from rlkit.trainer.schedules import Schedule

_CALL = object()
"""The one key of a dict that stands for a `functools.partial`."""


@dataclass(frozen=True)
class Trial:
    """One method on one env with one seed. `keywords` go to `rlkit.train`."""

    method: str
    algorithm: Algorithm
    env: object
    seed: int
    keywords: Mapping[str, Any]
    settings: Mapping[str, Any]
    """All that decides the result, beside the seed, as plain data with no secrets."""
    criteria: Mapping[str, float]
    home: Path
    """Holds the seeds of this method on this env, within the sweep's folder."""

    @property
    def folder(self) -> Path:
        return self.home / f"seed-{self.seed}"

    def secrets(self) -> set[str]:
        return find_secrets(_spelled_out([self.env, self.keywords]))


class Ending(TypedDict, total=False):
    """What a trial's process sends back: a result or an error. `trial.json` holds it."""

    result: dict[str, Any]
    error: str
    warnings: list[str]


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
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Those of the final evaluation."""
    score_name: str = RETURN
    cost_limits: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The run's `cost_limit` by key. Criteria and tuning ask that `metrics` keep them."""

    @property
    def score(self) -> float | None:
        """What criteria and tuning go by: the run's `score`, in its final evaluation."""
        evaluation = {"return_mean": self.evaluation_return, "metrics": self.metrics}
        return score_of(evaluation, self.score_name)

    @property
    def passed(self) -> bool:
        return self.error is None and not self.shortfalls


def describe(value: object) -> Any:
    """As plain data, with no secrets. Code goes by its name."""
    return hide(_named(hide(_spelled_out(value))))  # hidden twice, as a record that is read is


def _spelled_out(value: object) -> object:
    """The arguments of a `functools.partial` become data too, and so can be searched."""
    if isinstance(value, Mapping):
        return {str(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    if isinstance(value, functools.partial):
        return {_CALL: _spelled_out([value.func, value.args, value.keywords])}
    if isinstance(value, Schedule):
        return str(value)
    return code_name(value) if callable(value) else plain(value)


def _named(value: object) -> Any:
    if isinstance(value, list):
        return [_named(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _CALL not in value:
        return {key: _named(item) for key, item in value.items()}
    function, arguments, keywords = _named(value[_CALL])
    given = [*map(str, arguments), *(f"{key}={item}" for key, item in keywords.items())]
    return f"{function}({', '.join(given)})"


def settled(algorithm: Algorithm, env: object, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords laid over the preset, as for a run with a folder."""
    return over_preset(algorithm, {**keywords, "env": env, "run_dir": "."}).merged


def settings_of(algorithm: Algorithm, env: object, keywords: Mapping[str, Any]) -> dict[str, Any]:
    merged = {"algorithm": algorithm, "env": env, **settled(algorithm, env, keywords)}
    return describe({name: value for name, value in merged.items() if name not in INCIDENTAL})
