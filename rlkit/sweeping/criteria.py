"""What a trial must reach to pass."""

from collections.abc import Mapping
from typing import Any

from rlkit.checks import check_number
from rlkit.run_files import broken_limits
from rlkit.spelling import suggestion
from rlkit.sweeping.trial import Outcome

CRITERIA = {
    "min_return": "the least mean return, or `score`, in a trial's final evaluation",
    "max_steps": "the most steps that it may take, as when it stops at target_return",
    "max_seconds": "the most seconds of training that it may take",
}


def read(table: Mapping[str, Any], target_return: float | None) -> dict[str, float]:
    """A trial that is to stop at a return must reach it, unless the table asks for another."""
    for name in table:
        if name not in CRITERIA:
            raise ValueError(
                f"There is no criterion {name!r}; there are {', '.join(CRITERIA)}."
                + (suggestion(str(name), CRITERIA) or " Settings go above `criteria`.")
            )
    implied = {} if target_return is None else {"min_return": target_return}
    return {name: check_number(name, value) for name, value in {**implied, **table}.items()}


def shortfalls(wanted: Mapping[str, float], outcome: Outcome) -> tuple[str, ...]:
    found = []
    if (least := wanted.get("min_return")) is not None:
        if outcome.score is None:
            found.append("no evaluation episode finished")
        elif not outcome.score >= least:  # NaN misses too
            found.append(f"{outcome.score_name} {outcome.score:g} is below {least:g}")
        found += over_limits(outcome)
    for unit, used in (("steps", outcome.steps), ("seconds", outcome.seconds)):
        if (most := wanted.get(f"max_{unit}")) is not None and used > most:
            found.append(f"{used:,.10g} {unit} are more than {most:,.10g}")
    return tuple(found)


def over_limits(outcome: Outcome) -> list[str]:
    """Each limit on cost that its final evaluation broke, in words."""
    costs, limits = outcome.metrics, outcome.cost_limits
    broken = (key for key in broken_limits(costs, limits) if key in costs)
    return [f"{key} {costs[key]:g} is over its limit of {limits[key]:g}" for key in broken]
