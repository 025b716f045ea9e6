"""A table of operations on arrays with a row for each env, and the kernel that runs it.

A line holds an operation, the address of flags that say to which envs it applies, the size of an
env's row, and addresses or numbers. They come from NumPy when the table is made.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher

from rlkit.capture.table import Table
from rlkit.data.buffers.copying import at, clear, copy
from rlkit.data.buffers.kernels import FIELDS, HEAD, START, advance_ring
from rlkit.data.jit import address_of, kernel, light_kernel

# What a run returns. After a doubt, nothing has been counted or stored.
GOES_ON, SOME_DONE, DOUBT = range(3)

_ENDS, _COUNT, _LOCATE, _ADVANCE, _COPY, _FINITE, _CATEGORY, _MASK, _ALLOWS, _DOUBT = range(10)
_TAKE, _NUMBER = range(10, 12)
_WIDTH = 8
# A dtype's kind in a table is its position here.
_NUMBERS = [np.dtype(name) for name in ("f4", "f8", "i8", "i4", "i1", "u1", "bool")]
_INT64 = _NUMBERS.index(np.dtype("i8"))


class NativeTable:
    """Lines, and the arrays that they point to, which must be contiguous.

    Each method appends a line for the envs that `where` marks when the line is run.
    """

    def __init__(self, *parts: "NativeTable") -> None:
        self._lines: list[list[int]] = [line for part in parts for line in part._lines]
        self._held: list[object] = [*parts]

    def runner(self, num_envs: int) -> Callable[[], int]:
        """A function that runs the lines, and keeps their arrays alive."""
        words = self._words(num_envs)
        # The one compiled version is called in less than half the time that choosing it takes.
        run = partial(cast(Dispatcher, _run).compile((types.int64,)), words.ctypes.data)
        vars(run)["held"] = self, words
        return run

    def add_to(self, table: Table, num_envs: int, outcome: np.ndarray | None = None) -> None:
        """A row that runs the lines. It keeps `outcome` in a cell, or stops unless `GOES_ON`."""
        table.keep(self)
        call = address_of(_run), table.data(self._words(num_envs))
        if outcome is None:
            table.add(*call, expected=GOES_ON)
        else:
            table.evaluate(outcome, *call)

    def _words(self, num_envs: int) -> np.ndarray:
        """The lines, and after them room to list the envs."""
        head = [num_envs, len(self._lines), *chain(*self._lines)]
        words = np.zeros(len(head) + num_envs, np.int64)
        words[: len(head)] = head
        return words

    def _add(self, operation: int, where: np.ndarray, *operands: np.ndarray | int) -> None:
        self._held += (where, *operands)
        line = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in (where, *operands)]
        self._lines.append([operation, *line, *[0] * (_WIDTH - 1 - len(line))])

    def _check(
        self, operation: int, where: np.ndarray, values: np.ndarray, *more: np.ndarray
    ) -> None:
        if values.dtype in _NUMBERS:
            kind = _NUMBERS.index(values.dtype)
            self._add(operation, where, values[:1].size, values, kind, *more)
        else:
            self.doubt(where)

    def doubt(self, where: np.ndarray) -> None:
        """Leave the checks to Python."""
        self._add(_DOUBT, where)

    def check_finite(self, where: np.ndarray, values: np.ndarray) -> None:
        if values.dtype.kind not in "biu":
            self._check(_FINITE, where, values)

    def check_category(
        self, where: np.ndarray, values: np.ndarray, start: np.ndarray, end: np.ndarray
    ) -> None:
        """Each value is a whole number from `start` to before `end`."""
        bounds = [np.full(values.shape[1:], bound, np.float64) for bound in (start, end)]
        self._check(_CATEGORY, where, values, *bounds)

    def read_mask(self, where: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        """Each value is 0 or 1, and goes into `mask`, which has as many flags."""
        self._check(_MASK, where, values, mask)

    def check_allows(self, where: np.ndarray, options: np.ndarray) -> None:
        """One of `options`, a slice of a mask's flags, is set."""
        self._add(_ALLOWS, where, options.shape[1], options, options.strides[0])

    def find_ends(self, where: np.ndarray, *flags: np.ndarray) -> None:
        """From `terminated`, `truncated` and `goes_on`, fill in `done` and `live` for all envs.

        An env is live if its episode is not done, or if it goes on all the same.
        """
        self._add(_ENDS, where, 1, *flags)

    def count(
        self, where: np.ndarray, score: np.ndarray, returns: np.ndarray, lens: np.ndarray
    ) -> None:
        """Add the step to each open episode."""
        self._add(_COUNT, where, score[:1].size, score, returns, lens)

    def locate(
        self, where: np.ndarray, rings: np.ndarray, ids: np.ndarray, slots: np.ndarray
    ) -> None:
        """Fill in the next slot of the ring `ids[env]`, and doubt an id that is out of range."""
        self._add(_LOCATE, where, len(rings), rings, ids, slots)

    def copy(
        self, where: np.ndarray, target: np.ndarray, rows: np.ndarray, source: np.ndarray | None
    ) -> None:
        """`target[rows[env]] = source[env]` for one dtype and shape. With no source, zeros."""
        self._add(_COPY, where, target[:1].nbytes, target, rows, 0 if source is None else source)

    def take(
        self, where: np.ndarray, target: np.ndarray, rows: np.ndarray, address: np.ndarray
    ) -> None:
        """`target[env] = source[rows[env]]`, for the source whose `address` a cell holds then."""
        self._add(_TAKE, where, target[:1].nbytes, target, rows, address)

    def number(self, where: np.ndarray, numbers: np.ndarray, count: np.ndarray) -> None:
        """Give each env the next number that the cell `count` has."""
        self._add(_NUMBER, where, 1, numbers, count)

    def advance(
        self,
        where: np.ndarray,
        rings: np.ndarray,
        ids: np.ndarray,
        returns: np.ndarray,
        rew: np.ndarray,
        done: np.ndarray,
    ) -> None:
        """Move each ring that `locate` has accepted past the transition at its head."""
        self._add(_ADVANCE, where, rew[:1].size, rings, ids, returns, rew, done)


@light_kernel
def _run(table: int) -> int:
    """Run the lines in order, up to a check that fails. `NativeTable` explains their operands."""
    outcome, num_envs, count = GOES_ON, at(table, np.int64)[0], at(table, np.int64)[1]
    # The envs that the flags at the address `listed` mark. Most lines have those of the one before.
    listing = table + 8 * (2 + _WIDTH * count)
    envs, marked, listed = at(listing, np.int64), 0, 0
    for number in range(count):
        line = at(table + 8 * (2 + _WIDTH * number), np.int64)
        operation, where, size = line[0], at(line[1], np.uint8), line[2]
        a, b, c, d = line[3], line[4], line[5], line[6]
        if operation == _ENDS:
            outcome, listed = max(outcome, _find_ends(line[1], num_envs, a, b, c, d, line[7])), 0
            continue
        if operation == _FINITE and _all_finite(a, b, size * num_envs):
            continue
        if operation == _CATEGORY and size == 1 and b == _INT64 and _all_within(a, num_envs, c, d):
            continue
        if line[1] != listed:
            marked, listed = 0, line[1]
            for env in range(num_envs):
                envs[marked] = env
                marked += where[env] != 0
        if operation == _COPY and not c:
            for n in range(marked):
                clear(a + size * at(b, np.int64)[envs[n]], size)
        elif operation == _COPY:
            _copy_rows(listing, marked, size, a, b, c, False)
        elif operation == _TAKE:
            _copy_rows(listing, marked, size, a, b, at(c, np.int64)[0], True)
        elif operation == _NUMBER:
            for n in range(marked):
                at(a, np.int64)[envs[n]] = at(b, np.int64)[0] + n
            at(b, np.int64)[0] += marked
        elif operation == _COUNT:
            for n in range(marked):
                env = envs[n]
                if size == 1:
                    at(b, np.float64)[env] += at(a, np.float64)[env]
                else:
                    for k in range(env * size, env * size + size):
                        at(b, np.float64)[k] += at(a, np.float64)[k]
                at(c, np.int64)[env] += 1
        elif operation == _LOCATE:
            for n in range(marked):
                ring = at(b, np.int64)[envs[n]]
                if ring < 0 or ring >= size:
                    return DOUBT
                cursors = at(a + 8 * FIELDS * ring, np.int64)
                at(c, np.int64)[envs[n]] = cursors[START] + cursors[HEAD]
        elif operation == _ADVANCE:
            for n in range(marked):
                env = envs[n]
                ring, is_done = at(b, np.int64)[env], at(line[7], np.uint8)[env] != 0
                cursors = at(a + 8 * FIELDS * ring, np.int64)
                returns = at(c + 8 * size * ring, np.float64)
                rew = at(d + 8 * size * env, np.float64)
                if size == 1:  # A known width needs no loop.
                    advance_ring(cursors, is_done, rew, returns, 1)
                else:
                    advance_ring(cursors, is_done, rew, returns, size)
        else:
            for n in range(marked):
                if not _passes(operation, envs[n], size, a, b, c, d):
                    return DOUBT
    return outcome


@light_kernel
def _find_ends(
    where: int, num_envs: int, terminated: int, truncated: int, goes_on: int, done: int, live: int
) -> int:
    some_done = False
    for env in range(num_envs):
        moved = at(where, np.uint8)[env] != 0
        ended = (at(terminated, np.uint8)[env] | at(truncated, np.uint8)[env]) != 0
        at(done, np.uint8)[env] = moved & ended
        at(live, np.uint8)[env] = moved & ((at(goes_on, np.uint8)[env] != 0) | (not ended))
        some_done |= moved & ended
    return SOME_DONE if some_done else GOES_ON


@light_kernel
def _all_finite(address: int, kind: int, count: int) -> bool:
    """For all envs at once, which is vectorised. Those that a line leaves out may fail it."""
    sound = True
    if kind == 0:
        for k in range(count):
            sound &= np.isfinite(at(address, np.float32)[k])
    else:
        for k in range(count):
            sound &= np.isfinite(at(address, np.float64)[k])
    return sound


@light_kernel
def _all_within(address: int, count: int, start: int, end: int) -> bool:
    """Likewise for int64s that share their bounds."""
    sound, low, high = True, int(at(start, np.float64)[0]), int(at(end, np.float64)[0])
    for k in range(count):
        sound &= (low <= at(address, np.int64)[k]) & (at(address, np.int64)[k] < high)
    return sound


@light_kernel
def _copy_rows(
    envs: int, count: int, size: int, target: int, rows: int, source: int, takes: bool
) -> None:
    # The commonest sizes get loops of their own, in which a row is one move.
    if size == 1:
        _copy_each(envs, count, 1, target, rows, source, takes)
    elif size == 4:
        _copy_each(envs, count, 4, target, rows, source, takes)
    elif size == 8:
        _copy_each(envs, count, 8, target, rows, source, takes)
    elif size == 16:
        _copy_each(envs, count, 16, target, rows, source, takes)
    else:
        _copy_each(envs, count, size, target, rows, source, takes)


@partial(kernel, _nrt=False, forceinline=True)
def _copy_each(
    envs: int, count: int, size: int, target: int, rows: int, source: int, takes: bool
) -> None:
    for n in range(count):
        env = at(envs, np.int64)[n]
        row = at(rows, np.int64)[env]
        copy(target + size * (env if takes else row), source + size * (row if takes else env), size)


@light_kernel
def _passes(operation: int, env: int, size: int, a: int, b: int, c: int, d: int) -> bool:
    first, sound = env * size, operation not in (_ALLOWS, _DOUBT)
    if operation == _FINITE:
        sound = _all_finite(a + first * (8 if b else 4), b, size)
    elif operation == _ALLOWS:
        for k in range(size):
            sound |= at(a, np.uint8)[env * b + k] != 0
    else:
        for k in range(size):
            value = _number(a, b, first + k)
            if operation == _MASK:
                at(c, np.uint8)[first + k] = value == 1
                sound &= value == 0 or value == 1
            else:
                sound &= at(c, np.float64)[k] <= value < at(d, np.float64)[k]
                sound &= value == np.floor(value)
    return sound


@light_kernel
def _number(address: int, kind: int, position: int) -> float:
    if kind == 0:
        return np.float64(at(address, np.float32)[position])
    if kind == 1:
        return np.float64(at(address, np.float64)[position])
    if kind == 2:
        return np.float64(at(address, np.int64)[position])
    if kind == 3:
        return np.float64(at(address, np.int32)[position])
    if kind == 4:
        return np.float64(at(address, np.int8)[position])
    return np.float64(at(address, np.uint8)[position])
