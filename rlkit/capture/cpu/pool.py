"""The threads that help the calling one through a stage of kernels.

A stage is a list of tasks, each a range of one kernel's parts. A thread takes the tasks of its own
share first, so that rows stay in one core's cache from stage to stage, and then any that are left.
The caller therefore never waits for a helper that has not begun. Helpers run no Python, and the
caller keeps the GIL, so neither a fork nor another step can come in the middle of a stage.

PyTorch's own threads spin for milliseconds after each operation. A step that calls on them gives
them its stages too, so that two sets of threads do not fight for the cores.
"""

import ctypes
import functools
import os
import threading
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rlkit.capture.cpu.compiler import compiler
from rlkit.capture.cpu.processor import host
from rlkit.capture.cpu.runtime import function_address, python_function
from rlkit.capture.settings import torch_threads
from rlkit.capture.table import MakeError, Table

MAX_THREADS = 64
SPIN_SECONDS = 200e-6
"""How long a thread looks for work before it sleeps. Waking it takes a good part of that."""

_SHARES = 1 << 16
_PAUSES = {
    "x86_64": ("llvm.x86.sse2.pause", "", ""),
    "aarch64": ("llvm.aarch64.hint", "i32", "i32 1"),
    "arm64": ("llvm.aarch64.hint", "i32", "i32 1"),
}

_SOURCE = """
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare void @DECLARE_PAUSE
declare i32 @GIVE_WAY()

; The fields of `_Control`. Seat 0 is the caller's.
%Seat = type {ptr, i64, [14 x i64]} ; a lock, and whether the thread sleeps on it
%Control = type {i64, i64, [14 x i64], [MAX_THREADS x %Seat]}
@control = internal global %Control zeroinitializer, align 128
; From bit 17 on, the number of the stage. In bit 16, whether helpers may enter it. Below that,
; how many are inside.
@state = internal global i64 0, align 128
@stage = internal global ptr null
@failed = internal global i64 0
@float_mode = internal global [128 x i8] zeroinitializer, align 128
; A stage is a count and then the tasks. The number of the last stage in which a task was taken has
; a cache line of its own. The rest is a `Task`.
%Task = type {[8 x i64], {ptr, ptr, i64, i64, i64}, [3 x i64]}

define ptr @rlkit_pool_control() nounwind {
  ret ptr @control
}

; Waits a while for `state & mask` to be `value`, or with `equal` false not to be. Says if it is.
define internal i1 @spin(i64 %mask, i64 %value, i1 %equal, i64 %spins) nounwind {
start:
  br label %look
look:
  %count = phi i64 [0, %start], [%more, %pause]
  %state = load atomic i64, ptr @state seq_cst, align 8
  %part = and i64 %state, %mask
  %same = icmp eq i64 %part, %value
  %done = icmp eq i1 %same, %equal
  %tired = icmp uge i64 %count, %spins
  %stop = or i1 %done, %tired
  br i1 %stop, label %end, label %pause
pause:
  call void @CALL_PAUSE
  %more = add i64 %count, 1
  br label %look
end:
  ret i1 %done
}

define void @rlkit_pool_idle(i64 %spins) nounwind {
  call i1 @spin(i64 0, i64 1, i1 true, i64 %spins)
  ret void
}

; Sleeps, unless that has come about by now. Whoever clears another's `asleep` releases its lock.
define internal void @doze(i64 %number, i64 %mask, i64 %value, i1 %equal) nounwind {
  %seat = getelementptr %Control, ptr @control, i64 0, i32 3, i64 %number
  %asleep = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %done = call i1 @spin(i64 %mask, i64 %value, i1 %equal, i64 0)
  br i1 %done, label %cancel, label %block
cancel:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %woken = icmp eq i64 %was, 0
  br i1 %woken, label %block, label %end
block:
  %lock = load ptr, ptr %seat
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %end
end:
  ret void
}

define internal void @wake(i64 %number) nounwind {
  %seat = getelementptr %Control, ptr @control, i64 0, i32 3, i64 %number
  %asleep = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %awake = icmp eq i64 %was, 0
  br i1 %awake, label %end, label %release
release:
  %lock = load ptr, ptr %seat
  call void @PyThread_release_lock(ptr %lock)
  br label %end
end:
  ret void
}

; Runs the free tasks of a thread's own share in order, and then the others from the last on.
define internal void @work(i64 %number, i64 %epoch) nounwind {
start:
  %stage = load ptr, ptr @stage
  %threads = load i64, ptr @control
  %count = load i64, ptr %stage
  %turns = shl i64 %count, 1
  br label %look
look:
  %turn = phi i64 [0, %start], [%following, %next]
  %following = add i64 %turn, 1
  %stealing = icmp uge i64 %turn, %count
  %backward = sub i64 %turns, %turn
  %index = select i1 %stealing, i64 %backward, i64 %following
  %taken = getelementptr %Task, ptr %stage, i64 %index
  %fields = getelementptr %Task, ptr %taken, i64 0, i32 1
  %task = load {ptr, ptr, i64, i64, i64}, ptr %fields
  %share = extractvalue {ptr, ptr, i64, i64, i64} %task, 4
  %scaled = mul i64 %share, %threads
  %owner = udiv i64 %scaled, SHARES
  %own = icmp eq i64 %owner, %number
  %wanted = xor i1 %own, %stealing
  br i1 %wanted, label %peek, label %next
peek:
  %last = load atomic i64, ptr %taken monotonic, align 8
  %gone = icmp eq i64 %last, %epoch
  br i1 %gone, label %next, label %take
take:
  %was = atomicrmw xchg ptr %taken, i64 %epoch monotonic
  %lost = icmp eq i64 %was, %epoch
  br i1 %lost, label %next, label %run
run:
  %code = extractvalue {ptr, ptr, i64, i64, i64} %task, 0
  %pointers = extractvalue {ptr, ptr, i64, i64, i64} %task, 1
  %first = extractvalue {ptr, ptr, i64, i64, i64} %task, 2
  %stop = extractvalue {ptr, ptr, i64, i64, i64} %task, 3
  %status = call i64 %code(ptr %pointers, i64 %first, i64 %stop)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %next, label %fail
fail:
  store atomic i64 1, ptr @failed monotonic, align 8
  br label %next
next:
  %more = icmp ult i64 %following, %turns
  br i1 %more, label %look, label %end
end:
  ret void
}

; The life of a helper. One that a stage does not need goes to sleep at once. One that waits offers
; its core to others 32 times, since the caller may be among them.
define void @rlkit_pool_help(i64 %number) nounwind {
start:
  %setting = getelementptr %Control, ptr @control, i64 0, i32 1
  %all_spins = load i64, ptr %setting
  %spins = udiv i64 %all_spins, 32
  br label %look
look:
  %state = load atomic i64, ptr @state seq_cst, align 8
  %epoch = and i64 %state, -131072
  %threads = load atomic i64, ptr @control monotonic, align 8
  %needed = icmp ult i64 %number, %threads
  br i1 %needed, label %knock, label %rest
knock:
  %door = and i64 %state, 65536
  %open = icmp ne i64 %door, 0
  br i1 %open, label %enter, label %wait
enter:
  %joined = add i64 %state, 1
  %outcome = cmpxchg ptr @state, i64 %state, i64 %joined seq_cst seq_cst
  %inside = extractvalue {i64, i1} %outcome, 1
  br i1 %inside, label %run, label %look
run:
  call i32 @fesetenv(ptr @float_mode)
  call void @work(i64 %number, i64 %epoch)
  %before = atomicrmw sub ptr @state, i64 1 seq_cst
  %left = and i64 %before, 131071
  %awaited = icmp eq i64 %left, 1
  br i1 %awaited, label %last, label %wait
last:
  call void @wake(i64 0)
  br label %wait
wait:
  %offers = phi i64 [0, %knock], [0, %run], [0, %last], [%offered, %offer]
  %news = call i1 @spin(i64 -131072, i64 %epoch, i1 false, i64 %spins)
  br i1 %news, label %look, label %offer
offer:
  call i32 @GIVE_WAY()
  %offered = add i64 %offers, 1
  %patient = icmp ult i64 %offered, 32
  br i1 %patient, label %wait, label %rest
rest:
  call void @doze(i64 %number, i64 -131072, i64 %epoch, i1 false)
  br label %look
}

; What one of PyTorch's threads does in a stage.
define internal void @visit(i64 %number, i64 %stop, i64 %epoch) nounwind {
  %own_mode = alloca [128 x i8], align 16
  call i32 @fegetenv(ptr %own_mode)
  call i32 @fesetenv(ptr @float_mode)
  call void @work(i64 %number, i64 %epoch)
  call i32 @fesetenv(ptr %own_mode)
  ret void
}

; Runs `shared`, or on one thread `whole`, which has a task for each kernel. Returns 1 if one fails.
; The other threads are the helpers, or those of `torch_parallel_for` if that is given.
define i64 @rlkit_pool_run(ptr %shared, ptr %whole, ptr %parallel_for) nounwind {
start:
  %threads = load i64, ptr @control
  %alone = icmp eq i64 %threads, 1
  %stage = select i1 %alone, ptr %whole, ptr %shared
  store ptr %stage, ptr @stage
  store atomic i64 0, ptr @failed monotonic, align 8
  %before = load atomic i64, ptr @state monotonic, align 8
  %epoch = add i64 %before, 131072
  br i1 %alone, label %serial, label %choose
serial:
  store atomic i64 %epoch, ptr @state monotonic, align 8
  call void @work(i64 0, i64 %epoch)
  br label %end
choose:
  call i32 @fegetenv(ptr @float_mode) ; or `torch.set_flush_denormal` would hold for some tasks only
  %ours = icmp eq ptr %parallel_for, null
  br i1 %ours, label %open, label %borrow
borrow:
  store atomic i64 %epoch, ptr @state monotonic, align 8
  call i32 %parallel_for(i64 0, i64 %threads, i64 1, ptr @visit, i64 %epoch)
  br label %end
open:
  %opened = or i64 %epoch, 65536
  store atomic i64 %opened, ptr @state seq_cst, align 8
  br label %call
call:
  %number = phi i64 [1, %open], [%following, %call]
  call void @wake(i64 %number)
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %call, label %close
close:
  call void @work(i64 0, i64 %epoch)
  atomicrmw sub ptr @state, i64 65536 seq_cst
  %setting = getelementptr %Control, ptr @control, i64 0, i32 1
  %spins = load i64, ptr %setting
  br label %wait
wait:
  %empty = call i1 @spin(i64 65535, i64 0, i1 true, i64 %spins)
  br i1 %empty, label %end, label %rest
rest:
  call void @doze(i64 0, i64 65535, i64 0, i1 true)
  br label %wait
end:
  %failed = load atomic i64, ptr @failed monotonic, align 8
  ret i64 %failed
}
""".replace("MAX_THREADS", str(MAX_THREADS)).replace("SHARES", str(_SHARES))


class Task(NamedTuple):
    """A call of a kernel for its parts from `first` up to `stop`."""

    code: int
    pointers: int
    first: int
    stop: int
    share: float = 0
    """In [0, 1). Each thread owns an equal stretch of that."""


class _Seat(ctypes.Structure):
    _fields_ = (("lock", ctypes.c_void_p), ("asleep", ctypes.c_int64), ("_", ctypes.c_int64 * 14))


class _Control(ctypes.Structure):
    """What Python and native code both use. Each seat has cache lines of its own."""

    _fields_ = (
        ("threads", ctypes.c_int64),
        ("spins", ctypes.c_int64),
        ("_gap", ctypes.c_int64 * 14),
        ("seats", _Seat * MAX_THREADS),
    )


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(python_function("PyThread_allocate_lock"))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    python_function("PyThread_acquire_lock")
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    python_function("PyThread_start_new_thread")
)


class ThreadPool:
    """The helpers of this process. Each starts when a step first needs it."""

    def __init__(self) -> None:
        pause, kind, value = _PAUSES.get(host().triple.split("-")[0], ("llvm.donothing", "", ""))
        source = _SOURCE.replace("DECLARE_PAUSE", f"{pause}({kind})")
        source = source.replace("CALL_PAUSE", f"{pause}({value})")
        source = source.replace("GIVE_WAY", "SwitchToThread" if os.name == "nt" else "sched_yield")
        names = [f"rlkit_pool_{name}" for name in ("control", "idle", "help", "run")]
        locks = ("PyThread_acquire_lock", "PyThread_release_lock")
        found = compiler().load(source, names, {name: python_function(name) for name in locks})
        control, idle, self._help, self._run = found.values()
        self._control = _Control.from_address(ctypes.PYFUNCTYPE(ctypes.c_void_p)(control)())
        self._control.spins = _spins_in(SPIN_SECONDS, idle)
        self._begin()
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        """With no helpers, which is also how a forked child finds itself."""
        self._control.threads, self._seats = 1, 0
        self._starting = threading.Lock()
        ctypes.memset(self._control.seats, 0, ctypes.sizeof(self._control.seats))

    @property
    def threads(self) -> int:
        """How many the latest step has used."""
        return int(self._control.threads)

    def use(self, threads: int) -> None:
        """Run the coming stages on so many threads, or on as many as the system allows."""
        threads = min(threads, MAX_THREADS)
        if threads > 1 and threads > self._seats:
            with self._starting:
                while self._seats < threads and self._fill_seat(self._seats):
                    self._seats += 1
            threads = max(1, min(threads, self._seats))
        self._control.threads = threads

    def add_use_of_one(self, table: Table) -> None:
        """A row that does `use(1)`."""
        memory = memoryview(self._control)
        table.assign(np.frombuffer(memory, np.int64, 1, _Control.threads.offset), 1)

    def _fill_seat(self, number: int) -> bool:
        seat = self._control.seats[number]
        if not seat.lock:
            seat.lock = _new_lock()
            if not (seat.lock and _acquire(seat.lock, 1)):
                return False
        return number == 0 or _start_thread(self._help, number) != -1

    def add_stage(
        self, table: Table, shared: Sequence[Task], whole: Sequence[Task], error: MakeError
    ) -> None:
        """A row that runs the tasks `shared`, or on one thread `whole`, which do the same work."""
        table.add(self._run, _stage(table, shared), _stage(table, whole), error=error)

    def stage_for_torch(
        self, table: Table, shared: Sequence[Task], whole: Sequence[Task], error: MakeError
    ) -> Callable[[int], None]:
        """A function that runs a stage on so many of PyTorch's threads, while `table` lives."""
        run = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(self._run)
        arguments = _stage(table, shared), _stage(table, whole), _torch_parallel_for()

        def on_threads(count: int) -> None:
            with torch_threads(count):
                self._control.threads = min(count, MAX_THREADS)
                if run(*arguments):
                    raise error()

        return on_threads


thread_pool = functools.cache(ThreadPool)


@functools.cache
def _torch_parallel_for() -> int:
    """Of PyTorch's stable C interface."""
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return function_address(library.torch_parallel_for)


def _stage(table: Table, tasks: Sequence[Task]) -> int:
    memory = np.zeros(16 * (len(tasks) + 2), np.uint64)
    words = memory[-memory.ctypes.data % 128 // 8 :][: 16 * (len(tasks) + 1)].reshape(-1, 16)
    words[0, 0] = len(tasks)
    words[1:, 8:13] = [task._replace(share=int(task.share * _SHARES)) for task in tasks]
    return table.data(words)


def _spins_in(seconds: float, idle: int) -> int:
    """One turn of a waiting loop takes between 1 and 150 cycles, by the processor."""
    spin, turns = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(idle), 5000
    return int(turns * seconds / min(timeit.repeat(lambda: spin(turns), number=1, repeat=3)))
