"""When a run stops."""

from typing import Any

from rlkit.checks import check_number, check_optional_count
from rlkit.run_files import score_of
from rlkit.trainer.evaluation.score import Score
from rlkit.trainer.logging.record import Totals


class Limits:
    """Totals since the start of the run. The first one that is reached stops it."""

    def __init__(
        self,
        steps: int | None = None,
        iterations: int | None = None,
        seconds: float | None = None,
        target_return: float | None = None,
    ) -> None:
        self.steps = check_optional_count("steps", steps, 0)
        self.iterations = check_optional_count("iterations", iterations, 0)
        self.seconds = None if seconds is None else check_number("seconds", seconds, 0)
        self.target_return = (
            None if target_return is None else check_number("target_return", target_return)
        )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def spent(self, totals: Totals) -> str | None:
        """The name of a limit on effort that has been reached."""
        used = {
            "steps": totals.steps,
            "iterations": totals.iterations,
            "seconds": totals.seconds,
        }
        for name, value in used.items():
            if (limit := getattr(self, name)) is not None and value >= limit:
                return name
        return None

    def on_target(self, totals: Totals, evaluates: bool, score: Score | None = None) -> bool:
        """Judged by evaluation where the run has it, and else by recent training episodes."""
        if self.target_return is None:
            return False
        score = score or Score()
        if evaluates:
            value = None if totals.evaluation is None else score_of(totals.evaluation, score.name)
        else:
            value = score.of_training(totals)
        return value is not None and value >= self.target_return
