"""Checks of the values that users give to a run."""

import math
import os
from numbers import Integral, Real
from pathlib import Path
from typing import Any


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int. Whole floats pass, because people write 1e6 steps."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not isinstance(value, Integral) and not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    whole = int(value) if isinstance(value, Integral) else int(float(value))
    if whole < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}.")
    return whole


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def path(name: str, value: Any) -> Path:
    """With ~ expanded, as no shell does it in Python or after `--flag=`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {value!r}.")
    if value == "":  # usually a shell variable that is not set
        raise ValueError(f"{name} is empty. For the working directory, write '.'.")
    return Path(os.path.expanduser(value))
