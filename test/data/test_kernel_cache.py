"""A cached kernel is used only while all that it holds is unchanged, and its file is whole."""

import importlib
import sys

import pytest

from rlkit.data import returns
from rlkit.data.buffers import native_table
from rlkit.data.kernel_cache import _describe

INNER = """
from numba import types
from numba.extending import intrinsic
from rlkit.data.jit import kernel

OFFSET, SCALE = 10, 1

@intrinsic
def bump(typing, x):
    def emit(context, builder, signature, args):
        return builder.add(args[0], args[0].type(100))
    return types.int64(types.int64), emit

@kernel
def twice(x):
    return 2 * bump(x)
"""
OUTER = """
import inner_kernels
from inner_kernels import OFFSET, twice
from rlkit.data.jit import kernel

@kernel
def total(x):
    return (twice(x) + OFFSET) * inner_kernels.SCALE
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports the kernels as a new process would. Gives `total(1)`, and whether it was cached."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "outer_kernels.py").write_text(OUTER)

    def start(inner=INNER):
        (tmp_path / "inner_kernels.py").write_text(inner)
        importlib.invalidate_caches()
        try:
            total = importlib.import_module("outer_kernels").total
            return total(1), bool(total.stats.cache_hits)
        finally:
            del sys.modules["outer_kernels"], sys.modules["inner_kernels"]

    return start


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("2 *", "3 *", 313), ("= 10,", "= 20,", 222), ("10, 1", "10, 2", 424), ("100", "200", 412)],
    ids=["kernel", "constant", "attribute of a module", "intrinsic"],
)
def test_change_in_another_file_compiles_the_kernel_again(start, old, new, result):
    assert [start(), start()] == [(212, False), (212, True)]
    assert [start(INNER.replace(old, new)) for _ in range(2)] == [(result, False), (result, True)]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]],
    ids=["truncated", "empty", "one bit"],
)
def test_damaged_cache_is_compiled_again(start, tmp_path, damage):
    start()
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [(212, False), (212, True)]


def test_our_kernels_are_keyed_on_what_they_call_and_on_no_address():
    modules = native_table, returns
    kernels = [v for m in modules for v in vars(m).values() if hasattr(v, "py_func")]
    keys = {each.__name__: repr(list(_describe(each, [], set()))) for each in kernels}
    assert any("'advance_ring'" in key for name, key in keys.items() if name != "advance_ring")
    assert not any(" at 0x" in key for key in keys.values())
