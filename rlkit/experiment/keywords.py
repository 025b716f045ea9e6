"""Keywords of `rlkit.train` as a file gives them: checked, and with text read as flags are."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlkit.env import wrapping
from rlkit.experiment.config import OPTIONS
from rlkit.policy import BasePolicy
from rlkit.spelling import suggestion
from rlkit.trainer.schedules import is_schedule_text, parse_schedule

# They make a process load code, write files or call an address.
NEVER_FROM_A_FILE = ("worker_variables", "address", "run_dir")


def check_names(cls: type, names: Iterable[object], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise TypeError(
                f"Neither a run nor {cls.__name__} has a setting {name!r}."
                + suggestion(str(name).lower(), known)
            )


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
    declared, option = cls.hyperparameters.get(name), OPTIONS.get(name)
    if isinstance(value, list) and (declared is not None or option is not None):
        value = tuple(value)
    if option is not None:
        return _read_option(name, value)
    if declared is None or declared.kind is object or callable(value):
        return value
    if declared.kind is float and is_schedule_text(value):
        return str(parse_schedule(value))
    return declared.parse(value) if isinstance(value, str) else declared.check(value)
