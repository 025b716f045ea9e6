"""Compiles kernels with the LLVM that numba ships, and replays a table of them in one call."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from rlkit.capture.emitter import Kernel
from rlkit.capture.expr import Buffer, Unsupported
from rlkit.capture.fusion import fuse
from rlkit.capture.graph import Loop, Statement
from rlkit.capture.loops import loop_kernel
from rlkit.capture.products import lay_out, product_kernel

ALIGNMENT = 64

# Each row of the table is a kernel and the address of its pointers. The result is the number,
# from 1, of the kernel that failed, or 0.
_REPLAY = """(ptr %table, i64 %count) nounwind {
start:
  br label %test
test:
  %done = phi i64 [0, %start], [%number, %run]
  %finished = icmp eq i64 %done, %count
  br i1 %finished, label %succeed, label %run
run:
  %row = getelementptr [2 x ptr], ptr %table, i64 %done
  %kernel = load ptr, ptr %row
  %cell = getelementptr ptr, ptr %row, i64 1
  %pointers = load ptr, ptr %cell
  %status = call i32 %kernel(ptr %pointers)
  %number = add i64 %done, 1
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %test, label %fail
succeed:
  ret i64 0
fail:
  ret i64 %number
}"""


def cache_folder() -> Path | None:
    """Where compiled kernels are kept between runs. An empty RLKIT_CACHE_DIR keeps none."""
    chosen = os.environ.get("RLKIT_CACHE_DIR")
    if chosen is not None:
        return Path(chosen) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlkit")


class _Compiler:
    """Holds every kernel of this process. Equal kernels, in any step, are compiled once."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        options = {"cpu": cpu, "features": features, "opt": 2, "codemodel": "jitdefault"}
        self.machine = target.create_target_machine(**options, jit=True)
        self.engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), target.create_target_machine(**options, jit=True)
        )
        self.host = f"{llvmlite.__version__} {target.triple} {cpu} {features}"
        self.addresses: dict[str, int] = {}
        self.load({"rlkit_replay": "define i64 @rlkit_replay" + _REPLAY})
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self.replay = prototype(self.addresses["rlkit_replay"])

    def compile(self, kernels: list[Kernel]) -> list[int]:
        names = ["k" + hashlib.sha256(kernel.body.encode()).hexdigest()[:32] for kernel in kernels]
        new = {n: k for n, k in zip(names, kernels, strict=True) if n not in self.addresses}
        declarations = sorted({line for kernel in new.values() for line in kernel.declarations})
        for symbol in re.findall(r"@(\w+)\(", "".join(declarations)):
            if not llvm.address_of_symbol(symbol):
                raise Unsupported(f"it needs `{symbol}`, which this system's C library lacks")
        if new:
            self.load({name: _define(name, kernel) for name, kernel in new.items()}, declarations)
        return [self.addresses[name] for name in names]

    def load(self, functions: dict[str, str], declarations: Iterable[str] = ()) -> None:
        source = "\n".join([*declarations, *functions.values()])
        key = hashlib.sha256((self.host + source).encode()).hexdigest()
        code = _cached(key, lambda: self.assemble(source))
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.addresses.update({name: self.engine.get_function_address(name) for name in functions})

    def assemble(self, source: str) -> bytes:
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(self.machine, llvm.PipelineTuningOptions(0)))
        code: bytes = self.machine.emit_object(module)
        return code


_compiler = functools.cache(_Compiler)


def _define(name: str, kernel: Kernel) -> str:
    """The kernel, and an entry that reads its pointers from an array."""
    count = len(kernel.pointers)
    reads = "".join(
        f"%c{n} = getelementptr ptr, ptr %pointers, i64 {n}\n%p{n} = load ptr, ptr %c{n}\n"
        for n in range(count)
    )
    args = ", ".join(f"ptr %p{n}" for n in range(count))
    return (
        f"define internal i32 @{name}.body{kernel.body}\n"
        f"define i32 @{name}(ptr %pointers) nounwind {{\n{reads}"
        f"%status = call i32 @{name}.body({args})\nret i32 %status\n}}"
    )


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """A cache that is missing, damaged or read-only costs time and nothing else."""
    folder = cache_folder()
    if folder is None:
        return make()
    with contextlib.suppress(OSError):
        stored = (folder / key).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = make()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, folder / key)
    return code


def _place(kernels: list[Kernel]) -> tuple[dict[Buffer, int], int]:
    """Offsets of the scratch buffers in one block. Memory is reused at once, while in cache."""
    last_use = {buffer: n for n, kernel in enumerate(kernels) for buffer, _ in kernel.pointers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for number, kernel in enumerate(kernels):
        # One spare line each keeps equal blocks from competing for the same cache sets.
        sizes = {
            buffer: (buffer.size * buffer.dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
            for buffer, _ in kernel.pointers
            if buffer.address is None
        }
        for buffer, size in sizes.items():
            if buffer not in offsets:
                offsets[buffer] = free[size].pop() if free[size] else end
                end = max(end, offsets[buffer] + size)
        for buffer, size in sizes.items():
            if last_use[buffer] == number:
                free[size].append(offsets[buffer])
    return offsets, end


class Executable:
    """Statements as native code. The memory of buffers with an address must outlive it."""

    def __init__(self, statements: list[Statement]) -> None:
        statements = lay_out(fuse(statements))
        kernels = [loop_kernel(s) if isinstance(s, Loop) else product_kernel(s) for s in statements]
        self._errors = [s.error if isinstance(s, Loop) else None for s in statements]
        offsets, size = _place(kernels)
        self._scratch = np.zeros(size + ALIGNMENT, np.uint8)
        base = -(-self._scratch.ctypes.data // ALIGNMENT) * ALIGNMENT
        pointers = [
            (buffer.address or base + offsets.get(buffer, 0)) + offset * buffer.dtype.itemsize
            for kernel in kernels
            for buffer, offset in kernel.pointers
        ]
        self._pointers = np.array(pointers, np.uint64)
        starts = np.cumsum([0, *(8 * len(kernel.pointers) for kernel in kernels)])[:-1]
        rows = zip(_compiler().compile(kernels), starts + self._pointers.ctypes.data, strict=True)
        self._table = np.array(list(rows), np.uint64)
        self._replay: Any = _compiler().replay
        self._args = ctypes.c_void_p(self._table.ctypes.data), ctypes.c_int64(len(kernels))

    def __len__(self) -> int:
        return len(self._table)

    def run(self) -> None:
        failed = self._replay(*self._args)
        if failed:
            error = self._errors[failed - 1]
            raise (
                error()
                if error
                else IndexError(
                    "A captured step met an index out of range or an integer division by zero. "
                    "Run with capture=False to see where."
                )
            )
