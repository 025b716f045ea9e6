"""Compiles kernels with the LLVM that numba ships, and keeps the machine code between runs."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from rlkit.capture.cpu.emitter import Kernel
from rlkit.capture.cpu.processor import Processor, host
from rlkit.capture.ir.expr import Unsupported


def cache_folder() -> Path | None:
    """Where compiled kernels are kept between runs. An empty RLKIT_CACHE_DIR keeps none."""
    chosen = os.environ.get("RLKIT_CACHE_DIR")
    if chosen is not None:
        return Path(chosen) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlkit")


def target_machine(processor: Processor) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=2, codemodel="jitdefault", jit=True
    )


def optimized(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Kernels are written as they should run, so it is enough to keep variables in registers."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(0)))
    return module


def module_of(kernels: Mapping[str, Kernel]) -> str:
    """LLVM IR that defines the kernels under these names."""
    declarations = sorted({line for kernel in kernels.values() for line in kernel.declarations})
    return "\n".join([*declarations, *(_define(*named) for named in kernels.items())])


class Compiler:
    """Holds every kernel of this process. Equal kernels, in any step, are compiled once."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.machine = target_machine(host())
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
        # This file holds the options and the passes that turn a source into machine code.
        recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        self.host = f"{llvmlite.__version__} {host()} {recipe}"
        self._kernels: dict[str, int] = {}
        # Tables point into this code until the interpreter is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def compile(self, kernels: list[Kernel]) -> list[int]:
        """The address of each kernel. It takes an array of its pointers, and a range of parts."""
        names = ["k" + hashlib.sha256(kernel.body.encode()).hexdigest()[:32] for kernel in kernels]
        new = {n: k for n, k in zip(names, kernels, strict=True) if n not in self._kernels}
        declarations = {line for kernel in new.values() for line in kernel.declarations}
        for symbol in re.findall(r"@(\w+)\(", "".join(declarations)):
            if not llvm.address_of_symbol(symbol):
                raise Unsupported(f"it needs `{symbol}`, which this system's C library lacks")
        if new:
            self._kernels.update(self.load(module_of(new), new, {}))
        return [self._kernels[name] for name in names]

    def load(self, source: str, names: Iterable[str], imports: Mapping[str, int]) -> dict[str, int]:
        """The addresses of these functions of a module of LLVM IR, which may call `imports`."""
        for name, address in imports.items():
            llvm.add_symbol(name, address)
        key = hashlib.sha256((self.host + source).encode()).hexdigest()
        code = _cached(key, lambda: self.machine.emit_object(optimized(source, self.machine)))
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        return {name: self.engine.get_function_address(name) for name in names}


compiler = functools.cache(Compiler)


def _define(name: str, kernel: Kernel) -> str:
    """The kernel, and an entry that reads its pointers from an array."""
    count = len(kernel.pointers)
    reads = "".join(
        f"%c{n} = getelementptr ptr, ptr %pointers, i64 {n}\n%p{n} = load ptr, ptr %c{n}\n"
        for n in range(count)
    )
    args = "".join(f"ptr %p{n}, " for n in range(count)) + "i64 %first, i64 %stop"
    return (
        f"define internal i64 @{name}.body{kernel.body}\n"
        f"define i64 @{name}(ptr %pointers, i64 %first, i64 %stop) nounwind {{\n{reads}"
        f"%status = call i64 @{name}.body({args})\nret i64 %status\n}}"
    )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """A cache that is missing, damaged or read-only costs time and nothing else."""
    folder = cache_folder()
    if folder is None:
        return make()
    with contextlib.suppress(OSError):
        stored = (folder / key).read_bytes()
        if _checksum(key, stored[32:]) == stored[:32]:
            return stored[32:]
    code = make()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_checksum(key, code) + code)
        os.replace(file.name, folder / key)
    return code
