"""Checks of the plain values that users give. Each returns the value as its own Python type."""

import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Whole floats pass, because people write 1e6 steps."""
    if type(value) is not int:
        is_whole = isinstance(value, Real) and float(value).is_integer()
        if not is_whole or isinstance(value, bool):
            raise TypeError(f"{name} must be a whole number, not {value!r}.")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return value


def check_optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else check_count(name, value, least)


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if least <= number <= most and math.isfinite(number):
        return number
    if most < math.inf:
        raise ValueError(f"{name} must be between {least} and {most}, not {value}.")
    floor = f" and at least {least}" if least > -math.inf else ""
    raise ValueError(f"{name} must be finite{floor}, not {value}.")


def check_timeout(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    if not 0 < float(value) < math.inf:
        expected = "a positive number of seconds, or None for no limit"
        raise ValueError(f"{name} must be {expected}, not {value}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.100}.")
    return bool(value)


def check_optional_flag(name: str, value: Any) -> bool | None:
    if not isinstance(value, bool | np.bool_ | None):
        raise TypeError(f"{name} must be True, False or None, not {value!r:.100}.")
    return None if value is None else bool(value)


def parse_flag(text: str) -> bool:
    """A flag as typed on a command line."""
    if (word := text.strip().lower()) not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "1")


def parse_sizes(text: str) -> list[int]:
    """The sizes of layers as typed on a command line: `64,64`, or `[64, 64]`."""
    return [int(size) for size in text.strip(" ()[]").replace(",", " ").split()]


def check_instances(name: str, value: object, cls: type) -> tuple[Any, ...]:
    """One instance of a class that rlkit exports, or several."""
    given = tuple(value) if isinstance(value, Iterable) and type(value) is not str else (value,)
    if others := [each for each in given if not isinstance(each, cls)]:
        raise TypeError(f"{name} must be instances of rlkit.{cls.__name__}, not {others[0]!r}.")
    return given


def check_path(name: str, value: Any) -> Path:
    """With ~ expanded, as no shell does it in Python or after `--flag=`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {value!r}.")
    if value == "":  # usually a shell variable that is not set
        raise ValueError(f"{name} is empty. For the working directory, write '.'.")
    return Path(os.path.expanduser(value))
