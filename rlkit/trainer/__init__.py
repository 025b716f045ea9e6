"""The training loop and its parts. `rlkit.train` puts them together from a preset."""

from rlkit.trainer.callbacks import Callback
from rlkit.trainer.evaluation.evaluator import Evaluation
from rlkit.trainer.logging.loggers import Logger, WandbLogger
from rlkit.trainer.logging.record import Result
from rlkit.trainer.loop import Trainer
from rlkit.trainer.schedules import Cosine, Linear, Piecewise

__all__ = [
    "Callback", "Cosine", "Evaluation", "Linear", "Logger", "Piecewise", "Result", "Trainer",
    "WandbLogger",
]  # fmt: skip
