"""How kernels copy rows of any number of arrays: through a table of addresses.

Python asks NumPy for the addresses once. Whoever holds a table must hold its arrays too, make a
new table when one of them is replaced, and leave the table out of copies and pickles.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from rlkit.data.jit import light_kernel

_INT = ir.IntType(32)
_Intrinsic = tuple[Signature, Callable[..., object]]
_Values = Sequence[ir.Value]


def is_plain(array: np.ndarray) -> bool:
    """Whether its rows can be copied as bytes."""
    return array.flags.c_contiguous and not array.dtype.hasobject


def _procedure(arguments: int, build: Callable[..., object]) -> _Intrinsic:
    """An intrinsic that takes integers and returns nothing, from `build(builder, *values)`."""

    def emit(_: object, builder: ir.IRBuilder, __: Signature, values: _Values) -> None:
        build(builder, *values)

    return types.void(*[types.int64] * arguments), emit


def _pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, cgutils.voidptr_t)


@intrinsic
def at(_: object, address: types.Type, kind: types.NumberClass) -> _Intrinsic:
    """A pointer to numbers of that kind, which kernels index or hand to `numba.carray`."""
    pointer = types.CPointer(kind.dtype)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: object, args: _Values) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, kind), emit


@intrinsic
def _move(_: object, target: types.Type, source: types.Type, size: types.Type) -> _Intrinsic:
    def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
        cgutils.raw_memmove(builder, _pointer(builder, target), _pointer(builder, source), size, 1)

    return _procedure(3, build)


@intrinsic
def clear(_: object, target: types.Type, size: types.Type) -> _Intrinsic:
    """Write `size` zero bytes."""

    def build(builder: ir.IRBuilder, target: ir.Value, size: ir.Value) -> None:
        cgutils.memset(builder, _pointer(builder, target), size, 0)

    return _procedure(2, build)


@intrinsic
def prefetch(_: object, address: types.Type) -> _Intrinsic:
    """Start loading the cache line of an address, which need not be valid."""

    def build(builder: ir.IRBuilder, address: ir.Value) -> None:
        for_reading, into_all_levels, as_data = _INT(0), _INT(3), _INT(1)
        values = [_pointer(builder, address), for_reading, into_all_levels, as_data]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, values)

    return _procedure(1, build)


@light_kernel
def copy(target: int, source: int, size: int) -> None:
    """Copy `size` bytes between addresses. The two stretches must not overlap."""
    # A size that is known when compiling needs no call. Two such pieces may share bytes.
    if size == 1:
        _move(target, source, 1)
    elif size == 4:
        _move(target, source, 4)
    elif size == 8:
        _move(target, source, 8)
    elif 16 <= size <= 32:
        _move(target, source, 16)
        _move(target + size - 16, source + size - 16, 16)
    elif 32 < size <= 64:
        _move(target, source, 32)
        _move(target + size - 32, source + size - 32, 32)
    elif 64 < size <= 96:
        _move(target, source, 64)
        _move(target + size - 32, source + size - 32, 32)
    else:
        _move(target, source, size)
