"""Further destinations for results, and the flat and JSON forms that all destinations share."""

import json
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from rlkit.extras import require
from rlkit.trainer.record import Result


class Logger:
    """Receives every result. Subclass it and pass `loggers=[...]`."""

    def start(self, config: dict[str, Any], run_dir: Path | None) -> None:
        """Before the trainer's first iteration; `config` is what config.json holds."""

    def write(self, result: Result) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define write(result).")

    def close(self) -> None:
        """When the trainer is closed."""


class WandbLogger(Logger):
    """Logs to Weights & Biases. The keywords go to `wandb.init`."""

    def __init__(self, **init_kwargs: Any) -> None:
        self._init = require("wandb", "wandb", "Logging to Weights & Biases").init
        self._init_kwargs = init_kwargs
        self._run: Any = None

    def start(self, config: dict[str, Any], run_dir: Path | None) -> None:
        self._run = self._init(**{"config": config, "dir": run_dir, **self._init_kwargs})
        # Its own step may only grow, and ours goes back when an earlier checkpoint is restored.
        axis = "gradient_steps" if "data" in config else "env_steps"
        self._run.define_metric("*", step_metric=axis)

    def write(self, result: Result) -> None:
        self._run.log(scalars(result))

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
            self._run = None


def as_loggers(loggers: Logger | Iterable[Logger]) -> tuple[Logger, ...]:
    given = tuple(loggers) if isinstance(loggers, list | tuple) else (loggers,)
    for logger in given:
        if not isinstance(logger, Logger):
            raise TypeError(f"loggers must be instances of rlkit.Logger, not {logger!r}.")
    return given


def scalars(tree: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in a result, under names such as "losses/value_loss"."""
    flat: dict[str, float] = {}
    for key, value in tree.items():
        if isinstance(value, float | int):
            flat[f"{prefix}{key}"] = value
        elif isinstance(value, dict):
            flat.update(scalars(value, f"{prefix}{key}/"))
    return flat


def to_json(tree: Any) -> str:
    """One line of strict JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(tree, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(plain(tree), allow_nan=False)


def plain(value: Any) -> Any:
    """JSON's types only. Anything else is described, for people to read."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return plain(value.tolist()) if hasattr(value, "tolist") else f"<{code_name(value)}>"


def code_name(value: Any) -> str:
    """Where a function, a class or an object's class comes from, as "module:name"."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"
