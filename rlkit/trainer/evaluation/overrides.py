"""Hyperparameters that have other values during an evaluation, and the check that it reads them."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from rlkit.checks import check_number
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.matchmaking import EVALUATION
from rlkit.multiagent.policy import Evaluators
from rlkit.policy import BasePolicy
from rlkit.policy.acting.step import ActingStep
from rlkit.policy.protocol import Trainable
from rlkit.spelling import suggestion

KEYWORD = "eval_hyperparameters"
TRIAL_STEPS = 100
"""How long acting is watched for a value."""


class Target(NamedTuple):
    """What one entry sets: `field` of a policy of the class `cls`, which a set has as `member`."""

    cls: type
    field: str
    member: str | None = None

    @property
    def attribute(self) -> str:
        return self.field if self.member is None else f"{self.member}/{self.field}"


class Overrides:
    """Values by name. In a set of policies "epsilon" is that of all members, "ID/epsilon" of one.

    Raises:
        TypeError: If `values` is no dict by name.
    """

    def __init__(self, values: Mapping[str, object] | None) -> None:
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(type(name) is str for name in values):
            example = '{"epsilon": 0.01}'
            raise TypeError(f"{KEYWORD} must be a dict such as {example}, not {values!r:.100}.")
        # One member's own value comes last, and so beats that for all.
        self.values = dict(sorted(values.items(), key=lambda item: "/" in item[0]))

    @contextmanager
    def applied(self, policy: Trainable) -> Iterator[None]:
        """Afterwards the policy has the very objects that it had, so its schedules go on."""
        with ExitStack() as undo:
            for name, value in self.values.items():
                for attribute in (each.attribute for each in _targets(policy, name)):
                    before = getattr(policy, attribute)
                    try:
                        setattr(policy, attribute, value)
                    except (TypeError, ValueError) as error:
                        error.add_note(f"This is about {KEYWORD}.")
                        raise
                    undo.callback(setattr, policy, attribute, before)
            yield

    def check_read(
        self, policy: Trainable, deterministic: bool, collector_for: Callable[[Any], Any]
    ) -> None:
        """Play a few steps, and refuse a value that no acting read.

        The user's own acting code may read it in a state that was not reached, so that only warns.

        Args:
            collector_for: Makes a collector for a stand-in of the policy.

        Raises:
            ValueError: If a name is unknown, fixed or never read, or a value is out of range.
        """
        targets = {name: _playing(policy, name, value) for name, value in self.values.items()}
        with self.applied(policy):
            for name, own in targets.items():
                kinds = {each.cls: each for each in own}.values()
                if any(_is_read(policy, each, deterministic, collector_for) for each in kinds):
                    continue
                unread = f"{KEYWORD} has {name}, which evaluation does not read"
                if deterministic and any(_is_read(policy, x, False, collector_for) for x in kinds):
                    raise ValueError(
                        f"{unread}. Only exploring reads it: give eval_deterministic=False too (to "
                        "`evaluate`, deterministic=False)."
                    )
                if not any(getattr(each.cls, "_has_users_acting", True) for each in kinds):
                    raise ValueError(f"{unread}. Leave it out.")
                warnings.warn(
                    f"{unread} in its first {TRIAL_STEPS} steps. Leave it out, unless your policy "
                    "reads it later.",
                    stacklevel=2,
                )


def _targets(policy: Trainable, name: str) -> list[Target]:
    """None of a member that has left its set."""
    if not isinstance(policy, MultiAgentPolicy):
        declared = getattr(policy, "hyperparameters", {})
        is_number = type(vars(policy).get(name)) in (int, float)  # as a user's policy may keep it
        return [Target(type(policy), name)] if name in declared or is_number else []
    policy_id, _, field = name.rpartition("/")
    classes = {each: policy.roster.members[each].cls for each in policy.ids}
    chosen = ((each, cls) for each, cls in classes.items() if policy_id in ("", each))
    return [Target(cls, field, each) for each, cls in chosen if field in cls.hyperparameters]


def _playing(policy: Trainable, name: str, value: object) -> list[Target]:
    """The targets that take part in an evaluation. Raises unless there are some, all assignable."""
    targets = _targets(policy, name)
    if not targets:
        known = [*policy.settings(), *(each.rpartition("/")[2] for each in policy.settings())]
        hint = suggestion(name, known)
        raise ValueError(f"{KEYWORD} has {name!r}, but no policy has that hyperparameter.{hint}")
    for cls, field, _ in targets:
        if (declared := getattr(cls, "hyperparameters", {}).get(field)) is None:
            check_number(f"{name} in {KEYWORD}", value)
        elif declared.fixed:
            raise ValueError(f"{KEYWORD} has {name}, which is fixed once a policy is built.")
    if isinstance(policy, MultiAgentPolicy):
        targets = [each for each in targets if each.member in _seats(policy)]
        if not targets:
            raise ValueError(f"{KEYWORD} has {name}, but no policy with it plays in evaluation.")
    return targets


def _seats(policies: MultiAgentPolicy) -> dict[Any, list[Any]]:
    return policies.matchmaker.seats(EVALUATION) or policies.matchmaker.seats()


def _is_read(
    policy: Any, target: Target, deterministic: bool, collector_for: Callable[[Any], Any]
) -> bool:
    if target.member is None:
        collector = collector_for(_eager(policy, deterministic))
    else:
        collector, seats = collector_for(_EagerEvaluators(policy, deterministic, 0)), _seats(policy)
        anyone = {agent: name for name, agents in seats.items() for agent in agents}
        collector.seat(anyone | dict.fromkeys(seats[target.member], target.member))
    with _watching(target.cls, target.field) as readers:
        for _ in range(TRIAL_STEPS):
            collector.collect(1)
            if readers:
                return True
    return False


def _eager(policy: BasePolicy, deterministic: bool) -> ActingStep:
    """A stand-in that runs the policy's Python at every step, which a captured one does not."""
    twin = copy.copy(policy)
    vars(twin)["capture"] = False
    return twin.evaluator(deterministic)


class _EagerEvaluators(Evaluators):
    def get(self, policy_id: str) -> ActingStep:
        return _eager(self.policies.roster.get(policy_id), self.deterministic)


@contextmanager
def _watching(cls: type, name: str) -> Iterator[list[object]]:
    """Lists the instances whose attribute `name` is read meanwhile."""
    readers: list[object] = []

    def read(policy: object) -> object:
        readers.append(policy)
        return vars(policy)[name]

    def write(policy: object, value: object) -> None:
        vars(policy)[name] = value

    with ExitStack() as undo:
        if name in vars(cls):
            undo.callback(setattr, cls, name, vars(cls)[name])
        else:
            undo.callback(delattr, cls, name)
        setattr(cls, name, property(read, write))
        yield readers
