"""Destinations for results, beside the run's folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlkit.extras import require
from rlkit.trainer.plain_data import scalars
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
