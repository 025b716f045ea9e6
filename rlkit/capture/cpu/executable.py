"""A step's statements as a table of native kernels, over memory that is allocated once."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rlkit.capture.cpu.choice import ThreadChoice
from rlkit.capture.cpu.compiler import compiler
from rlkit.capture.cpu.emitter import Emitter, Kernel
from rlkit.capture.cpu.groups import Group, grouped
from rlkit.capture.cpu.loops import write_group, write_loop
from rlkit.capture.cpu.pool import Task, thread_pool
from rlkit.capture.cpu.processor import Processor
from rlkit.capture.cpu.products import write_product
from rlkit.capture.cpu.shares import Share, shares_of
from rlkit.capture.cpu.stages import Stage, cycles, in_stages, task_bounds, useful_threads
from rlkit.capture.ir.expr import Buffer
from rlkit.capture.ir.graph import Call, Loop, Product, Statement
from rlkit.capture.lower.calls import bind_call, describe
from rlkit.capture.table import Table
from rlkit.capture.trace.recording import Replay

ALIGNMENT = 64


def _place(
    stages: list[Stage], kernels: list[Kernel], shares: Mapping[int, Share]
) -> tuple[dict[Buffer, int], int]:
    """Offsets of the scratch buffers in one block. Memory is reused at once, while in cache.

    It is reused by the same half of the threads, since another core would have to fetch it.
    """
    halves = {number: (start < 0.45, end > 0.55) for number, (start, end) in shares.items()}
    used = [
        {buffer: halves.get(n) for n in stage.numbers for buffer, _ in kernels[n].pointers}
        for stage in stages
    ]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[object, list[int]] = defaultdict(list)
    end = 0
    for number, buffers in enumerate(used):
        # One spare line each keeps equal blocks from competing for the same cache sets.
        sizes = {
            buffer: (buffer.size * buffer.dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
            for buffer in buffers
            if buffer.address is None
        }
        for buffer, size in sizes.items():
            if buffer not in offsets:
                fitting = free[size, buffers[buffer]]
                offsets[buffer] = fitting.pop() if fitting else end
                end = max(end, offsets[buffer] + size)
        for buffer, size in sizes.items():
            if last_use[buffer] == number:
                free[size, buffers[buffer]].append(offsets[buffer])
    return offsets, end


def _index_error() -> IndexError:
    return IndexError(
        "A captured step met an index out of range or an integer division by zero. "
        "Run with capture=False to see where."
    )


def kernel_of(work: Statement | Group, processor: Processor, shared: bool) -> Kernel:
    """With `shared`, in parts that threads can take, if it has any."""
    if isinstance(work, Call):  # no code, but it keeps its buffers in use
        used = (*work.reads(), *work.writes())
        return Kernel("", frozenset(), [(load.buffer, 0) for load in used if load.buffer])
    code = Emitter(processor)
    if isinstance(work, Product):
        write_product(code, work, shared)
    elif isinstance(work, Group):
        write_group(code, work, shared)
    else:
        write_loop(code, work, shared)
    return code.finish()


def _cut(whole: Task, share: Share, cost: float) -> Iterator[Task]:
    """A kernel as tasks, which lie along its share."""
    (start, end), parts = share, whole.stop
    for first, stop in pairwise(task_bounds(parts, cost)):
        middle = start + (end - start) * (first + stop) / 2 / parts
        yield whole._replace(first=first, stop=stop, share=middle)


class Threads(NamedTuple):
    """How many a step may use.

    Attributes:
        setting: Gives the number that is asked for, at each run of a large step.
        native: Gives the most for kernels, where that setting is not 1.
        torch: PyTorch's, in large calls. It is fixed, since their rounding can depend on it.
    """

    setting: Callable[[], int]
    native: Callable[[], int]
    torch: int


class _Rows:
    """Adds a step's stages to its table."""

    def __init__(self, table: Table, threads: Threads, works: Sequence[Statement | Group]) -> None:
        self._table, self._threads = table, threads
        large = any(isinstance(work, Call) and work.large for work in works)
        self._uses_torch_threads = large and threads.torch > 1

    @contextmanager
    def on_threads(self, most: int) -> Iterator[None]:
        """Around the rows of a step that can keep so many busy."""
        if most == 1 or self._uses_torch_threads:
            yield
            return
        wanted = self._threads.native
        choice = ThreadChoice(lambda: min(wanted(), most), thread_pool().use)
        # One thread leaves nothing to choose, and so needs no Python.
        (is_alone := Table()).check(self._threads.setting, 1)
        thread_pool().add_use_of_one(alone := Table(is_alone))
        self._table.otherwise(alone, choice.before_run)
        yield
        self._table.otherwise(is_alone, choice.after_run)

    def add_call(self, call: Call, address: Callable[[Buffer], int]) -> None:
        bind = partial(bind_call, call, address)
        if call.large and self._uses_torch_threads:
            self._add_threaded(bind)
        else:
            self._table.call(bind(1))

    def add_stage(self, shared: Sequence[Task], whole: Sequence[Task]) -> None:
        if self._uses_torch_threads:
            run = thread_pool().stage_for_torch(self._table, shared, whole, _index_error)
            self._add_threaded(lambda count: partial(run, count))
        else:
            thread_pool().add_stage(self._table, shared, whole, _index_error)

    def _add_threaded(self, bind: Callable[[int], Callable[[], None]]) -> None:
        """PyTorch's threads do not survive a fork: a child that called on them would hang."""
        threaded, alone, process = bind(self._threads.torch), bind(1), os.getpid()
        self._table.call(lambda: threaded() if os.getpid() == process else alone())


def link(statements: list[Statement], processor: Processor, threads: Threads) -> Replay:
    """Compile the statements as kernels. Buffers that have an address must outlive the result."""
    works = grouped(statements)
    costs = list(map(cycles, works))
    stages = in_stages(works, costs)
    shares = shares_of([stage.numbers for stage in stages if stage.shared], works, costs)
    kernels = [kernel_of(work, processor, n in shares) for n, work in enumerate(works)]
    table, (offsets, size) = Table(), _place(stages, kernels, shares)
    base = -(-table.data(np.zeros(size + ALIGNMENT, np.uint8)) // ALIGNMENT) * ALIGNMENT

    def address(buffer: Buffer) -> int:
        return buffer.address or base + offsets.get(buffer, 0)

    native = {number: kernel for number, kernel in enumerate(kernels) if kernel.body}
    pointers = table.block(
        address(buffer) + offset * buffer.dtype.itemsize
        for kernel in native.values()
        for buffer, offset in kernel.pointers
    )
    wholes: dict[int, Task] = {}
    for number, code in zip(native, compiler().compile(list(native.values())), strict=True):
        wholes[number] = Task(code, pointers, 0, native[number].parts)
        pointers += 8 * len(native[number].pointers)

    rows = _Rows(table, threads, works)
    with rows.on_threads(useful_threads(costs)):
        for stage in stages:
            work = works[stage.numbers[0]]
            if isinstance(work, Call):
                rows.add_call(work, address)
                continue
            numbers = (
                sorted(stage.numbers, key=shares.__getitem__) if stage.shared else stage.numbers
            )
            tasks = [wholes[number] for number in numbers]
            if sum(task.stop for task in tasks) > 1:
                cut = [task for n in numbers for task in _cut(wholes[n], shares[n], costs[n])]
                rows.add_stage(cut, tasks)
            else:
                error = work.error if isinstance(work, Loop) else None
                table.add(*tasks[0][:4], error=error or _index_error)
    return Replay(table, describe(statements, len(native)))
