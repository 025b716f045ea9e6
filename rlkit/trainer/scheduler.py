"""Keeps a policy's hyperparameters on their schedules through a run."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from rlkit.checks import check_number
from rlkit.errors import CheckpointError
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.policy.protocol import Trainable
from rlkit.spelling import suggestion
from rlkit.trainer.schedules import Curve, Schedule, as_schedule, first_value, parse_schedule


def check_schedulable(cls: type, declared: Hyperparameter) -> None:
    if declared.kind is not float or declared.fixed:
        raise ValueError(
            f"{cls.__name__}'s {declared.name} cannot be scheduled: only float hyperparameters "
            "that may change during a run can."
        )


def function_names(described: Mapping[str, str | None]) -> list[str]:
    """Those of `Scheduler.describe` that are the user's functions."""
    return [name for name, text in described.items() if text is None]


def _scales_learning(name: str) -> bool:
    """Learning rates, and PPO's clip range, which presets decay along with the rate."""
    return "lr" in re.split("[_/]", name) or name == "clip"


def _may_end_at_zero(schedule: Schedule | Curve) -> bool:
    return not isinstance(schedule, Schedule) or schedule.points[-1][1] == 0


class Scheduler:
    """Assigns scheduled values to a policy. A value that someone else assigns ends its schedule."""

    def __init__(
        self, policy: Trainable, schedules: Mapping[str, object], span: int | None
    ) -> None:
        self.policy = policy
        self.schedules: dict[str, Schedule | Curve] = {}
        self.span = span
        self.values: dict[str, float] = {}
        self._curves: list[tuple[str, Curve]] = []
        self._warned_of_span = False
        self._warned_of_zero: set[str] = set()
        for name, schedule in schedules.items():
            self.add(name, schedule, 0)

    def add(self, name: str, given: object, env_steps: int) -> None:
        schedule = as_schedule(name, given)
        self._check_target(name)
        policy = self.policy
        if isinstance(policy, MultiAgentPolicy) and "/" not in name and policy.holders(name)[0]:
            # Or it would compete with the members' own schedules, and lose.
            for policy_id in policy.holders(name)[0]:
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
            elif (value := curve(env_steps)) != present and not self._is_paused(name):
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
            and not self._is_paused(name)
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

    def check_functions(self, saved: Mapping[str, str | None]) -> None:
        for name in function_names(saved):
            if name not in self.schedules or isinstance(self.schedules[name], Schedule):
                raise CheckpointError(
                    f"The saved run schedules {name} with a function, and code is never saved. "
                    f"Give this trainer the function again as its schedule of {name}."
                )

    def _is_paused(self, name: str) -> bool:
        """Whether it is of a member of a set that is not being trained."""
        if "/" not in name or not isinstance(self.policy, MultiAgentPolicy):
            return False
        return name.partition("/")[0] not in self.policy.policies_to_train

    def _check_target(self, name: str) -> None:
        declared = getattr(self.policy, "hyperparameters", {})
        owner = type(self.policy).__name__
        if name in declared:
            check_schedulable(type(self.policy), declared[name])
        elif not hasattr(self.policy, name):
            raise ValueError(f"{owner} has no {name!r} to schedule.{suggestion(name, declared)}")
        else:
            check_number(f"To be scheduled, {owner}.{name}", getattr(self.policy, name))

    def _bind(self) -> None:
        self._curves = [(name, self._curve(name, s)) for name, s in self.schedules.items()]

    def _curve(self, name: str, schedule: Schedule | Curve) -> Curve:
        if not isinstance(schedule, Schedule):
            what = f"The value of the function that schedules {name}"
            return lambda env_steps: check_number(what, schedule(env_steps))
        if self.span is None and schedule.needs_span:
            return lambda env_steps: schedule.points[0][1]
        return schedule.curve(self.span or 1)

    def _save_state(self) -> dict[str, Any]:
        return {"schedules": self.describe(), "span": self.span, "values": dict(self.values)}

    def _load_state(self, tree: dict[str, Any]) -> None:
        saved = tree["schedules"]
        self.check_functions(saved)
        for name in saved:
            self._check_target(name)
        self.schedules = {
            name: self.schedules[name] if text is None else parse_schedule(text)
            for name, text in saved.items()
        }
        self.span = tree["span"] or self.span
        self.values = dict(tree["values"])
        self._bind()
