"""Reinforcement learning in plain PyTorch, at native speed.

Everything is imported on first use, so that an env worker never pays for torch.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlkit._version import __version__ as __version__
    from rlkit.capture import compile
    from rlkit.errors import (
        CaptureWarning,
        CheckpointError,
        DatasetError,
        EnvWorkerError,
        InexactResumeWarning,
        LearnerError,
        NonFiniteError,
        UnsupportedSpaceError,
    )
    from rlkit.experiment import evaluate, export, load, load_policy, train
    from rlkit.reporting import report
    from rlkit.sweeping import sweep, tune
    from rlkit.trainer import Callback, Evaluation, Logger, Trainer, WandbLogger
    from rlkit.trainer.schedules import Cosine, Linear, Piecewise

__all__ = [
    "Callback", "CaptureWarning", "CheckpointError", "Cosine", "DatasetError", "EnvWorkerError",
    "Evaluation", "InexactResumeWarning", "LearnerError", "Linear", "Logger", "NonFiniteError",
    "Piecewise", "Trainer", "UnsupportedSpaceError", "WandbLogger",
    "compile", "evaluate", "export", "load", "load_policy", "report", "sweep", "train", "tune",
]  # fmt: skip

_HOMES = {"report": "reporting", "sweep": "sweeping", "tune": "sweeping", "__version__": "_version"}
_HOMES["compile"] = "capture"


def _home(name: str) -> str:
    if name.endswith(("Error", "Warning")):
        return "rlkit.errors"
    return "rlkit." + _HOMES.get(name, "experiment" if name.islower() else "trainer")


def _subpackages() -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        from rlkit._garbage import import_without_collection

        if name in __all__ or name in _HOMES:
            value = globals()[name] = getattr(import_without_collection(_home(name)), name)
            return value
        if not name.startswith("_") and name in _subpackages():
            return import_without_collection(f"rlkit.{name}")
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_subpackages(), "__version__"})
