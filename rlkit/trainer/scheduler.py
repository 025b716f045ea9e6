"""Keeps a policy's hyperparameters on their schedules through a run."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from rlkit.checks import check_number
from rlkit.errors import CheckpointError
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.policy.protocol import Trainable
from rlkit.spelling import suggestion
from rlkit.trainer.schedules import Curve, Schedule, as_curve, as_schedule, parse_schedule

Value = TypeVar("Value")


def check_schedulable(cls: type, declared: Hyperparameter) -> None:
    if declared.kind is not float or declared.fixed:
        raise ValueError(
            f"{cls.__name__}'s {declared.name} cannot be scheduled: only float hyperparameters "
            "that may change during a run can."
        )


def function_names(described: Mapping[str, str | None]) -> list[str]:
    """Those of `Scheduler.describe` that are the user's functions."""
    return [name for name, text in described.items() if text is None]


def of_present_members(policy: Trainable, by_name: Mapping[str, Value]) -> dict[str, Value]:
    """Without the entries "ID/NAME" of policies that a set was loaded without."""
    if not isinstance(policy, MultiAgentPolicy):
        return dict(by_name)
    owners = ("", *policy.ids)
    return {name: each for name, each in by_name.items() if name.rpartition("/")[0] in owners}


def _may_stop_learning(name: str, schedule: Schedule | Curve) -> bool:
    """A learning rate, or PPO's clip range, which presets decay with it, that may end at zero."""
    scales_learning = "lr" in re.split("[_/]", name) or name == "clip"
    return scales_learning and (not isinstance(schedule, Schedule) or schedule.points[-1][1] == 0)


class Scheduler:
    """Assigns scheduled values to a policy. A value that someone else assigns ends its schedule."""

    def __init__(self, policy: Trainable, given: Mapping[str, object], span: int | None) -> None:
        self.policy, self.span = policy, span
        self.schedules: dict[str, Schedule | Curve] = {}
        self.values: dict[str, float] = {}
        self._starts: dict[str, float] = {}
        self._curves: list[tuple[str, Curve]] = []
        self._warned_of_span = False
        self._warned_of_zero: set[str] = set()
        for name, schedule in given.items():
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
        as_curve(name, schedule, self.span)(0)
        before = getattr(policy, name)
        try:  # The policy checks ranges on assignment: better now than late in the run.
            for _, value in schedule.points if isinstance(schedule, Schedule) else ():
                setattr(policy, name, value)
        finally:
            setattr(policy, name, before)
        self.schedules[name], self.values[name] = schedule, before
        self._warned_of_zero.discard(name)
        self.set_span(self.span)
        self.apply(env_steps)
        self._starts[name] = self.values.get(name, before)

    def remove(self, name: str) -> None:
        self.schedules.pop(name, None)
        self.values.pop(name, None)
        self.set_span(self.span)

    def set_span(self, span: int | None) -> None:
        """Make the curves for a run of that many steps. Nothing changes if one does not fit it."""
        self._curves = [(name, as_curve(name, each, span)) for name, each in self.schedules.items()]
        self.span = span

    def end_if_pinned(self) -> None:
        """End a schedule whose first value the user has assigned, as in `policy.lr = 1e-3`.

        `apply` sees an equal number, but the policy holds another object than the schedule's.
        """
        for name, start in self._starts.items():
            if self.values.get(name) is start and vars(self.policy).get(name, start) is not start:
                self.remove(name)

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
            if name not in self._warned_of_zero and _may_stop_learning(name, self.schedules[name])
            if not self._is_paused(name) and getattr(self.policy, name) == self.values[name]
            if env_steps > 0 and curve(env_steps) == 0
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
        for name in function_names(of_present_members(self.policy, saved)):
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

    def _save_state(self) -> dict[str, Any]:
        return {"schedules": self.describe(), "span": self.span, "values": dict(self.values)}

    def _load_state(self, tree: dict[str, Any]) -> None:
        self.check_functions(saved := of_present_members(self.policy, tree["schedules"]))
        for name in saved:
            self._check_target(name)
        self.schedules = {
            name: self.schedules[name] if text is None else parse_schedule(text)
            for name, text in saved.items()
        }
        self.values = of_present_members(self.policy, tree["values"])
        self.set_span(tree["span"] or self.span)
