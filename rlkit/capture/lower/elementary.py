"""exp, log and their kin, as branch-free float32 arithmetic that runs a vector at a time.

Each is within a few units in the last place, and treats NaN and infinities as IEEE 754 does.
float64 goes to the C library.
"""

import math
from collections.abc import Callable, Sequence

import torch

from rlkit.capture.ir.expr import Expr, Unsupported, apply, where

# ln 2 in two parts: the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float32 to an integer and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_SQRT_HALF_BITS = 0x3F3504F3
# The minimax fit of tanh(x) / x on [0, 8], in powers of x². Past 8 it rises, and is above 1 / x at
# 10. With rounding, its relative error stays under 3e-7.
_TANH_NUMERATOR = (1.5292443e-08, 2.1939111e-05, 0.0035743127, 0.13446794, 1.0)
_TANH_DENOMINATOR = (8.5476876e-07, 0.00034157175, 0.0261748, 0.46780124, 1.0)


def library(name: str, *args: Expr) -> Expr:
    """A call of the C library, one element at a time."""
    return Expr("call", args[0].dtype, args, name)


def _float32_only(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if x.dtype == torch.float32 else library(function.__name__, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Coefficients from the highest power down."""
    result = apply("fma", x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = apply("fma", result, x, coefficient)
    return result


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `p` such that exp(x) = 2**n * (1 + p)."""
    shifted = apply("fma", x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = apply("fma", n, -_LN2_LOW, apply("fma", n, -_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(7, 1, -1)])
    return shifted.bits(torch.int32) - 0x4B400000, apply("fma", r * r, series, r)


def _power_of_two(n: Expr) -> Expr:
    return ((n + 127) << 23).bits(torch.float32)


def _limit(x: Expr, low: float, high: float) -> Expr:
    x = where(x > high, high, x)
    return where(x < low, low, x)


@_float32_only
def exp(x: Expr) -> Expr:
    n, p = _split_exp(_limit(x, -105, 89))
    # In two factors, because 2**n alone can overflow or be subnormal where the result is not.
    half = n >> 1
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1(x: Expr, only_negative: bool = False) -> Expr:
    """With `only_negative`, the result for a large `x` is not used, which halves the work."""
    if x.dtype != torch.float32:
        return library("expm1", x)
    n, p = _split_exp(_limit(x, -20, 20))
    scale = _power_of_two(n)
    result = apply("fma", scale, p, scale - 1)
    return result if only_negative else where(x > 20, exp(x), result)


@_float32_only
def tanh(x: Expr) -> Expr:
    x = _limit(x, -10, 10)
    square = x * x
    ratio = x * _polynomial(square, _TANH_NUMERATOR) / _polynomial(square, _TANH_DENOMINATOR)
    return _limit(ratio, -1, 1)


@_float32_only
def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).bits(torch.int32) - _SQRT_HALF_BITS
    exponent = (bits >> 23).to(torch.float32)
    exponent = where(subnormal, exponent - 24, exponent)
    mantissa = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bits(torch.float32)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * _polynomial(s * s, [2 / k for k in (9, 7, 5, 3, 1)])
    result = apply("fma", exponent, _LN2_HIGH, apply("fma", exponent, _LN2_LOW, series))
    result = where(x.eq(0), -math.inf, where(x > 0, result, math.nan))
    return where(x.eq(math.inf), x, result)


@_float32_only
def log1p(x: Expr) -> Expr:
    # The ratio undoes the rounding of 1 + x.
    u = x + 1
    return where(u.eq(1) | u.eq(math.inf), x, log(u) * (x / (u - 1)))


@_float32_only
def erf(x: Expr) -> Expr:
    """A power series near zero; elsewhere Abramowitz and Stegun's formula 7.1.26."""
    slope = 2 / math.sqrt(math.pi)
    terms = [slope * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(6)]
    t = 1 / apply("fma", abs(x), 0.3275911, 1)
    tail = t * _polynomial(t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592])
    far = apply("copysign", 1 - tail * exp(-(x * x)), x)
    return where(abs(x) < 0.5, x * _polynomial(x * x, terms[::-1]), far)


def _digamma_above(x: Expr) -> Expr:
    """For x > -1: five steps of the recurrence, and then the asymptotic series."""
    far = x + 5
    inverse = 1 / far
    square = inverse * inverse
    series = square * _polynomial(square, [-1 / 240, 1 / 252, -1 / 120, 1 / 12])
    return log(far) - sum((1 / (x + n) for n in (4, 3, 2, 1)), series + inverse * 0.5) - 1 / x


def _trigamma_above(x: Expr) -> Expr:
    """Likewise."""
    inverse = 1 / (x + 5)
    square = inverse * inverse
    series = inverse * _polynomial(square, [-1 / 30, 1 / 42, -1 / 30, 1 / 6, 1]) + square * 0.5
    return sum((1 / ((x + n) * (x + n)) for n in (4, 3, 2, 1)), series) + 1 / (x * x)


def polygamma(order: int, x: Expr) -> Expr:
    """Below zero, by the reflection formula, whose periodic term comes from the same function."""
    if x.dtype != torch.float32 or order not in (0, 1):
        raise Unsupported("only digamma and trigamma of float32 have rules")
    rest, mirrored = x - apply("rint", x), where(x < 0, 1 - x, x)
    if order:
        main = _trigamma_above(mirrored)
        return where(x < 0, _trigamma_above(rest) + _trigamma_above(1 - rest) - main, main)
    periodic = where(rest.eq(0), math.nan, _digamma_above(1 - rest) - _digamma_above(rest))
    return _digamma_above(mirrored) - where(x < 0, periodic, 0)


def sigmoid(x: Expr) -> Expr:
    return 1 / (exp(-x) + 1)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)
