"""Keywords of `rlkit.train`: their names checked, and their text and schedules read."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from gymnasium import Space

from rlkit.env import wrapping
from rlkit.experiment.config import OPTIONS
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.hyperparameters import Hyperparameter, without_effect
from rlkit.spelling import suggestion
from rlkit.trainer.scheduler import check_schedulable
from rlkit.trainer.schedules import Schedule, as_curve, as_schedule, is_schedule_text

# They make a process load code, write files or call an address.
NEVER_FROM_A_FILE = ("worker_variables", "address", "run_dir")
_FEW_ALGORITHMS = 3


def check_names(cls: type, names: Iterable[object], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = suggestion(str(name).lower(), known)
            owners = [key for key, each in algorithms().items() if name in each.hyperparameters]
            if 0 < len(owners) <= _FEW_ALGORITHMS:
                hint += f" It is one of {' and '.join(sorted(owners))} only."
            raise TypeError(f"Neither a run nor {cls.__name__} has a setting {name!r}.{hint}")


def check_harmless(names: Iterable[object]) -> None:
    for name in names:
        if name in NEVER_FROM_A_FILE:
            flag = str(name).replace("_", "-")
            raise ValueError(f"{name} is never taken from a file. Give --{flag} or {name}=.")


def check_wrappers(values: Mapping[str, Any], trusted: Iterable[str]) -> None:
    """Refuse a file's wrappers, unless they are Gymnasium's own or of a `trusted` module."""
    for name in wrapping.KEYWORDS:
        for module in wrapping.modules_named(_read_option(name, values.get(name))):
            if module not in trusted:
                raise ValueError(
                    f"{name} names code in {module}, and a file by itself may name only those of "
                    "Gymnasium's wrappers that take no code and write no files. Check the name. "
                    f"If you trust it, give --{name.replace('_', '-')} yourself or, for an "
                    f"experiment file, add --import {module} (in Python, modules=[{module!r}])."
                )


def read(cls: type[BasePolicy], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _read(cls, name, value) for name, value in values.items()}


def _read_option(name: str, value: object) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return OPTIONS[name].read(value)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r}: {error}.") from None


def _read(cls: type[BasePolicy], name: str, value: object) -> Any:
    declared = cls.hyperparameters.get(name)
    if isinstance(value, list) and (declared is not None or name in OPTIONS):
        value = tuple(value)
    if name in OPTIONS:
        return _read_option(name, value)
    if declared is None or declared.kind is object or callable(value):
        return value
    return read_hyperparameter(declared, value)


def read_hyperparameter(declared: Hyperparameter, value: object) -> Any:
    """From a flag or a file. A schedule stays text."""
    if declared.kind is float and is_schedule_text(value):
        return str(as_schedule(declared.name, value))
    return declared.parse(value) if isinstance(value, str) else declared.check(value)


def split_schedules(
    cls: type[BasePolicy], values: Mapping[str, Any], chosen: Container[str], *spaces: Space
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that build a policy for these observation and action spaces; its schedules.

    A value that has no effect on that policy is left out, unless the user has `chosen` it.
    """
    schedules = {n: as_schedule(n, v) for n, v in values.items() if _is_schedule(cls, n, v)}
    first = {**values, **{name: as_curve(name, each)(0) for name, each in schedules.items()}}
    for name in without_effect(cls, first, spaces[1], spaces[0]):
        if name not in chosen:
            del first[name]
            schedules.pop(name, None)
    return first, schedules


def _is_schedule(cls: type[BasePolicy], name: str, value: object) -> bool:
    if (declared := cls.hyperparameters.get(name)) is None:
        return isinstance(value, Schedule)
    if isinstance(value, Schedule):
        check_schedulable(cls, declared)
    return declared.kind is float and (callable(value) or is_schedule_text(value))
