"""Compiles kernels with the LLVM that numba ships, and keeps the machine code between runs."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from rlkit.capture.emitter import Kernel
from rlkit.capture.expr import Unsupported

# Calls the function in each row of a table with the row's two arguments, until one does not return
# the row's last value. The result is the number of that row, from 1, or 0.
_RUN_TABLE = """define i64 @rlkit_run_table(ptr %table, i64 %count) nounwind {
start:
  br label %test
test:
  %done = phi i64 [0, %start], [%number, %run]
  %finished = icmp eq i64 %done, %count
  br i1 %finished, label %succeed, label %run
run:
  %cells = getelementptr {ptr, ptr, ptr, i64}, ptr %table, i64 %done
  %row = load {ptr, ptr, ptr, i64}, ptr %cells
  %function = extractvalue {ptr, ptr, ptr, i64} %row, 0
  %first = extractvalue {ptr, ptr, ptr, i64} %row, 1
  %second = extractvalue {ptr, ptr, ptr, i64} %row, 2
  %expected = extractvalue {ptr, ptr, ptr, i64} %row, 3
  %result = call i64 %function(ptr %first, ptr %second)
  %number = add i64 %done, 1
  %fine = icmp eq i64 %result, %expected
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
        self.load({"rlkit_run_table": _RUN_TABLE})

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


def compile_kernels(kernels: list[Kernel]) -> list[int]:
    """The address of each kernel. Its first argument is an array of its pointers."""
    return _compiler().compile(kernels)


def table_runner(rows: Sequence[Sequence[int]], calls_python: bool = False) -> Callable[[], int]:
    """One native call that runs `rows`; see `_RUN_TABLE`. It holds the GIL if `calls_python`."""
    table = (ctypes.c_uint64 * (4 * len(rows)))(*(cell for row in rows for cell in row))
    kind = ctypes.PYFUNCTYPE if calls_python else ctypes.CFUNCTYPE
    run = kind(ctypes.c_int64)(_compiler().addresses["rlkit_run_table"])
    run.argtypes = None  # type: ignore[assignment]  # ready-made arguments need no conversion
    return functools.partial(run, table, ctypes.c_int64(len(rows)))


def _define(name: str, kernel: Kernel) -> str:
    """The kernel, and an entry that reads its pointers from an array."""
    count = len(kernel.pointers)
    reads = "".join(
        f"%c{n} = getelementptr ptr, ptr %pointers, i64 {n}\n%p{n} = load ptr, ptr %c{n}\n"
        for n in range(count)
    )
    args = ", ".join(f"ptr %p{n}" for n in range(count))
    return (
        f"define internal i64 @{name}.body{kernel.body}\n"
        f"define i64 @{name}(ptr %pointers, ptr %unused) nounwind {{\n{reads}"
        f"%status = call i64 @{name}.body({args})\nret i64 %status\n}}"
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
