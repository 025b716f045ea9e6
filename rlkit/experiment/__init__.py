"""Whole runs: `train` from a preset, and `load`, `load_policy` and `evaluate` from a file."""

from rlkit.experiment.loading import evaluate, load, load_policy
from rlkit.experiment.training import train

__all__ = ["evaluate", "load", "load_policy", "train"]
