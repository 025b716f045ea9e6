"""What replaces Python's numbers while a step is traced, so that a replay can take other values.

A `Number` stands for a number that changes between calls, or for the `.item()` of a tensor. Its
arithmetic is traced, and it becomes a tensor on meeting one. Where Python needs the true value, as
in a branch, the trace holds only while the answer stays the same.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.requirements import require
from rlkit.capture.trace.operations import Args, Function, Kwargs, nth_arguments, tensors_in
from rlkit.capture.trace.places import Place, is_equal
from rlkit.capture.trace.source import is_users

DOUBLES = (float, np.float64)
BINARY = ["add", "sub", "mul", "truediv", "pow", "floordiv", "mod"]
BINARY += ["and", "or", "xor", "lshift", "rshift"]
UNREFLECTED = ["neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_TRACED = {*_ARITHMETIC, operator.neg, operator.abs}

# PyTorch's functions, less their underscores, for which a tensor does as well as a number.
_FOR_ANY_NUMBER = {"add", "sub", "rsub", "mul", "div", "rdiv", "rtruediv", "true_divide"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_FOR_FLOATS = {"pow", "rpow", "lerp", "where", "masked_fill", "fill", "setitem", "normal"}
_FOR_FLOATS |= {"lt", "le", "gt", "ge", "eq", "ne", "broadcast_tensors", *_CLAMPS, *_FOR_ANY_NUMBER}
# For each, the position of its data.
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 1}
_CONSTRUCTORS |= {"full": 1, "full_like": 1, "new_full": 2}
# For each, the keyword that scales its second operand.
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def is_number(value: object) -> bool:
    kind = type(value)
    return kind is float or kind is int or issubclass(kind, np.floating | np.integer)


class Formula(NamedTuple):
    """How Python computes a value from the places that a step reads. `place` is one of those."""

    function: Callable[..., Any]
    operands: tuple[object, ...]
    place: Place
    kinds: tuple[type, ...] = ()
    """The types of the operands, since 1 and 1.0 are equal."""

    def reader(self) -> Callable[[], Any]:
        """What computes it, with few calls in Python."""
        function, operands = self.function, self.operands
        inner = {n: x.reader() for n, x in enumerate(operands) if type(x) is Formula}
        if not inner:
            return functools.partial(function, *operands)
        if inner.keys() == {0}:
            first, rest = inner[0], operands[1:]
            return lambda: function(first(), *rest)
        return lambda: function(*[inner[n]() if n in inner else x for n, x in enumerate(operands)])


class Formulas:
    """What Python must compute before each replay of one trace."""

    def __init__(self) -> None:
        self.cells: dict[Formula, np.ndarray] = {}
        """Results that are inputs of the trace."""
        self.conditions: dict[Formula, object] = {}
        """Results that must stay as they were."""
        self._checks: list[tuple[Callable[[], Any], object, Place]] = []
        self._fills: list[tuple[Callable[[], Any], np.ndarray, Place]] = []

    def cell(self, formula: Formula, present: np.ndarray) -> Tensor:
        """Make an input of a result, whose value is `present` now."""
        with torch._C._DisableTorchDispatch():  # or it would pass for a constant
            return torch.from_numpy(self.cells.setdefault(formula, present))

    def refresh(self) -> Place | None:
        """Fill the cells. Gives a place for whose present value the trace does not hold."""
        if len(self._checks) + len(self._fills) < len(self.conditions) + len(self.cells):
            self._checks = [(f.reader(), value, f.place) for f, value in self.conditions.items()]
            self._fills = [(f.reader(), cell, f.place) for f, cell in self.cells.items()]
        try:
            for read, expected, place in self._checks:
                if (value := read()) is not expected and not is_equal(value, expected):
                    return place
            for read, cell, place in self._fills:  # noqa: B007
                cell[()] = read()
        except Exception:  # the step will raise it, or catch it, when it runs in Python
            return place
        return None


class Number:
    """A float or an int of Python's or NumPy's. Only the `.item()` of a tensor has no formula.

    It rounds as a Python float does: only on meeting a tensor. A step then gives the same bits
    whether the number is a constant of its trace or an input.
    """

    __slots__ = ("_formula", "_formulas", "_tensor", "_value")

    def __init__(
        self, value: Any, tensor: Tensor | None, formula: Formula | None, formulas: Formulas
    ) -> None:
        self._value, self._tensor, self._formula, self._formulas = value, tensor, formula, formulas

    def _as_tensor(self) -> Tensor:
        if self._tensor is None:
            assert self._formula is not None
            cell = np.array(self._value, np.float64 if self._is_float() else np.int64)
            self._tensor = self._formulas.cell(self._formula, cell)
        return self._tensor

    def _is_float(self) -> bool:
        return isinstance(self._value, float | np.floating)

    def _true_value(self) -> Any:
        """The tracer refuses this for a number that comes from data."""
        if self._formula is None:
            return self._as_tensor().__float__()
        self._formulas.conditions.setdefault(self._formula, self._value)
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this before it says no."""
        if self._formula is not None and is_users(sys._getframe(1)):
            return compute(type, self)
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        if name == "item":
            return lambda: compute(type(self._value).item, self)
        return getattr(self._true_value(), name)

    def __bool__(self) -> bool:
        return compute(bool, self)

    def __hash__(self) -> int:
        return hash(self._true_value())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._true_value(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: Any) -> Any:
        if method == "__call__" and not options:
            return compute(ufunc, *args)
        return getattr(ufunc, method)(*true_values(args), **true_values(options))

    def __array_function__(self, func: Function, _: object, args: Args, options: Kwargs) -> Any:
        if options:
            return func(*true_values(args), **true_values(options))
        return compute(func, *args)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return call_with_numbers(func, args, kwargs or {})


def _operator(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(issubclass(type(operand), Tensor) for operand in operands):
            return NotImplemented
        operands = operands[::-1] if reflected else operands
        result, divisor = compute(function, *operands), operands[-1]
        unchecked = function is operator.truediv and type(divisor) is Number
        if unchecked and divisor._tensor is not None and is_users(sys._getframe(1)):
            require(divisor._tensor != 0, lambda: ZeroDivisionError("float division by zero"))
        return result

    return method


def _of_true_value(function: Function) -> Callable[..., Any]:
    return lambda number, *rest: function(number._true_value(), *rest)


def _add_operators() -> None:
    for name in BINARY:
        setattr(Number, f"__r{name}__", _operator(vars(operator)[f"__{name}__"], reflected=True))
    for name in (*BINARY, *UNREFLECTED):
        setattr(Number, f"__{name}__", _operator(vars(operator)[f"__{name}__"]))
    for function in (round, divmod, math.floor, math.ceil, math.trunc):
        setattr(Number, f"__{function.__name__}__", _operator(function))
    for demand in (float, int, complex, operator.index, str, repr, format):
        setattr(Number, f"__{demand.__name__}__", _of_true_value(demand))


_add_operators()


def holds_numbers(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, Number) or (kind in (list, tuple) and any(map(holds_numbers, value)))  # type: ignore[call-overload]


def _replaced(change: Callable[[Number], object], value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _replaced(change, part) for key, part in value.items()}
    if kind is list or kind is tuple:
        return kind(_replaced(change, part) for part in value)
    return change(value) if kind is Number else value


true_values = functools.partial(_replaced, Number._true_value)
_samples = functools.partial(_replaced, lambda number: number._value)


def compute(function: Function, *operands: Any) -> Any:
    """Apply a pure function of numbers. The result is a `Number` if it is a number."""
    numbers = [x for x in operands if type(x) is Number]
    plain = all(type(x) in (Number, bool, type(None)) or is_number(x) for x in operands)
    if not (numbers and plain):
        return function(*true_values(operands))
    kinds, formulas = tuple(map(type, _samples(operands))), numbers[0]._formulas
    is_traced = function in _TRACED and all(kind in (*DOUBLES, int) for kind in kinds)
    if any(number._formula is None for number in numbers):
        if not is_traced:
            return function(*true_values(operands))
        return Number(1.0, _traced(function, operands), None, formulas)
    try:
        value = function(*_samples(operands))
    except Exception:  # if the step catches it, the trace is for these values only
        true_values(operands)
        raise
    assert numbers[0]._formula is not None
    parts = _replaced(lambda number: number._formula, operands)
    formula = Formula(function, parts, numbers[0]._formula.place, kinds)
    if not is_number(value):
        formulas.conditions.setdefault(formula, value)
        return value
    # Native code does plain arithmetic on floats. Python does the rest, if it is ever needed.
    is_traced = is_traced and all(x._tensor is not None and x._is_float() for x in numbers)
    return Number(value, _traced(function, operands) if is_traced else None, formula, formulas)


def _double(value: Any) -> Tensor:
    if type(value) is Number:
        return value._as_tensor().double()
    if type(value) in (list, tuple):
        return torch.stack([_double(part) for part in value])
    return torch.scalar_tensor(value, dtype=torch.float64)


def _traced(function: Function, operands: Args) -> Tensor:
    # PyTorch would divide a number by a tensor by way of the reciprocal.
    first, *rest = operands
    return function(_double(first), *_replaced(_double, rest))


def item(tensor: Tensor) -> Number:
    value = tensor.detach().reshape(()).to(torch.float64, copy=True)
    return Number(1.0, value, None, Formulas())


def lifted(function: Function) -> Function:
    """`float`, `int` or a function of `math`, in which a `Number` stays one."""

    def call(*args: Any, **options: object) -> Any:
        if function is float and len(args) == 1:
            value = args[0]
            if type(value) is Number and type(value._value) is float:
                return value
            if type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point():
                return item(value)
        if options or not any(type(arg) is Number for arg in args):
            return function(*args, **options)
        return compute(function, *args)

    return call


def call_with_numbers(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a function of PyTorch's, among whose arguments there may be `Number`s."""
    full_name = getattr(func, "__name__", "")
    name = full_name.strip("_")
    if name == "item" and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return item(args[0])
    scale = kwargs.get(_SCALES.get(name, ""))
    is_scaled = type(scale) is Number or isinstance(scale, Tensor)
    if not (is_scaled or holds_numbers([*args, *kwargs.values()])):
        return func(*args, **kwargs)
    if name.startswith("foreach_"):
        return _one_at_a_time(full_name.removeprefix("_foreach_"), args, kwargs)
    operands = tensors_in([*args, *kwargs.values()])
    floating = [tensor for tensor in operands if tensor.is_floating_point()]
    dtypes = [t.dtype for t in floating if t.ndim] or [t.dtype for t in floating]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])

    def operand(number: Number) -> object:
        if name in _FOR_FLOATS if number._is_float() else name in _FOR_ANY_NUMBER and floating:
            return as_tensor(number)
        return number._true_value()

    def as_tensor(value: object) -> Tensor:
        # Kernels for half precision take their numbers as float32.
        is_wide = name in _FOR_ANY_NUMBER and operands and all(t.ndim for t in operands)
        wide = torch.promote_types(dtype, torch.float32) if is_wide else dtype
        return _double(value).to(operands[0].device if operands else "cpu", wide, copy=True)

    if is_scaled and floating and len(args) > 1 and isinstance(args[1], Tensor):
        factor = scale if isinstance(scale, Tensor) else as_tensor(scale)
        kwargs = {key: value for key, value in kwargs.items() if key != _SCALES[name]}
        args = [args[0], args[1].to(dtype) * factor, *args[2:]]
    elif name in _CONSTRUCTORS and not kwargs.get("requires_grad"):
        data = args[_CONSTRUCTORS[name]] if len(args) > _CONSTRUCTORS[name] else None
        if holds_numbers(data) and not tensors_in(data):
            ones = _replaced(lambda number: type(number._value)(1), data)
            samples = [ones if arg is data else true_values(arg) for arg in args]
            if (like := func(*samples, **true_values(kwargs))).is_floating_point():
                return _double(data).to(like).expand_as(like).clone()
    elif name in _CLAMPS and floating:  # its bounds are both tensors, or both numbers
        args = [as_tensor(x) if is_number(x) or type(x) is Number else x for x in args]
        kwargs = {
            k: as_tensor(x) if is_number(x) or type(x) is Number else x for k, x in kwargs.items()
        }
    return func(*_replaced(operand, list(args)), **_replaced(operand, kwargs))


def _one_at_a_time(name: str, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """A `_foreach_` function, as a method of each tensor."""
    results = []
    for n in range(len(args[0])):
        own = nth_arguments(n, args)
        scale = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
        results.append(call_with_numbers(getattr(Tensor, name), own, kwargs | scale))
    return results


class OwnerFloat(Tensor):
    """For a float of the step's owner, in float32. If Python needs it, it is traced again."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def _demand_value(self) -> None:
        if is_users(sys._getframe(2)):
            self.__float__()  # the tracer then knows that Python needs this float

    def __hash__(self) -> int:
        self._demand_value()
        return id(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this before it says no."""
        self._demand_value()
        return type(self)

    # A float is never changed in place.
    __iadd__: Any = Tensor.__add__
    __isub__: Any = Tensor.__sub__
    __imul__: Any = Tensor.__mul__
    __itruediv__: Any = Tensor.__truediv__
    __ipow__: Any = Tensor.__pow__
