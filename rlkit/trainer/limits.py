"""When a run stops."""

from typing import Any

from rlkit.checks import check_number, check_optional_count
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
        target = None if target_return is None else check_number("target_return", target_return)
        self.target_return = target

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def spent(self, totals: Totals) -> str | None:
        """The name of a limit on effort that has been reached."""
        for name in ("steps", "iterations", "seconds"):
            if (limit := getattr(self, name)) is not None and getattr(totals, name) >= limit:
                return name
        return None
