"""Rows that draw what NumPy and PyTorch would, from their own generators, without Python.

One call into either library costs more than a small step.
"""

import ctypes
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Generator, Tensor

from rlkit.capture.cpu.compiler import compiler
from rlkit.capture.cpu.runtime import function_address
from rlkit.capture.table import Table

_LARGEST_RANGE = 2**28  # from here on, PyTorch draws two words for an integer

# MT19937 (Matsumoto and Nishimura 1998), on the state as PyTorch keeps it.
_SOURCE = """
%Engine = type {i64, i32, i8, i32, [624 x i32]} ; seed, words left + 1, a flag, next word, words

define internal void @twist(ptr %words) nounwind {
start:
  br label %word
word:
  %i = phi i32 [0, %start], [%after, %word]
  %after = add i32 %i, 1
  %is_last = icmp eq i32 %after, 624
  %j = select i1 %is_last, i32 0, i32 %after
  %wraps = icmp uge i32 %i, 227
  %shift = select i1 %wraps, i32 -227, i32 397
  %k = add i32 %i, %shift
  %at_i = getelementptr i32, ptr %words, i32 %i
  %at_j = getelementptr i32, ptr %words, i32 %j
  %at_k = getelementptr i32, ptr %words, i32 %k
  %u = load i32, ptr %at_i
  %v = load i32, ptr %at_j
  %w = load i32, ptr %at_k
  %high = and i32 %u, -2147483648
  %low = and i32 %v, 2147483647
  %joined = or i32 %high, %low
  %halved = lshr i32 %joined, 1
  %odd = and i32 %v, 1
  %matrix = mul i32 %odd, -1727483681
  %mixed = xor i32 %halved, %matrix
  %new = xor i32 %mixed, %w
  store i32 %new, ptr %at_i
  br i1 %is_last, label %end, label %word
end:
  ret void
}

; `form` holds the number of values, at least one, and the size and start of their range. They are
; int64s or, if the size is 0, float32s in [0, 1).
define i64 @rlkit_draw(ptr %engine, ptr %target, ptr %form) nounwind {
start:
  %parts = load [3 x i64], ptr %form
  %count = extractvalue [3 x i64] %parts, 0
  %size = extractvalue [3 x i64] %parts, 1
  %first = extractvalue [3 x i64] %parts, 2
  %range = trunc i64 %size to i32
  %is_float = icmp eq i32 %range, 0
  %at_left = getelementptr %Engine, ptr %engine, i32 0, i32 1
  %at_next = getelementptr %Engine, ptr %engine, i32 0, i32 3
  %words = getelementptr %Engine, ptr %engine, i32 0, i32 4
  %left_before = load i32, ptr %at_left
  %next_before = load i32, ptr %at_next
  br label %test
test:
  %done = phi i64 [0, %start], [%number, %stored]
  %had = phi i32 [%left_before, %start], [%left, %stored]
  %upcoming = phi i32 [%next_before, %start], [%next, %stored]
  %fewer = sub i32 %had, 1
  %is_spent = icmp eq i32 %fewer, 0
  br i1 %is_spent, label %refill, label %temper
refill:
  call void @twist(ptr %words)
  br label %temper
temper:
  %left = phi i32 [%fewer, %test], [624, %refill]
  %index = phi i32 [%upcoming, %test], [0, %refill]
  %next = add i32 %index, 1
  %at = getelementptr i32, ptr %words, i32 %index
  %y0 = load i32, ptr %at
  %s1 = lshr i32 %y0, 11
  %y1 = xor i32 %y0, %s1
  %s2 = shl i32 %y1, 7
  %m2 = and i32 %s2, -1658038656
  %y2 = xor i32 %y1, %m2
  %s3 = shl i32 %y2, 15
  %m3 = and i32 %s3, -272236544
  %y3 = xor i32 %y2, %m3
  %s4 = lshr i32 %y3, 18
  %bits = xor i32 %y3, %s4
  br i1 %is_float, label %float, label %integer
float:
  %digits = and i32 %bits, 16777215
  %whole = sitofp i32 %digits to float
  %fraction = fmul float %whole, 0x3E70000000000000
  %float_cell = getelementptr float, ptr %target, i64 %done
  store float %fraction, ptr %float_cell
  br label %stored
integer:
  %rest = urem i32 %bits, %range
  %wide = zext i32 %rest to i64
  %value = add i64 %wide, %first
  %integer_cell = getelementptr i64, ptr %target, i64 %done
  store i64 %value, ptr %integer_cell
  br label %stored
stored:
  %number = add i64 %done, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %test, label %end
end:
  store i32 %left, ptr %at_left
  store i32 %next, ptr %at_next
  ret i64 0
}
"""


def add_numpy_draw(
    table: Table, rng: np.random.Generator, kind: Literal["uniform", "normal"], target: np.ndarray
) -> None:
    """Fill contiguous float32s or float64s, as `rng.random` or `rng.standard_normal` does."""
    table.keep(rng)
    fill = _numpy_function(f"random_standard_{kind}_fill{'_f' * (target.dtype == np.float32)}")
    bits = rng.bit_generator.ctypes.bit_generator.value
    table.evaluate(np.zeros((), np.int64), fill, bits, target.size, table.data(target))


@functools.cache
def _numpy_function(name: str) -> int:
    """The address of a function of NumPy's C API for random numbers."""
    library = ctypes.CDLL(np.random._generator.__file__)
    return function_address(library[name])


def add_torch_draw(table: Table, draw: Callable[..., object], generator: Generator | None) -> None:
    """`draw(generator=generator)`: natively if it is a plain `uniform_` or `random_`."""
    form = _form(draw) if generator is not None and generator.device.type == "cpu" else None
    if form is None or generator is None or (offset := _engine_offset()) is None:
        table.call(partial(draw, generator=generator))
    else:
        _add_natively(table, generator, offset, *form)


def fill_of(draw: Callable[..., object]) -> tuple[Tensor, str, tuple[Any, ...]] | None:
    """If a draw calls a method of a tensor: that tensor, the method's name and its arguments."""
    if not isinstance(draw, partial) or draw.keywords:
        return None
    target = getattr(draw.func, "__self__", None)
    return (target, draw.func.__name__, draw.args) if isinstance(target, Tensor) else None


def _form(draw: Callable[..., object]) -> tuple[Tensor, int, int] | None:
    """The tensor that a draw fills, and the size and start of its range as native code takes it."""
    if (fill := fill_of(draw)) is None:
        return None
    target, name, args = fill
    if not (target.is_cpu and target.is_contiguous() and target.numel()):
        return None
    if (name, target.dtype) == ("uniform_", torch.float32) and args in ((), (0, 1)):
        return target, 0, 0
    if (name, target.dtype) == ("random_", torch.int64) and args and None not in args:
        low, high = (0, *args)[-2:]
        return (target, high - low, low) if high - low < _LARGEST_RANGE else None
    return None


def _add_natively(
    table: Table, generator: Generator, offset: int, target: Tensor, size: int, start: int
) -> None:
    table.keep((generator, target))
    form = table.data(np.array([target.numel(), size, start], np.int64))
    table.add(_draw_function(), generator._cdata + offset, target.data_ptr(), form)  # type: ignore[attr-defined]


@functools.cache
def _draw_function() -> int:
    return compiler().load(_SOURCE, ["rlkit_draw"], {})["rlkit_draw"]


@functools.cache
def _engine_offset() -> int | None:
    """Where a generator keeps its state, if native draws from it are those of this PyTorch.

    That structure is private, so it is found in a sample, and then tried beside PyTorch itself.
    """
    seed = 0x1234_5678_9ABC_DEF1
    ours, theirs = (Generator().manual_seed(seed) for _ in range(2))
    memory = ctypes.string_at(ours._cdata, 512)  # type: ignore[attr-defined]
    offset = memory.find(np.int64(seed).tobytes())
    words = np.frombuffer(memory, np.uint32)[max(offset, 0) // 4 :]
    if offset < 0 or words[[2, 4, 5]].tolist() != [1, 0, seed % 2**32]:
        return None
    floats, integers = torch.empty(700, dtype=torch.float32), torch.empty(9, dtype=torch.int64)
    table = Table()
    _add_natively(table, ours, offset, floats, 0, 0)
    _add_natively(table, ours, offset, integers, _LARGEST_RANGE - 1, -3)
    table.runner()()
    agrees = (
        torch.equal(floats, floats.clone().uniform_(generator=theirs))
        and torch.equal(
            integers, integers.clone().random_(-3, _LARGEST_RANGE - 4, generator=theirs)
        )
        and torch.equal(ours.get_state(), theirs.get_state())
    )
    return offset if agrees else None
