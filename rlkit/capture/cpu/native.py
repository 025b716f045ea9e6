"""Compiles kernels with the LLVM that numba ships, and keeps the machine code between runs."""

import array
import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from rlkit.capture.cpu.emitter import Kernel
from rlkit.capture.ir.expr import Unsupported

DICT_COUNTERS = 8192

# A Python built-in whose `self` is a table, as bytes. It calls the function in each row with the
# row's two arguments, until one does not return the row's last value, and returns the number of
# that row, from 1, or 0. Through ctypes, the call alone would cost more than a small step.
_RUNTIME = {
    "rlkit_run_table": """
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_FromLongLong(i64)
define ptr @rlkit_run_table(ptr %self, ptr %unused) nounwind {
  %table = call ptr @PyBytes_AsString(ptr %self)
  %failed = call i64 @rlkit_run_rows(ptr %table)
  %object = call ptr @PyLong_FromLongLong(i64 %failed)
  ret ptr %object
}
define internal i64 @rlkit_run_rows(ptr %table) nounwind {
start:
  br label %test
test:
  %done = phi i64 [0, %start], [%number, %run]
  %cells = getelementptr {ptr, ptr, ptr, i64}, ptr %table, i64 %done
  %row = load {ptr, ptr, ptr, i64}, ptr %cells, align 1
  %function = extractvalue {ptr, ptr, ptr, i64} %row, 0
  %finished = icmp eq ptr %function, null
  br i1 %finished, label %end, label %run
run:
  %first = extractvalue {ptr, ptr, ptr, i64} %row, 1
  %second = extractvalue {ptr, ptr, ptr, i64} %row, 2
  %expected = extractvalue {ptr, ptr, ptr, i64} %row, 3
  %result = call i64 %function(ptr %first, ptr %second)
  %number = add i64 %done, 1
  %fine = icmp eq i64 %result, %expected
  br i1 %fine, label %test, label %end
end:
  %failed = phi i64 [0, %test], [%number, %run]
  ret i64 %failed
}""",
    # `groups` holds triples, and then 0: an address, the word that was there when a table last
    # passed, and that table. Runs each table whose word has changed.
    "rlkit_run_if_changed": """
define i64 @rlkit_run_if_changed(ptr %groups, ptr %unused) nounwind {
start:
  br label %test
test:
  %group = phi ptr [%groups, %start], [%following, %read], [%following, %keep]
  %address = load ptr, ptr %group
  %finished = icmp eq ptr %address, null
  br i1 %finished, label %end, label %read
read:
  %cell = getelementptr i64, ptr %group, i64 1
  %following = getelementptr i64, ptr %group, i64 3
  %word = load i64, ptr %address
  %seen = load i64, ptr %cell
  %same = icmp eq i64 %word, %seen
  br i1 %same, label %test, label %run
run:
  %last = getelementptr i64, ptr %group, i64 2
  %table = load ptr, ptr %last
  %failed = call i64 @rlkit_run_rows(ptr %table)
  %fine = icmp eq i64 %failed, 0
  br i1 %fine, label %keep, label %end
keep:
  store i64 %word, ptr %cell
  br label %test
end:
  %differ = phi i64 [0, %test], [1, %run]
  ret i64 %differ
}""",
    # NumPy's `bitgen_t` holds a state and then its functions, of which the second gives 32 bits.
    "rlkit_fill_uniform": """
define i64 @rlkit_fill_uniform(ptr %bitgen, ptr %target) nounwind {
  %parts = load {ptr, ptr, ptr}, ptr %bitgen
  %state = extractvalue {ptr, ptr, ptr} %parts, 0
  %next = extractvalue {ptr, ptr, ptr} %parts, 2
  %bits = call i32 %next(ptr %state)
  %high = lshr i32 %bits, 8
  %whole = uitofp i32 %high to float
  %value = fmul float %whole, 0x3E70000000000000
  store float %value, ptr %target
  ret i64 0
}""",
    # `getter` holds a descriptor's `tp_descr_get` and the descriptor. The result is the address of
    # what it gives for `object`, or 0.
    "rlkit_read_field": """
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
define i64 @rlkit_read_field(ptr %getter, ptr %object) nounwind {
  %parts = load {ptr, ptr}, ptr %getter
  %get = extractvalue {ptr, ptr} %parts, 0
  %descriptor = extractvalue {ptr, ptr} %parts, 1
  %value = call ptr %get(ptr %descriptor, ptr %object, ptr null)
  %empty = icmp eq ptr %value, null
  br i1 %empty, label %missing, label %found
missing:
  call void @PyErr_Clear()
  ret i64 0
found:
  call void @Py_DecRef(ptr %value)
  %address = ptrtoint ptr %value to i64
  ret i64 %address
}""",
    # `walk` holds a type's `tp_iter`, the addresses of what it should yield for `object`, and 0.
    "rlkit_members_differ": """
declare ptr @PyIter_Next(ptr)
define i64 @rlkit_members_differ(ptr %walk, ptr %object) nounwind {
start:
  %iterate = load ptr, ptr %walk
  %iterator = call ptr %iterate(ptr %object)
  br label %next
next:
  %number = phi i64 [1, %start], [%following, %next]
  %member = call ptr @PyIter_Next(ptr %iterator)
  call void @Py_DecRef(ptr %member)
  %cell = getelementptr ptr, ptr %walk, i64 %number
  %expected = load ptr, ptr %cell
  %following = add i64 %number, 1
  %same = icmp eq ptr %member, %expected
  %some = icmp ne ptr %member, null
  %more = and i1 %same, %some
  br i1 %more, label %next, label %end
end:
  call void @Py_DecRef(ptr %iterator)
  %differ = select i1 %same, i64 0, i64 1
  ret i64 %differ
}""",
    # A watcher of dicts, which counts the changes of each in a word that its address picks.
    "rlkit_count_change": f"""
@counters = internal global [{DICT_COUNTERS} x i64] zeroinitializer
define i32 @rlkit_count_change(i32 %event, i64 %dict, ptr %key, ptr %value) nounwind {{
  %line = udiv i64 %dict, 64
  %index = urem i64 %line, {DICT_COUNTERS}
  %counter = getelementptr i64, ptr @counters, i64 %index
  %count = load i64, ptr %counter
  %more = add i64 %count, 1
  store i64 %more, ptr %counter
  ret i32 0
}}""",
    "rlkit_dict_counters": """
define ptr @rlkit_dict_counters() nounwind {
  ret ptr @counters
}""",
    # `pairs` holds addresses, each with the 8 bytes that should be there, and then 0.
    "rlkit_words_differ": """
define i64 @rlkit_words_differ(ptr %pairs, ptr %unused) nounwind {
start:
  br label %test
test:
  %pair = phi ptr [%pairs, %start], [%following, %read]
  %address = load ptr, ptr %pair
  %finished = icmp eq ptr %address, null
  br i1 %finished, label %end, label %read
read:
  %cell = getelementptr i64, ptr %pair, i64 1
  %following = getelementptr i64, ptr %pair, i64 2
  %expected = load i64, ptr %cell
  %word = load i64, ptr %address
  %same = icmp eq i64 %word, %expected
  br i1 %same, label %test, label %end
end:
  %differ = phi i64 [0, %test], [1, %read]
  ret i64 %differ
}""",
}
_METH_NOARGS = 4
_TP_DESCR_GET, _TP_ITER = 54, 62
_GET_SLOT = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)

Row = tuple[int, int, int, int]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def python_function(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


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
        # This file holds the options and the passes that turn a source into machine code.
        recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        self.host = f"{llvmlite.__version__} {target.triple} {cpu} {features} {recipe}"
        self.addresses: dict[str, int] = {}
        for name in re.findall(r"declare \w+ @(\w+)", "".join(_RUNTIME.values())):
            llvm.add_symbol(name, python_function(name))
        self.load(_RUNTIME)
        self.runner = _MethodDefinition(b"run", self.addresses["rlkit_run_table"], _METH_NOARGS)
        # Built-ins point into this definition and this code until the interpreter is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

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


def runtime_address(name: str) -> int:
    """Of a function in `_RUNTIME`."""
    return _compiler().addresses[name]


class Rows:
    """Builds a table of comparisons for `table_runner`, and keeps alive what its rows point to."""

    def __init__(self) -> None:
        self._blocks: list[array.array[int]] = []

    def _block(self, words: Iterable[int]) -> int:
        self._blocks.append(array.array("Q", words))
        return self._blocks[-1].buffer_info()[0]

    def if_changed(self, groups: Iterable[tuple[int, Sequence[Row]]]) -> Row:
        """Stands for groups of rows, each run again only if the word at its address changes."""
        triples = [(address, 2**64 - 1, self._block(_cells(rows))) for address, rows in groups]
        block = self._block([*chain.from_iterable(triples), 0])
        return runtime_address("rlkit_run_if_changed"), block, 0, 0

    def words(self, pairs: Iterable[tuple[int, int]]) -> Row:
        """Compares the word at each address with a value, in order, up to the first difference."""
        block = self._block([*chain.from_iterable(pairs), 0])
        return runtime_address("rlkit_words_differ"), block, 0, 0

    def field(self, descriptor: object, holder: object, expected: int) -> Row:
        """Compares the address of what a descriptor, written in C, gives for `holder`."""
        block = self._block([_slot(type(descriptor), _TP_DESCR_GET), id(descriptor)])
        return runtime_address("rlkit_read_field"), block, id(holder), expected

    def members(self, kind: type, holder: object, expected: Iterable[object]) -> Row:
        """Compares by identity what `holder`, an instance of the built-in `kind`, yields."""
        block = self._block([_slot(kind, _TP_ITER), *map(id, expected), 0])
        return runtime_address("rlkit_members_differ"), block, id(holder), 0


def _slot(kind: type, number: int) -> int:
    address: int = _GET_SLOT(python_function("PyType_GetSlot"))(kind, number)
    return address


def _cells(rows: Sequence[Sequence[int]]) -> list[int]:
    return [cell for row in (*rows, (0, 0, 0, 0)) for cell in row]


def uniform_filler(rng: np.random.Generator, target: np.ndarray) -> Callable[[], int]:
    """`rng.random(out=target)` for a few float32s, at a tenth of the cost. Keep both alive."""
    fill, bitgen = runtime_address("rlkit_fill_uniform"), rng.bit_generator.ctypes
    cells = range(target.ctypes.data, target.ctypes.data + target.nbytes, 4)
    return table_runner([(fill, bitgen.bit_generator.value, cell, 0) for cell in cells])


def table_runner(rows: Sequence[Sequence[int]]) -> Callable[[], int]:
    """A built-in function that runs `rows` while it holds the GIL; see `_RUNTIME`."""
    table = array.array("Q", _cells(rows)).tobytes()
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = kind(python_function("PyCFunction_NewEx"))
    runner: Callable[[], int] = new_builtin(ctypes.addressof(_compiler().runner), table, None)
    return runner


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
