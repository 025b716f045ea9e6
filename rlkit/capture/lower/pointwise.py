"""ATen's elementwise operations as expressions.

A rule gets its tensors cast to the type that the operation computes in, and numbers as they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rlkit.capture.ir.expr import COMPARISONS, Expr, Operand, alike, apply, checked, const, where
from rlkit.capture.lower.elementary import (
    erf,
    exp,
    expm1,
    library,
    log,
    log1p,
    polygamma,
    sigmoid,
    sqrt,
    tanh,
)

maximum, minimum = partial(apply, "max"), partial(apply, "min")
_FROM_LIBRARY = ["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "lgamma"]
_FROM_LIBRARY += ["asinh", "acosh", "erfc", "exp2", "hypot"]


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _round(how: str, x: Expr) -> Expr:
    return apply(how, x) if x.dtype.is_floating_point else x


def _truncated_division(a: Expr, b: Expr) -> Expr:
    # The processor traps on division by zero, and on the smallest integer divided by -1.
    negate = b.eq(-1) if b.dtype.is_signed else const(False, torch.bool)
    return where(negate, -a, a / checked(where(negate, 1, b), b.ne(0), 1))


def _fmod(a: Operand, b: Operand) -> Expr:
    a, b = alike(a, b)
    return library("fmod", a, b) if a.dtype.is_floating_point else a - _truncated_division(a, b) * b


def _remainder(a: Operand, b: Operand) -> Expr:
    a, b = alike(a, b)
    rest = _fmod(a, b)
    return where(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Expr:
    a, b = alike(a, b)
    floating = a.dtype.is_floating_point
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if floating else _truncated_division(a, b)
    rest = _fmod(a, b)
    whole = apply("rint", (a - rest) / b) if floating else _truncated_division(a, b)
    whole = where(rest.ne(0) & ((rest < 0) ^ (b < 0)), whole - 1, whole)
    return where(b.eq(0), a / b, whole) if floating else whole


def power(x: Any, exponent: Operand) -> Expr:
    if not isinstance(exponent, Expr):
        if exponent in (0, 1, 2, 3, 4):
            return math.prod([x] * int(exponent), start=const(1, x.dtype))
        if exponent in (-1, -2, -0.5):
            return 1 / power(x, -exponent)
        if exponent == 0.5:
            return sqrt(x)
    x, exponent = alike(x, exponent)
    if not x.dtype.is_floating_point:
        return _integer_power(x, exponent)
    return library("pow", x, exponent)


def _integer_power(x: Expr, exponent: Expr) -> Expr:
    """By squaring. A negative power is 0, except of 1 and -1."""
    result, square = const(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize):
        result = where(((exponent >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(x).ne(1), 0, result)


def _shift(to_left: bool, x: Operand, count: Operand) -> Expr:
    """A count that is negative or too large shifts every bit out."""
    x, count = alike(x, count)
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    count = where(fits, count, last)
    if to_left:
        return where(fits, x << count, 0)
    if x.dtype.is_signed:
        return x >> count
    return where(fits, x.to(torch.int32) >> count, 0).to(x.dtype)


def clamp(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _lerp(start: Expr, end: Expr, weight: Operand) -> Expr:
    weight = const(weight, start.dtype)
    gap = end - start
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _nan_to_num(
    x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    result = where(x.eq(-math.inf), -largest if neginf is None else neginf, result)
    return where(x.ne(x), nan or 0, result)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _is_positive(value: Operand) -> bool:
    return not isinstance(value, Expr) and value > 0


def _elu_backward(
    grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * slope * input_scale, grad * scale)


def _gelu_gate(x: Expr, approximate: str) -> tuple[Expr, Expr]:
    """The factor by which GELU multiplies `x`, and its derivative."""
    if approximate == "none":
        return (erf(x * 0.5**0.5) + 1) * 0.5, exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    root = math.sqrt(2 / math.pi)
    t = tanh((x + x * x * x * 0.044715) * root)
    return (t + 1) * 0.5, (1 - t * t) * (x * x * (3 * 0.044715) + 1) * (0.5 * root)


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def log_sigmoid(x: Expr) -> Expr:
    return minimum(x, 0) - log1p(exp(-abs(x)))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    both_infinite = a.eq(b) & abs(a).eq(math.inf)
    return where(both_infinite, a, maximum(a, b) + log1p(exp(-abs(a - b))))


def _logit(x: Expr, eps: float | None = None) -> Expr:
    x = x if eps is None or eps < 0 else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return log(x / (1 - x))


def _logit_backward(grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    edge, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x >= edge) & (x <= 1 - edge), grad / (x * (1 - x)), outside)


ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": power,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "lerp": _lerp,
    "neg": lambda x: -x,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": log1p,
    "logaddexp": _logaddexp,
    "xlogy": lambda a, b: where(a.eq(0) & b.eq(b), 0, a * log(b)),
    "erf": erf,
    "digamma": partial(polygamma, 0),
    "polygamma": polygamma,
    "logit": _logit,
    "logit_backward": _logit_backward,
    "frac": lambda x: x - apply("trunc", x),
    "copysign": partial(apply, "copysign"),
    **{name: partial(library, name) for name in _FROM_LIBRARY},
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    **{name: partial(_round, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_round, "rint"),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "nan_to_num": _nan_to_num,
    **{f"bitwise_{name}": partial(apply, name) for name in ("and", "or", "xor")},
    "bitwise_left_shift": partial(_shift, True),
    "bitwise_right_shift": partial(_shift, False),
    "bitwise_not": lambda x: ~x,
    "tanh": tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "relu": lambda x: where(x < 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda grad, x: where(
        x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)
    ),
    "celu": lambda x, alpha=1: where(x > 0, x, expm1(x / alpha) * alpha),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: where(
        x > 0, x * scale, expm1(x * input_scale, _is_positive(input_scale)) * (alpha * scale)
    ),
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x / (exp(-x) + 1),
    "silu_backward": _silu_backward,
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "mish_backward": _mish_backward,
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: where(
        x * beta > threshold, grad, grad * sigmoid(x * beta)
    ),
    "log_sigmoid_backward": lambda grad, x, saved: grad * sigmoid(-x),
}

# These compute in the common type of their operands, which is not the type of their result.
PREDICATES: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in COMPARISONS},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x),
    "isposinf": lambda x: x.to(torch.float64).eq(math.inf),
    "isneginf": lambda x: x.to(torch.float64).eq(-math.inf),
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda a, b: a.ne(0) & b.ne(0),
    "logical_or": lambda a, b: a.ne(0) | b.ne(0),
    "logical_xor": lambda a, b: a.ne(0) ^ b.ne(0),
}
