"""Compare nested numeric values, and say where they differ."""

import dataclasses
import reprlib
import sys
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from rlkit.spaces.tensors import array_of

MAX_DEPTH = 100


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0
    equal_nan: bool = True


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> None:
    """Raise an AssertionError that names the first place where the two values differ.

    They may be numbers, arrays, tensors and torch distributions, nested in dicts, Batches, lists,
    tuples and dataclasses. Numbers match if `|actual - expected| <= atol + rtol * |expected|`, and
    anything else if it is equal. Keys and shapes must be the same, with no broadcasting. Types need
    not be: a Batch can match a dict, and a tensor a list.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be 0 or more, not {rtol} and {atol}.")
    if mismatch := find_mismatch(actual, expected, "actual", Tolerance(rtol, atol, equal_nan)):
        raise AssertionError(mismatch)


def find_mismatch(
    actual: object, expected: object, path: str, tolerance: Tolerance, depth: int = 0
) -> str | None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:60]}... is nested more than {MAX_DEPTH} levels deep, or cyclic.")
    actual, expected = _plain(actual), _plain(expected)
    if _is_numeric(actual) and _is_numeric(expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if actual.shape != expected.shape:
            return f"{path} has shape {actual.shape}, expected {expected.shape}"
        if _is_numeric(actual) and _is_numeric(expected):
            return _compare_numbers(actual, expected, path, tolerance)
    if isinstance(actual, dict) and isinstance(expected, dict):
        if missing := [key for key in expected if key not in actual]:
            return f"{path} lacks the keys {missing}"
        if extra := [key for key in actual if key not in expected]:
            return f"{path} has the unexpected keys {extra}"
        pairs = [(key, actual[key], expected[key]) for key in expected]
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            return f"{path} has length {len(actual)}, expected {len(expected)}"
        pairs = list(zip(range(len(actual)), actual, expected, strict=True))
    else:
        nested = any(_is_sequence(side) or isinstance(side, dict) for side in (actual, expected))
        if not nested and (actual is expected or actual == expected):
            return None
        return f"{path} is {reprlib.repr(actual)}, expected {reprlib.repr(expected)}"
    for key, ours, theirs in pairs:
        if mismatch := find_mismatch(ours, theirs, f"{path}[{key!r}]", tolerance, depth + 1):
            return mismatch
    return None


def _plain(value: Any) -> Any:
    """Tensors as arrays, and whatever has named parts as a dict."""
    # Env workers import this package, and should not pay for torch unless they use it.
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.Tensor):
            return array_of(value)
        if isinstance(value, torch.distributions.Distribution):
            names = [*value.arg_constraints, *({"base_dist", "transforms"} & set(vars(value)))]
            return {"type": type(value), **{name: getattr(value, name) for name in names}}
    if isinstance(value, type):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0 and not _is_numeric(value):
        return _plain(value[()])
    if callable(getattr(type(value), "items", None)):
        return dict(type(value).items(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _is_numeric(value: object) -> bool:
    is_number = isinstance(value, int | float | complex | np.generic | np.ndarray)
    return is_number and np.asarray(value).dtype.kind in "biufc"


def _is_sequence(value: object) -> TypeGuard[Collection[object]]:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_array or isinstance(value, list | tuple | deque | range)


def _compare_numbers(
    actual: np.ndarray, expected: np.ndarray, path: str, tolerance: Tolerance
) -> str | None:
    rtol, atol, equal_nan = tolerance
    wrong = np.array(actual != expected)
    ours, theirs = actual[wrong], expected[wrong]
    if actual.dtype.kind in "biu" and expected.dtype.kind in "biu":
        # Python's integers neither wrap around nor round.
        ours, theirs = ours.astype(object), theirs.astype(object)
        wrong[wrong.copy()] = abs(ours - theirs) > atol + rtol * abs(theirs)
    else:
        wide = np.result_type(ours, theirs, np.float64)
        with np.errstate(over="ignore"):
            close = np.isclose(ours.astype(wide), theirs.astype(wide), rtol, atol, equal_nan)
        wrong[wrong.copy()] = ~close
    if not wrong.any():
        return None
    first = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    count = f"; {wrong.sum()} of {wrong.size} values differ" if first else ""
    values = f"is {actual[first]!s}, expected {expected[first]!s}"
    return f"{path}{list(first) or ''} {values} (rtol={rtol}, atol={atol}{count})"
