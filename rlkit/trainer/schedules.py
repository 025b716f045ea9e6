"""Hyperparameters that change with the number of env steps, and their text form."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import ClassVar, TypeGuard

from rlkit.checks import check_count, check_number

Position = int | str
"""A number of env steps, or a share of `schedule_steps` such as "16%"."""

Curve = Callable[[int], float]


class Schedule:
    """Values at positions in a run. Outside its positions a schedule stays at the nearest value."""

    def __init__(self, points: Iterable[tuple[Position, float]]) -> None:
        self.points = [(_position(at), check_number("A schedule's value", x)) for at, x in points]
        if not self.points:
            raise ValueError("A schedule needs at least one (position, value) point.")
        if len({type(position) for position, _ in self.points if position != 0}) < 2:
            self.curve(100)

    @property
    def needs_span(self) -> bool:
        return any(isinstance(position, str) for position, _ in self.points)

    def __call__(self, env_steps: int, schedule_steps: int | None = None) -> float:
        """The value after `env_steps`, in a run whose schedules span `schedule_steps`."""
        if schedule_steps is None and self.needs_span:
            raise ValueError(f"The schedule {self} has shares of a run: pass schedule_steps.")
        return self.curve(schedule_steps or 1)(env_steps)

    def curve(self, schedule_steps: int) -> Curve:
        """The schedule as a plain function of env steps."""
        places, values = zip(*self.points, strict=True)
        steps = [float(at[:-1]) * schedule_steps / 100 if type(at) is str else at for at in places]
        if any(later <= earlier for earlier, later in pairwise(steps)):
            raise ValueError(f"The positions of the schedule {self} must increase.")
        ease, first, last = self._ease, steps[0], steps[-1]

        def value_at(env_steps: int) -> float:
            if env_steps >= last:
                return values[-1]
            if env_steps <= first:
                return values[0]
            i = bisect_right(steps, env_steps)
            share = (env_steps - steps[i - 1]) / (steps[i] - steps[i - 1])
            return values[i - 1] + (values[i] - values[i - 1]) * (ease(share) if ease else share)

        return value_at

    _ease: Callable[[float], float] | None = None

    def __str__(self) -> str:
        return "piecewise:" + ",".join(f"{position}={value!r}" for position, value in self.points)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.points!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class Piecewise(Schedule):
    """Straight lines between points: `Piecewise([(0, 1.0), (10_000, 0.1), ("100%", 0.01)])`."""


class _Ramp(Schedule):
    _word: ClassVar[str]

    def __init__(self, start: float, end: float, until: Position = "100%") -> None:
        super().__init__([(0, start), (until, end)])

    def __str__(self) -> str:
        (_, start), (until, end) = self.points
        return f"{self._word}:{start!r},{end!r},{until}"

    def __repr__(self) -> str:
        (_, start), (until, end) = self.points
        return f"{type(self).__name__}({start!r}, {end!r}, until={until!r})"


class Linear(_Ramp):
    """A straight line from `start` to `end`, which is reached at `until`."""

    _word = "linear"


class Cosine(_Ramp):
    """Half a cosine wave from `start` to `end`, which is reached at `until`."""

    _word = "cosine"

    @staticmethod
    def _ease(share: float) -> float:
        return (1 - math.cos(math.pi * share)) / 2


def _position(position: object) -> Position:
    with suppress(TypeError, ValueError):
        if not (isinstance(position, str) and position.endswith("%")):
            return check_count("", float(position) if isinstance(position, str) else position, 0)
        if 0 <= float(position[:-1]) < math.inf:
            return position.strip()
    raise ValueError(
        "A position in a schedule is a whole number of env steps or a share such as '16%', "
        f"not {position!r}."
    )


def is_schedule_text(value: object) -> TypeGuard[str]:
    """Of a float hyperparameter's value: no number has a colon, though JSON for several does."""
    return isinstance(value, str) and ":" in value and not value.lstrip().startswith("{")


def parse_schedule(text: str) -> Schedule:
    """Read "linear:1,0.05,16%", "cosine:1e-3,0" or "piecewise:0=1,5000=0.5,100%=0"."""
    kind, _, rest = text.partition(":")
    parts = rest.split(",")
    try:
        if kind == "piecewise":
            pairs = [part.partition("=") for part in parts]
            return Piecewise([(position, float(value)) for position, _, value in pairs])
        if kind in ("linear", "cosine") and len(parts) in (2, 3):
            ramp = Linear if kind == "linear" else Cosine
            return ramp(float(parts[0]), float(parts[1]), *parts[2:])
        reason = ""
    except ValueError as error:
        reason = f" ({str(error).rstrip('.')})"
    raise ValueError(
        f"{text!r} is not a schedule{reason}. Write linear:START,END[,UNTIL], "
        "cosine:START,END[,UNTIL] or piecewise:POSITION=VALUE,..."
    )


def as_schedule(name: str, value: object) -> Schedule | Curve:
    if isinstance(value, str):
        return parse_schedule(value)
    if not callable(value):
        raise TypeError(
            f"The schedule for {name} must be Linear, Cosine, Piecewise, their text form or a "
            f"function of env steps, not {value!r}."
        )
    return value


def as_curve(name: str, schedule: Schedule | Curve, span: int | None = None) -> Curve:
    """A function of env steps. A schedule with shares of an unknown `span` stays at its start."""
    if not isinstance(schedule, Schedule):
        what = f"The value of the function that schedules {name}"
        return lambda env_steps: check_number(what, schedule(env_steps))
    if span is None and schedule.needs_span:
        return lambda env_steps: schedule.points[0][1]
    return schedule.curve(span or 1)
