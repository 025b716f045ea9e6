"""Whether a copy of a wrapper can be run without anything outside it noticing."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.resuming import bytecode, kinds
from rlkit.env.resuming.reach import CodeScan, is_users, look_up

_PURE = (
    *("builtins", "abc", "typing", "types", "collections", "copy", "dataclasses", "enum"),
    *("functools", "itertools", "operator", "_operator", "math", "statistics", "random", "_random"),
    *("time", "warnings", "_warnings"),
    *("numpy", "scipy", "torch", "cv2", "gymnasium", "rlkit.env", "rlkit.utils", "rlkit.data"),
)
"""Packages that are trusted without reading their code. Any other may send or store something."""
_OUTPUT = {
    *("open", "write", "print", "input", "exec", "eval", "__import__", "globals", "setattr"),
    *("save", "savez", "savez_compressed", "savetxt", "savemat", "tofile", "dump", "memmap"),
    *("imwrite", "imshow", "VideoWriter", "VideoCapture", "hub", "distributed", "make"),
}
_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_NOT_RUN = ("__init__", "__post_init__")
_UNCHANGING = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, spaces.Space)


class _SideEffectScan(CodeScan):
    def __init__(self, objects: Sequence[Any]) -> None:
        self._constructed: set[type] = set()
        self._is_foreign = False
        super().__init__(objects)

    def found_any(self) -> bool:
        if self._is_foreign or self.links or self._names & _OUTPUT:
            return True
        stored = {name for function in self._followed for name in _stored(function)}
        values = [look_up(*at) for at in self._variables.values()]
        values += [value for function in self._followed for value in _inputs(function)]
        assigns = any(name in stored for _, name in self._variables.values())
        return assigns or not self._is_unchanging(tuple(values))

    def _visit(self, thing: object) -> None:
        thing = thing.__func__ if isinstance(thing, staticmethod) else thing
        super()._visit(thing)
        if isinstance(thing, type):
            self._constructed.update(thing.__mro__)
        if isinstance(thing, types.MethodType | types.BuiltinFunctionType | functools.partial):
            self._is_foreign |= not self._is_unchanging(thing)
        self._is_foreign |= not (self._is_known(thing) and self._is_known(type(thing)))

    def _follow_class(self, cls: type) -> None:
        super()._follow_class(cls)
        for name, member in list(vars(cls).items()):  # Operators and `with` name no method.
            is_run = name not in _NOT_RUN or (cls in self._constructed and not hasattr(cls, "step"))
            if name[:2] == "__" and is_run and _is_handwritten(member):
                self._visit(member)
            elif name in self._names and isinstance(member, property) and member.fset:
                self._visit(member.fset)

    def _follow(self, function: types.FunctionType) -> None:
        super()._follow(function)
        imports = bytecode.read(function.__code__).imports
        self._is_foreign |= any(name.partition(".")[0] not in _PURE for name in imports)

    def _is_known(self, thing: object) -> bool:
        """Whether its code is either read here or only computes."""
        if isinstance(thing, types.BuiltinFunctionType) and thing.__module__ is None:
            thing = thing.__self__
        if isinstance(thing, types.ModuleType):
            return not _is_other_module(thing)
        if not isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType):
            return True
        bases = getattr(thing, "__mro__", [thing])
        return all(kinds.comes_from(x, _PURE) or self._is_own(kinds.module_of(x)) for x in bases)

    def _is_unchanging(self, value: object) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(map(self._is_unchanging, value))
        if isinstance(value, types.BuiltinFunctionType | types.MethodType):
            owner = value.__self__  # `orders.append` is one too.
            if not isinstance(owner, types.ModuleType | None):
                return kinds.comes_from(type(owner), ("random", "numpy.random"))
        elif isinstance(value, functools.partial):
            return self._is_unchanging((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, types.FunctionType):
            return value in self._followed or kinds.comes_from(value, _PURE)
        elif not isinstance(value, type | types.ModuleType):
            is_library_function = callable(value) and kinds.comes_from(type(value), ("numpy",))
            return isinstance(value, _UNCHANGING) or is_library_function
        return self._is_known(value)


def has_no_side_effects(wrapper: object, parts: Sequence[Any]) -> bool:
    """Whether its code, and that of the `parts` that it holds, touches only their attributes.

    False if it writes output, calls a package that may, or uses a variable that can change.
    """
    finalizer = getattr(type(wrapper), "__del__", None)
    if (finalizer and is_users(finalizer)) or any(map(kinds.is_inert, parts)):
        return False
    return not _SideEffectScan([wrapper, *parts]).found_any()


def _is_handwritten(member: object) -> bool:
    """Whether it is a function, and not one that `dataclass` has generated."""
    is_own = isinstance(member, types.FunctionType) and member.__code__.co_filename != "<string>"
    return is_own and "__wrapped__" not in vars(member)


def _inputs(function: types.FunctionType) -> Iterator[Any]:
    """Its default arguments, and what its global and enclosed names lead to through modules."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name, *attributes in bytecode.read(function.__code__).uses:
        value = look_up(function, name)
        while attributes and _is_other_module(value):
            value = look_up(value, attributes.pop(0))
        yield value


def _stored(function: types.FunctionType) -> set[str]:
    """The variables that it gives new values, and the attributes too if it can get at a class."""
    code = function.__code__
    reading = bytecode.read(code)
    named = [look_up(function, name) for name, *_ in reading.uses if name != "__class__"]
    reaches_class = {"type", "__class__", "cls"} & {*reading.names, *code.co_varnames}
    has_scope = any(_is_other_module(x) or (isinstance(x, type) and is_users(x)) for x in named)
    stores = (*_STORES, "STORE_ATTR") if reaches_class or has_scope else _STORES
    names = {each.argval for each in dis.get_instructions(code) if each.opname in stores}
    # The first argument of any other function may be a class or a module.
    own = bytecode.assigned_by(code) if code.co_varnames[:1] == ("self",) else ()
    return names - {*code.co_cellvars, *own}


def _is_other_module(value: object) -> bool:
    """Whether it is a module from outside the `_PURE` packages."""
    return isinstance(value, types.ModuleType) and value.__name__.split(".")[0] not in _PURE
