"""Finds the rule for an operation, and applies it."""

from collections.abc import Callable
from functools import cache, reduce
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rlkit.capture.ir.expr import DTYPES, Load, Operand, Unsupported
from rlkit.capture.ir.graph import Graph
from rlkit.capture.lower import bfloat16, convolutions, indexing, layers  # noqa: F401  (add rules)
from rlkit.capture.lower.pointwise import ARITHMETIC, PREDICATES
from rlkit.capture.lower.rules import RULES
from rlkit.capture.trace.operations import Args, Kwargs, nth_arguments, tensors_in

# Keywords that no rule needs: the real result shows their effect, or they change no value.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out"}
_SETTLED |= {"stable", "sparse_grad"}
# What a rule raises when it is given arguments that it was not written for.
_MISFITS = (TypeError, AttributeError, ZeroDivisionError, StopIteration, ValueError, IndexError)
_SHIFTS = {
    f"__{prefix}{side[0]}shift__": f"bitwise_{side}_shift"
    for prefix in ("", "i")
    for side in ("left", "right")
}
_signature = cache(signature)


def plain_name(func: OpOverload) -> str:
    """Of the operation that `func` applies, whether in place or not."""
    return _SHIFTS.get(func._opname, func._opname).removesuffix("_")


def values_of(
    graph: Graph,
    load: Callable[[Tensor], Load],
    func: OpOverload,
    args: Args,
    kwargs: Kwargs,
    outputs: Any,
) -> list[tuple[Tensor | None, Operand]]:
    """Each of the tensors that an operation has made or overwritten, with its value.

    Raises:
        Unsupported: If no rule serves this use. Statements may have been appended by then.
    """
    name = plain_name(func)
    each = name.removeprefix("_foreach_")
    if name == "_foreach_norm":
        each, args = "linalg_vector_norm", args[:2]
    _check(each, func, args, kwargs, outputs)

    def loads(value: object) -> Any:
        if isinstance(value, list | tuple):
            return [loads(item) for item in value]
        return load(value) if isinstance(value, Tensor) else value

    def apply(out: Any, args: Args) -> Any:
        options = {key: loads(value) for key, value in kwargs.items() if key not in _SETTLED}
        if isinstance(out, Tensor) and out.dtype == torch.bfloat16:
            out = out.float()
        if each in RULES:
            result = [out] if "out" in _signature(RULES[each]).parameters else []
            return RULES[each](graph, *result, *loads(args), **options)
        dtype = _common_type(args) if each in PREDICATES else out.dtype
        if each not in PREDICATES and any(x.dtype == torch.float64 for x in tensors_in(args)):
            dtype = torch.promote_types(dtype, _common_type(args))
        operands = [x.to(dtype) if isinstance(x, Load) else x for x in loads(args)]
        return (PREDICATES.get(each) or ARITHMETIC[each])(*operands, **options)

    try:
        if name.startswith("_foreach_"):
            return [(out, apply(out, nth_arguments(n, args))) for n, out in enumerate(outputs)]
        if isinstance(outputs, Tensor):
            return [(outputs, apply(outputs, args))]
        return list(zip(outputs, apply(outputs, args), strict=True))
    except _MISFITS as error:
        raise Unsupported(f"no rule serves this use of `{func}`") from error


def _check(name: str, func: OpOverload, args: Args, kwargs: Kwargs, outputs: object) -> None:
    if not any(name in table for table in (ARITHMETIC, PREDICATES, RULES)):
        raise Unsupported(f"`{func}` has no rule")
    dtypes = {tensor.dtype for tensor in tensors_in([*args, *kwargs.values(), outputs])}
    if dtypes - DTYPES - ({torch.bfloat16} if name in bfloat16.OPERATIONS else set()):
        raise Unsupported(f"`{func}` has no rule for {dtypes}")
    # Rules compute in the type of the result, and PyTorch in that of the operands.
    if "out" in kwargs and name not in PREDICATES and len(dtypes) > 1:
        raise Unsupported(f"`{func}` casts its result")
    if func._opname.startswith("_foreach_addc") and func._overloadname == "Tensor":
        raise Unsupported(f"`{func}` takes its factors in one tensor")


def _common_type(args: Args) -> torch.dtype:
    def promote(a: Any, b: Any) -> Tensor:
        rank = max(getattr(value, "ndim", 0) for value in (a, b))
        return torch.empty((1,) * rank, dtype=torch.result_type(a, b))

    numbers = [arg for arg in args if isinstance(arg, Tensor | int | float)]
    return reduce(promote, numbers).dtype  # type: ignore[union-attr]
