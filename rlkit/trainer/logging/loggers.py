"""Destinations for results, beside the run's folder."""

import sys
from pathlib import Path
from typing import Any

from rlkit.checks import check_flag
from rlkit.extras import require
from rlkit.redaction import holds_secret
from rlkit.trainer.logging.plain_data import scalars
from rlkit.trainer.logging.record import EvaluationResult, Result


class Logger:
    """Receives every result. Subclass it and pass `loggers=[...]`."""

    def start(self, config: dict[str, Any], run_dir: Path | None) -> None:
        """Before the trainer's first iteration; `config` is what config.json holds."""

    def write(self, result: Result) -> None:
        """After each iteration, with its record."""
        raise NotImplementedError(f"{type(self).__name__} must define write(result).")

    def write_evaluation(self, evaluation: EvaluationResult) -> None:
        """The final evaluation, which comes after the last result."""

    def write_checkpoint(self, path: Path) -> None:
        """After the run wrote a checkpoint to its folder. It may later delete or replace it."""

    def close(self) -> None:
        """When the trainer is closed."""


class WandbLogger(Logger):
    """Logs each trainer to a run of its own at Weights & Biases.

    Args:
        upload_checkpoints: Also upload each checkpoint that the run writes to its folder, as a
            version of the artifact "checkpoint-ID" or "best-ID", where ID is that of the W&B run.
        **init_kwargs: Go to `wandb.init`, such as `project` and the run's `name`.

    Raises:
        ValueError: At the start of a run that has no `run_dir`, if checkpoints are to be uploaded.
    """

    run: Any
    """The W&B run, from the first iteration until the trainer is closed."""

    def __init__(self, *, upload_checkpoints: bool = False, **init_kwargs: Any) -> None:
        require("wandb", "wandb", "Logging to Weights & Biases")
        self._uploads = check_flag("upload_checkpoints", upload_checkpoints)
        self._init_kwargs, self.run = init_kwargs, None
        self._axis: dict[str, int] = {}

    def start(self, config: dict[str, Any], run_dir: Path | None) -> None:
        if self._uploads and run_dir is None:
            raise ValueError("Checkpoints can be uploaded only from a run_dir. Give the run one.")
        import wandb

        self.close()  # one logger may serve the trainers of a loop in turn
        keywords: dict[str, Any] = {"config": config, "dir": run_dir}
        if wandb.run is not None:  # which `init` would hand back
            keywords["reinit"] = "create_new"
        keywords |= self._init_kwargs
        if holds_secret(sys.argv):  # its metadata has the command line
            settings = wandb.Settings.model_validate(keywords.get("settings") or {})
            keywords["settings"] = settings.model_copy(update={"x_disable_meta": True})
        self.run = wandb.init(**keywords)
        # Its own step may only grow, and ours goes back when an earlier checkpoint is restored.
        axis = "gradient_steps" if "data" in config else "env_steps"
        self.run.define_metric("*", step_metric=axis)

    def write(self, result: Result) -> None:
        self.run.log(scalars(result))
        self._axis = {"env_steps": result["env_steps"], "gradient_steps": result["gradient_steps"]}

    def write_evaluation(self, evaluation: EvaluationResult) -> None:
        self.run.log({**self._axis, **scalars(evaluation, "evaluation/")})

    def write_checkpoint(self, path: Path) -> None:
        if self._uploads:
            # W&B copies the file at once, so the run may prune it before it has been sent.
            name = "best" if path.name.startswith("best") else "checkpoint"
            aliases = [] if name == "best" else [path.stem]
            self.run.log_artifact(path, f"{name}-{self.run.id}", "model", aliases)

    def close(self) -> None:
        if self.run is not None:
            self.run.finish()
            self.run = None
