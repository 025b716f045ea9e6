"""Hyperparameters that change with the number of env steps, and their text form."""

import math
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, ClassVar

from rlkit.errors import CheckpointError
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy.hyperparameters import suggestion
from rlkit.trainer import checks

Position = int | str
"""A number of env steps, or a share of `schedule_steps` such as "16%"."""

Curve = Callable[[int], float]


class Schedule:
    """Values at positions in a run. Outside its positions a schedule stays at the nearest value."""

    def __init__(self, points: Iterable[tuple[Position, float]]) -> None:
        self.points = [
            (_position(position), checks.number("A schedule's value", value))
            for position, value in points
        ]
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
        steps = [
            float(position[:-1]) * schedule_steps / 100 if isinstance(position, str) else position
            for position, _ in self.points
        ]
        if any(later <= earlier for earlier, later in pairwise(steps)):
            raise ValueError(f"The positions of the schedule {self} must increase.")
        values = [value for _, value in self.points]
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


def _position(position: Any) -> Position:
    try:
        if isinstance(position, str) and position.endswith("%"):
            if 0 <= float(position[:-1]) < math.inf:
                return position.strip()
        else:
            return checks.count("", float(position) if isinstance(position, str) else position, 0)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "A position in a schedule is a whole number of env steps or a share such as '16%', "
        f"not {position!r}."
    )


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


def as_schedule(name: str, value: Any) -> Schedule | Curve:
    if isinstance(value, str):
        return parse_schedule(value)
    if not callable(value):
        raise TypeError(
            f"The schedule for {name} must be Linear, Cosine, Piecewise, their text form or a "
            f"function of env steps, not {value!r}."
        )
    return value


def first_value(name: str, schedule: Schedule | Curve) -> float:
    if isinstance(schedule, Schedule):
        return schedule.points[0][1]
    return checks.number(f"The value of the function that schedules {name}", schedule(0))


def _scales_learning(name: str) -> bool:
    """Learning rates, and PPO's clip range, which presets decay along with the rate."""
    return "lr" in re.split("[_/]", name) or name == "clip"


def _may_end_at_zero(schedule: Schedule | Curve) -> bool:
    return not isinstance(schedule, Schedule) or schedule.points[-1][1] == 0


class Scheduler:
    """Assigns scheduled values to a policy. A value that someone else assigns ends its schedule."""

    def __init__(self, policy: Any, schedules: Mapping[str, Any], span: int | None) -> None:
        self.policy = policy
        self.schedules: dict[str, Schedule | Curve] = {}
        self.span = span
        self.values: dict[str, float] = {}
        self._curves: list[tuple[str, Curve]] = []
        self._warned_of_span = False
        self._warned_of_zero: set[str] = set()
        for name, schedule in schedules.items():
            self.add(name, schedule, 0)

    def add(self, name: str, schedule: Any, env_steps: int) -> None:
        schedule = as_schedule(name, schedule)
        self._check_target(name)
        bare = isinstance(self.policy, MultiAgentPolicy) and "/" not in name
        if bare and (holders := self.policy.holders(name)[0]):
            # Or it would compete with the members' own schedules, and lose.
            for policy_id in holders:
                self.add(f"{policy_id}/{name}", schedule, env_steps)
            return
        before = getattr(self.policy, name)
        if isinstance(schedule, Schedule):
            if self.span is not None:
                schedule.curve(self.span)
            # The policy checks ranges on assignment: better now than late in the run.
            try:
                for _, value in schedule.points:
                    setattr(self.policy, name, value)
            finally:
                setattr(self.policy, name, before)
        else:
            first_value(name, schedule)
        self.schedules[name] = schedule
        self.values[name] = before
        self._warned_of_zero.discard(name)
        self._bind()
        self.apply(env_steps)

    def remove(self, name: str) -> None:
        self.schedules.pop(name, None)
        self.values.pop(name, None)
        self._bind()

    def set_span(self, span: int) -> None:
        for schedule in self.schedules.values():
            if isinstance(schedule, Schedule):
                schedule.curve(span)
        self.span = span
        self._bind()

    def apply(self, env_steps: int) -> None:
        """Called once per cycle of collecting and updating, so it has to be cheap."""
        policy, values = self.policy, self.values
        for name, curve in self._curves:
            present = values[name]
            if getattr(policy, name, None) != present:
                self.remove(name)
            elif (value := curve(env_steps)) != present and not self._waits(name):
                setattr(policy, name, value)
                values[name] = getattr(policy, name)

    def warn_if_spanless(self) -> None:
        waiting = [n for n, s in self.schedules.items() if isinstance(s, Schedule) and s.needs_span]
        if self.span is None and waiting and not self._warned_of_span:
            self._warned_of_span = True
            warnings.warn(
                f"The length of this run is not known, so the schedules of {', '.join(waiting)} "
                "stay at their first values. Pass schedule_steps=, or call run(steps).",
                stacklevel=4,
            )

    def warn_if_decayed(self, env_steps: int) -> None:
        """Warn, once, of schedules that will have stopped the learning by this step."""
        stalled = [
            name
            for name, curve in self._curves
            if name not in self._warned_of_zero
            and _scales_learning(name)
            and not self._waits(name)
            and getattr(self.policy, name) == self.values[name]
            and _may_end_at_zero(self.schedules[name])
            and env_steps > 0
            and curve(env_steps) == 0
        ]
        if stalled:
            self._warned_of_zero.update(stalled)
            names = " and ".join(stalled)
            warnings.warn(
                f"The schedule of {names} has decayed to zero by step {env_steps:,}, and next to "
                f"nothing is learnt from there on. To go on learning, assign {names} on "
                f"trainer.policy, or pass {names} to rlkit.load or `rlkit resume`.",
                stacklevel=4,
            )

    def describe(self) -> dict[str, str | None]:
        """Each schedule as text; None for a function, which is never saved."""
        for name in [name for name in self.schedules if not hasattr(self.policy, name)]:
            self.remove(name)  # that of a policy which has been removed from its set
        return {n: str(s) if isinstance(s, Schedule) else None for n, s in self.schedules.items()}

    def check_functions(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.schedules or isinstance(self.schedules[name], Schedule):
                raise CheckpointError(
                    f"The saved run schedules {name} with a function, and code is never saved. "
                    f"Give this trainer the function again as its schedule of {name}."
                )

    def _waits(self, name: str) -> bool:
        """Whether it is of a member of a set that is not being trained."""
        policy_id, slash, _ = name.partition("/")
        of_member = bool(slash) and isinstance(self.policy, MultiAgentPolicy)
        return of_member and policy_id not in self.policy.trained

    def _check_target(self, name: str) -> None:
        declared = getattr(self.policy, "hyperparameters", {})
        owner = type(self.policy).__name__
        if name in declared:
            if declared[name].kind is not float or declared[name].fixed:
                raise ValueError(
                    f"{owner}'s {name} cannot be scheduled: only float hyperparameters that may "
                    "change during a run can."
                )
        elif not hasattr(self.policy, name):
            raise ValueError(f"{owner} has no {name!r} to schedule.{suggestion(name, declared)}")
        else:
            checks.number(f"To be scheduled, {owner}.{name}", getattr(self.policy, name))

    def _bind(self) -> None:
        self._curves = [(name, self._curve(name, s)) for name, s in self.schedules.items()]

    def _curve(self, name: str, schedule: Schedule | Curve) -> Curve:
        if not isinstance(schedule, Schedule):
            what = f"The value of the function that schedules {name}"
            return lambda env_steps: checks.number(what, schedule(env_steps))
        if self.span is None and schedule.needs_span:
            return lambda env_steps: schedule.points[0][1]
        return schedule.curve(self.span or 1)

    def _save_state(self) -> dict[str, Any]:
        return {"schedules": self.describe(), "span": self.span, "values": dict(self.values)}

    def _load_state(self, tree: dict[str, Any]) -> None:
        saved = tree["schedules"]
        self.check_functions(name for name, text in saved.items() if text is None)
        for name in saved:
            self._check_target(name)
        self.schedules = {
            name: self.schedules[name] if text is None else parse_schedule(text)
            for name, text in saved.items()
        }
        self.span = tree["span"] or self.span
        self.values = dict(tree["values"])
        self._bind()
