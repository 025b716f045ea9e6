"""What replaces a NumPy array while a step is traced, so that a replay can take other elements.

NumPy's work on such an array is not traced. It becomes a formula, which Python computes before
each replay, and whose result is an input.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.ir.expr import DTYPES, Unsupported
from rlkit.capture.trace.numbers import BINARY, UNREFLECTED, Formula, Formulas, Number, is_number
from rlkit.capture.trace.operations import Args, Function, Intercepting, Kwargs, flattened

_DTYPES = {np.dtype(str(dtype).removeprefix("torch.")) for dtype in DTYPES}
_CONVERSIONS = {"as_tensor": False, "asarray": False, "tensor": True}  # and whether they copy
_METHODS = {"all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumsum", "dot", "flatten"}
_METHODS |= {"item", "max", "mean", "min", "ravel", "reshape", "round", "squeeze", "std", "sum"}
_METHODS |= {"swapaxes", "transpose", "var"}
_OPTIONS = (bool, str, type, type(None), type(...), np.dtype, np.bool_)
_MAX_ITERATED = 16
_REFUSAL = (
    "it uses a NumPy array in a way that cannot be traced; make a tensor of it first, with "
    "`torch.tensor`"
)


def is_array(value: object) -> bool:
    """Whether an `ArrayStandIn` can take its place."""
    return type(value) is np.ndarray and value.dtype in _DTYPES


def _layout(array: Any) -> tuple[object, ...]:
    return type(array), array.shape, array.dtype.str


def _refuse(*args: object, **options: object) -> NoReturn:
    raise Unsupported(_REFUSAL)


class ArrayStandIn(Number):
    """It can become a tensor, index one, or go through NumPy's functions, but not be written to."""

    __slots__ = ()
    _formula: Formula

    def __init__(
        self, value: np.ndarray, tensor: Tensor | None, formula: Formula, formulas: Formulas
    ) -> None:
        super().__init__(value.view(), tensor, formula, formulas)
        self._value.flags.writeable = False

    def with_fixed_layout(self) -> np.ndarray:
        """Its present value. The trace now holds only for arrays of that shape and type."""
        formula = Formula(_layout, (self._formula,), self._formula.place)
        self._formulas.conditions.setdefault(formula, _layout(self._value))
        return self._value

    def _as_tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._formulas.cell(self._formula, np.array(self.with_fixed_layout()))
        return self._tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(self.with_fixed_layout(), name)
        if name in _METHODS:
            return partial(_compute, vars(np.ndarray)[name], self)
        if name == "T":
            return self.transpose()
        if hasattr(np.ndarray, name) and not name.startswith("__"):
            _refuse()
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self.with_fixed_layout())

    def __iter__(self) -> Iterator[Any]:
        if self.ndim != 1 or self.size > _MAX_ITERATED:
            _refuse()
        return iter([_compute(operator.getitem, self, n) for n in range(len(self))])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: Any) -> Any:
        return _compute(ufunc, *args, **options) if method == "__call__" else _refuse()

    def __array_function__(self, func: Function, _: object, args: Args, options: Kwargs) -> Any:
        return _compute(func, *args, **options)

    _true_value = __array__ = __setitem__ = _refuse


def _method(function: Function, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _compute(function, *(operands[::-1] if reflected else operands))


def _add_operators() -> None:
    for name in (*BINARY, "matmul"):
        setattr(ArrayStandIn, f"__r{name}__", _method(vars(operator)[f"__{name}__"], True))
        setattr(ArrayStandIn, f"__i{name}__", _refuse)
    for name in (*BINARY, *UNREFLECTED, "matmul", "getitem"):
        setattr(ArrayStandIn, f"__{name}__", _method(vars(operator)[f"__{name}__"]))
    ArrayStandIn.__bool__ = _method(bool)  # type: ignore[method-assign]


_add_operators()


def _collected(kind: type, *parts: object) -> object:
    return kind(parts)


def _constant(contents: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(contents, dtype).reshape(shape)


def _with_options(function: Function, names: tuple[str, ...], *values: object) -> object:
    """The first values are those of the keywords."""
    return function(*values[len(names) :], **dict(zip(names, values, strict=False)))


def _compute(function: Function, /, *operands: Any, **options: Any) -> Any:
    """Apply a pure function, among whose operands there is an `ArrayStandIn`."""

    def formula_of(function: Function, fixed: Args, values: Args) -> tuple[Formula, Any]:
        """Also gives its present value."""
        pairs = [*map(part_of, values)]
        parts, samples = (*fixed, *(p for p, _ in pairs)), [*fixed, *(s for _, s in pairs)]
        return Formula(function, parts, place, tuple(map(type, samples))), function(*samples)

    def part_of(value: Any) -> tuple[object, object]:
        kind = type(value)
        if issubclass(kind, Number) and value._formula is not None:
            return value._formula, value._value
        if kind is tuple or kind is list:
            return formula_of(_collected, [kind], value)
        if kind is slice:
            return formula_of(slice, (), (value.start, value.stop, value.step))
        if is_array(value):
            return formula_of(_constant, (value.tobytes(), value.dtype, value.shape), ())
        return (value, value) if is_number(value) or issubclass(kind, _OPTIONS) else _refuse()

    first = _stand_ins_in([*operands, *options.values()])[0]
    place, formulas = first._formula.place, first._formulas
    if options:
        values = *options.values(), *operands
        formula, value = formula_of(_with_options, (function, tuple(options)), values)
    else:
        formula, value = formula_of(function, (), operands)
    if is_array(value):
        return ArrayStandIn(value, None, formula, formulas)
    if is_number(value):
        return Number(value, None, formula, formulas)
    if type(value) not in (bool, np.bool_):
        _refuse()
    formulas.conditions.setdefault(formula, value)
    return value


def _stand_ins_in(values: Args) -> list[ArrayStandIn]:
    return [each for each in flattened(values) if type(each) is ArrayStandIn]


def _as_index(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_as_index, value))
    return value._as_tensor() if type(value) is ArrayStandIn else value


@contextmanager
def taking_arrays() -> Iterator[None]:
    """Within it, PyTorch takes an `ArrayStandIn` where it converts an array."""
    original = torch.from_numpy
    lent: list[Tensor] = []

    def lend(array: ArrayStandIn) -> Tensor:
        lent.append(array._as_tensor())
        return lent[-1].detach()  # the step may change its shape, or ask for its gradient

    def from_numpy(array: Any) -> Tensor:
        return lend(array) if type(array) is ArrayStandIn else original(array)

    def call(func: Function, args: Args, kwargs: Kwargs) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CONVERSIONS and args and type(args[0]) is ArrayStandIn:
            return lend(args[0]).to(**kwargs, copy=_CONVERSIONS[name])
        if name in ("__getitem__", "__setitem__"):
            args = args[0], _as_index(args[1]), *args[2:]
        return _refuse() if _stand_ins_in([*args, *kwargs.values()]) else func(*args, **kwargs)

    vars(torch)["from_numpy"] = from_numpy
    try:
        with Intercepting(call):
            yield
    except (RuntimeError, TypeError) as error:
        if ArrayStandIn.__name__ in str(error):  # from C code, such as `torch.FloatTensor`
            raise Unsupported(_REFUSAL).with_traceback(error.__traceback__) from None
        raise
    finally:
        vars(torch)["from_numpy"] = original
    if any(tensor._version for tensor in lent):  # in eager PyTorch, the array would have changed
        _refuse()
