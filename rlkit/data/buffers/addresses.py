"""What kernels can do with addresses, which they hold as integers. Nothing here checks them.

Kernels keep the GIL, so an object that their caller holds stays where and as it is.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rlkit.data.jit import light_kernel

_WORD, _INT, _POINTER = ir.IntType(64), ir.IntType(32), cgutils.voidptr_t

# Offsets in CPython's objects and tuples and in NumPy's arrays, which their ABIs fix.
TYPE = object.__basicsize__ - 8
_ITEMS = tuple.__basicsize__
DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(TYPE + 8, TYPE + 64, 8)
_C_CONTIGUOUS = 1
_PY_EQ = 2


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _POINTER)

    return types.voidptr(types.int64), emit


@intrinsic
def word_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _WORD.as_pointer()))

    return types.int64(types.int64), emit


@intrinsic
def _int_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _INT.as_pointer()))

    return types.int32(types.int64), emit


@intrinsic
def _move(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ends = [builder.inttoptr(address, _POINTER) for address in args[:2]]
        cgutils.raw_memmove(builder, *ends, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _clear(typing: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _POINTER), args[1], 0)

    return types.void(types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line of an address, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for_reading, into_all_levels, as_data = _INT(0), _INT(3), _INT(1)
        arguments = [builder.inttoptr(args[0], _POINTER), for_reading, into_all_levels, as_data]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.void(types.int64), emit


@intrinsic
def next_double(typing: Any, bits: Any) -> Any:
    """A draw from [0, 1). NumPy's `bitgen_t` holds a state and its functions; this is the third."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.inttoptr(args[0], _WORD.as_pointer())
        state, function = (builder.load(builder.gep(words, [_WORD(n)])) for n in (0, 3))
        kind = ir.FunctionType(ir.DoubleType(), [_WORD])
        return builder.call(builder.inttoptr(function, kind.as_pointer()), [state])

    return types.float64(types.int64), emit


@intrinsic
def dict_size(typing: Any, mapping: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "PyDict_Size", _WORD, [builder.inttoptr(args[0], _POINTER)])

    return types.int64(types.int64), emit


@intrinsic
def dict_item(typing: Any, mapping: Any, key: Any) -> Any:
    """The value under a key, or 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        objects = [builder.inttoptr(address, _POINTER) for address in args]
        return builder.ptrtoint(_call(builder, "PyDict_GetItem", _POINTER, objects), _WORD)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _equal(typing: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        objects = [builder.inttoptr(address, _POINTER) for address in args]
        return _call(builder, "PyObject_RichCompareBool", _INT, [*objects, _INT(_PY_EQ)])

    return types.int32(types.int64, types.int64), emit


@light_kernel
def item(parts: int, position: int) -> int:
    """The object at a position of a tuple."""
    return word_at(parts + _ITEMS + 8 * position)


@light_kernel
def data(array: int) -> Any:
    return pointer(word_at(array + DATA))


@light_kernel
def length(array: int) -> int:
    return word_at(word_at(array + _SHAPE))


@light_kernel
def item_bytes(array: int) -> int:
    """The size of a number in an array that NumPy has laid out itself, in C order."""
    return word_at(word_at(array + _STRIDES) + 8 * (_int_at(array + _NDIM) - 1))


@light_kernel
def row_bytes(array: int) -> int:
    """The size of a row of such an array, which must have at least one."""
    size = item_bytes(array)
    for axis in range(1, _int_at(array + _NDIM)):
        size *= word_at(word_at(array + _SHAPE) + 8 * axis)
    return size


@light_kernel
def is_column_like(array: int, column: int, count: int) -> bool:
    """Whether an object is `count` contiguous rows with the type, dtype and shape of a column's."""
    return _is_like(array, column, 1) and length(array) == count


@light_kernel
def is_row_like(array: int, column: int) -> bool:
    """Whether an object is one contiguous row with the type, dtype and shape of a column's."""
    return _is_like(array, column, 0)


@light_kernel
def _is_like(array: int, column: int, leading: int) -> bool:
    if word_at(array + TYPE) != word_at(column + TYPE):
        return False
    ndim, shape = _int_at(column + _NDIM), word_at(array + _SHAPE)
    if _int_at(array + _NDIM) != ndim - 1 + leading:
        return False
    for axis in range(1, ndim):
        size = word_at(shape + 8 * (axis - 1 + leading))
        if size != word_at(word_at(column + _SHAPE) + 8 * axis):
            return False
    if not _int_at(array + _FLAGS) & _C_CONTIGUOUS:
        return False
    dtype, wanted = word_at(array + _DTYPE), word_at(column + _DTYPE)
    return dtype == wanted or _equal(dtype, wanted) == 1


@light_kernel
def copy(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, or write zeros if `source` is 0. The two must not overlap."""
    # A size that is known when compiling needs no call. Two such pieces may share bytes.
    if not source:
        _clear(target, size)
    elif size == 1:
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
