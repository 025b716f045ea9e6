"""The training loop and its parts. `rlkit.train` puts them together from a preset."""

from rlkit.trainer.callbacks import Callback
from rlkit.trainer.evaluation import Evaluation
from rlkit.trainer.loggers import Logger, WandbLogger
from rlkit.trainer.loop import Trainer
from rlkit.trainer.record import Result
from rlkit.trainer.schedules import Cosine, Linear, Piecewise

__all__ = [
    "Callback",
    "Cosine",
    "Evaluation",
    "Linear",
    "Logger",
    "Piecewise",
    "Result",
    "Trainer",
    "WandbLogger",
]
