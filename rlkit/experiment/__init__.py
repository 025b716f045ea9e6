"""Whole runs: `train` from a preset; `load`, `load_policy`, `evaluate` and `export` from a file."""

from rlkit.experiment.exports import export
from rlkit.experiment.loading import evaluate, load
from rlkit.experiment.training import train
from rlkit.trainer.saved_policy import load_policy

__all__ = ["evaluate", "export", "load", "load_policy", "train"]
