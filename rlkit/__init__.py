"""Reinforcement learning in plain PyTorch, at native speed.

Everything is imported on first use, so that an env worker never pays for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from rlkit.errors import (
        CaptureWarning,
        CheckpointError,
        DatasetError,
        EnvWorkerError,
        InexactResumeWarning,
        NonFiniteError,
        UnsupportedSpaceError,
    )
    from rlkit.experiment import evaluate, export, load, load_policy, train
    from rlkit.reporting import report
    from rlkit.sweeping import sweep, tune
    from rlkit.trainer import (
        Callback,
        Cosine,
        Evaluation,
        Linear,
        Logger,
        Piecewise,
        Trainer,
        WandbLogger,
    )

__all__ = [
    "Callback",
    "CaptureWarning",
    "CheckpointError",
    "Cosine",
    "DatasetError",
    "EnvWorkerError",
    "Evaluation",
    "InexactResumeWarning",
    "Linear",
    "Logger",
    "NonFiniteError",
    "Piecewise",
    "Trainer",
    "UnsupportedSpaceError",
    "WandbLogger",
    "evaluate",
    "export",
    "load",
    "load_policy",
    "report",
    "sweep",
    "train",
    "tune",
]

_HOMES = {"report": "rlkit.reporting", "sweep": "rlkit.sweeping", "tune": "rlkit.sweeping"}


def _home(name: str) -> str:
    if name.endswith(("Error", "Warning")):
        return "rlkit.errors"
    return _HOMES.get(name, "rlkit.experiment" if name.islower() else "rlkit.trainer")


def _subpackages() -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name in __all__:
            value = globals()[name] = getattr(importlib.import_module(_home(name)), name)
            return value
        if not name.startswith("_") and name in _subpackages():
            return importlib.import_module(f"rlkit.{name}")
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_subpackages(), "__version__"})
