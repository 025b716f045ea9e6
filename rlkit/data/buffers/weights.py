"""Importance weights in vectorised loops; the C library's `pow` takes one number at a time."""

import math
from functools import partial

import numpy as np

from rlkit.data.jit import kernel

_MANTISSA_BITS, _BIAS = 52, 1023
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_INFINITY = int(np.float64(math.inf).view(np.int64))
_ROUNDS = 1.5 * 2**_MANTISSA_BITS  # Adding it leaves the nearest integer in the lowest bits.
# Taylor series, highest term first, that are exact to the last bits where they are used.
_LOG2 = np.array([2 / math.log(2) / n for n in range(19, 0, -2)])
_EXP2 = np.array([math.log(2) ** n / math.factorial(n) for n in range(12, -1, -1)])
# Within these, no weight underflows.
_LEAST_RATIO, _MOST_BETA = 2.0**-100, 8.0

# A test for division by zero would keep a loop from being vectorised.
_dividing_kernel = partial(kernel, error_model="numpy")


@_dividing_kernel
def weigh(priorities: np.ndarray, smallest: float, beta: float) -> None:
    """Replace each priority `p` that is not 0 with `(smallest / p) ** beta`.

    If `smallest` is 0, the smallest of those priorities stands in for it.
    """
    count, lowest, highest = len(priorities), _INFINITY, 0
    # Numbers that are not negative are ordered as their bits are, and integers compare faster.
    for row in range(count):
        bits = int(np.float64(priorities[row]).view(np.int64))
        lowest, highest = min(lowest, bits if bits > 0 else _INFINITY), max(highest, bits)
    smallest = smallest or np.int64(lowest).view(np.float64)
    usual = smallest / np.int64(highest).view(np.float64) >= _LEAST_RATIO and beta <= _MOST_BETA
    if not usual or beta == 1:
        for row in range(count):
            if priorities[row]:
                priorities[row] = (smallest / priorities[row]) ** beta
        return
    logs = np.empty(count)
    for row in range(count):
        logs[row] = beta * _log2(smallest / priorities[row])
    for row in range(count):
        weight = _exp2(logs[row])
        priorities[row] = weight if priorities[row] else 0.0


@partial(_dividing_kernel, inline="always")
def _log2(value: float) -> float:
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _ROOT_HALF) >> _MANTISSA_BITS
    near_one = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64)
    ratio, series = (near_one - 1) / (near_one + 1), 0.0
    for term in _LOG2:
        series = series * (ratio * ratio) + term
    return np.int32(exponent) + ratio * series


@partial(kernel, inline="always")
def _exp2(value: float) -> float:
    rounded = np.float64(value + _ROUNDS)
    fraction, series = value - (rounded - _ROUNDS), 0.0
    for term in _EXP2:
        series = series * fraction + term
    return series * np.int64((rounded.view(np.int64) + _BIAS) << _MANTISSA_BITS).view(np.float64)
