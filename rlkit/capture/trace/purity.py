"""What is known to have no effects and no hidden state. Anything else may have both."""

import abc
import collections
import decimal
import fractions
import functools
import itertools
import operator
import re
import sys
import types
import typing
import weakref
from typing import Any

import numpy as np
import torch

# Python code that reads only its arguments and the attributes of modules, so needs no following.
_LIBRARIES = re.compile(
    r"(rlkit\.(capture|nn|policy|spaces|errors|data\.batch)"
    r"|torch\.(nn|distributions|autograd|amp|functional|func|linalg|special|fft|overrides|_tensor"
    r"|optim|_compile|_ops|_VF|_jit_internal|_functorch|utils\._(contextlib|pytree))"
    r"|numpy\.(_core|linalg|fft|lib(?!\.(_npyio|_format|format|_datasource)))"
    r"|abc|typing|typing_extensions|einops|namedtuple_\w+)(\.|$)"
)
_PACKAGES = {"torch", "numpy", *sys.stdlib_module_names}

# Values that never change, and lead to nothing that does.
CONSTANTS = frozenset(
    {
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes),
        *(range, types.CodeType, types.GenericAlias, types.UnionType, re.Pattern, decimal.Decimal),
        *(fractions.Fraction, torch.dtype, torch.device, torch.layout, torch.memory_format),
        *(torch.finfo, torch.iinfo, torch.Size, np.finfo, np.iinfo, typing.TypeVar),
        *(type(sys.float_info), type(sys.version_info), type(vars(abc.ABC)["_abc_impl"])),
        *(type(vars(decimal.DecimalTuple)["sign"]), operator.itemgetter),
        *(types.MemberDescriptorType, types.GetSetDescriptorType),
    }
)
# Types written in C, all of whose state can be looked at.
_TRANSPARENT = {
    *(object, type, tuple, list, dict, set, frozenset, slice, property, staticmethod, classmethod),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial),
    *(types.SimpleNamespace, types.MappingProxyType, types.ModuleType, types.FunctionType),
    *(types.MethodType, weakref.ref, np.ndarray, torch._C.TensorBase, typing.Generic),
}
# Types whose instances have hidden state, which does no harm in one that the step makes itself.
_MAKERS = {
    *(enumerate, filter, map, reversed, zip, super, bytearray, torch._C._FunctionBase),
    *(operator.attrgetter, operator.methodcaller),
    *(kind for kind in vars(itertools).values() if isinstance(kind, type)),
}
_PURE_MODULES = {"math", "cmath", "_operator", "_functools", "_bisect", "_heapq"}
_PURE_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
_BUILTINS = """abs all any ascii bin callable chr divmod format hash hex id isinstance issubclass
    iter len max min next oct ord pow repr round sorted sum __build_class__ getattr hasattr setattr
    delattr vars dir"""
_PURE_FUNCTIONS = {("builtins", name) for name in _BUILTINS.split()}
_PURE_FUNCTIONS |= {("torch", f"is_{mode}_enabled") for mode in ("grad", "inference_mode")}
_PURE_FUNCTIONS |= {("torch", "get_default_dtype"), ("torch._C", "_get_tracing_state")}
_FILES = {"fromfile", "from_file"}

# With these, code reads or writes attributes that it does not name.
REFLECTIONS = (getattr, hasattr, setattr, delattr, vars, dir)
REFLECTIONS += (operator.attrgetter, operator.methodcaller)  # type: ignore[assignment]
REFLECTIVE_NAMES = {"__dict__", "__setattr__", "__delattr__", "__getstate__", "__reduce_ex__"}
REFLECTIVE_NAMES |= {"__reduce__", "format", "format_map"}
# Attributes of otherwise harmless objects that lead to files, or around what is watched.
OPAQUE_NAMES = {"__globals__", "__closure__", "__subclasses__", "__getattribute__", "import_module"}
OPAQUE_NAMES |= {"tofile", "dump", "ctypes", "tb_frame", "gi_frame", "cell_contents", "_version"}


@functools.cache
def is_library(module: str) -> bool:
    """Whether the code of the module with this name is known to be pure."""
    return bool(_LIBRARIES.match(module))


def is_pure_for_libraries(module: str) -> bool:
    """Whether its code counts as pure when a library, and not the user, calls it."""
    return module.partition(".")[0] in _PACKAGES


def written_in_c(kind: type) -> bool:
    if not kind.__flags__ & 1 << 9:  # not a heap type
        return True
    natives = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(
        (type(member) in natives and member.__objclass__ is kind)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is kind)
        for member in vars(kind).values()
    )


def is_constant(kind: type) -> bool:
    """Whether instances never change. A structured scalar of NumPy's is a view of an array."""
    return kind in CONSTANTS or (issubclass(kind, np.generic | np.dtype) and kind is not np.void)


def is_transparent(kind: type) -> bool:
    """Whether all the state of an instance can be looked at."""
    return all(
        base in _TRANSPARENT or is_constant(base) or not written_in_c(base) for base in kind.__mro__
    )


def is_pure_class(kind: type) -> bool:
    """Whether making and using an instance is pure, as far as C code has a part in it."""
    return issubclass(kind, BaseException) or all(
        base in _MAKERS or is_transparent(base) or type(base) is type(torch.FloatTensor)
        for base in kind.__mro__
        if written_in_c(base)
    )


def is_pure_function(function: Any) -> bool:
    """Whether this is a function written in C, bound to no object, that is known to be pure."""
    kind = type(function)
    if kind is np.ufunc:
        return "(vectorized)" not in function.__name__  # `frompyfunc` hides a Python function
    if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(function).startswith("aten.")
    if kind not in (types.BuiltinFunctionType, type(np.mean)) or function.__name__ in _FILES:
        return False
    module, name = function.__module__ or "", function.__name__
    if module.partition(".")[0] == "numpy":
        return "random" not in module and not name.startswith("save")
    return (
        module in _PURE_MODULES
        or (module, name) in _PURE_FUNCTIONS
        or function is getattr(torch._C._VariableFunctions, name, None)
    )
