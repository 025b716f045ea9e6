"""What a trial must reach to pass."""

from collections.abc import Mapping
from typing import Any

from rlkit.policy.hyperparameters import suggestion
from rlkit.trainer import checks

CRITERIA = {
    "min_return": "the least mean return in a trial's final evaluation",
    "max_steps": "the most steps that it may take, as when it stops at target_return",
    "max_seconds": "the most seconds of training that it may take",
}


def read(table: Mapping[str, Any], target_return: float | None) -> dict[str, float]:
    """A trial that is to stop at a return must reach it, unless the table asks for another."""
    for name in table:
        if name not in CRITERIA:
            raise ValueError(
                f"`pass` has no criterion {name!r}; it has {', '.join(CRITERIA)}."
                + (suggestion(str(name), CRITERIA) or " Settings go above it.")
            )
    implied = {} if target_return is None else {"min_return": target_return}
    return {name: checks.number(name, value) for name, value in {**implied, **table}.items()}


def shortfalls(wanted: Mapping[str, float], result: Mapping[str, Any]) -> list[str]:
    found = []
    if (least := wanted.get("min_return")) is not None:
        if result["return_mean"] is None:
            found.append("no evaluation episode finished")
        elif result["return_mean"] < least:
            found.append(f"return {result['return_mean']:g} is below {least:g}")
    for name, key in (("max_steps", "steps"), ("max_seconds", "seconds")):
        if name in wanted and result[key] > wanted[name]:
            found.append(f"{result[key]:,.10g} {name[4:]} are more than {wanted[name]:,.10g}")
    return found
