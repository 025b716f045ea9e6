"""Whether a copy of a wrapper can be run without anything outside it noticing."""

import dis
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.resuming import bytecode, kinds
from rlkit.env.resuming.reach import Reach, _look_up, is_users

_OUTPUT = frozenset(
    (
        *("open", "write", "writelines", "write_text", "write_bytes", "touch", "mkdir", "unlink"),
        *("print", "save", "savez", "savetxt", "tofile", "dump", "to_csv", "system", "popen"),
    )
)
_CALLED_FOR_EFFECT = ("logging", "loguru", "wandb", "os", "shutil")
_UNCHANGING = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, spaces.Space)


class _Effects(Reach):
    def reach_outside(self) -> bool:
        if self.links or self._names & _OUTPUT:
            return True
        held_by_classes = (_look_up(*at) for at in self._variables.values())
        return not all(map(_is_unchanging, held_by_classes)) or any(
            _may_change(function, name)
            for function in self._followed
            for name, *_ in bytecode.read(function.__code__).uses
        )


def is_contained(wrapper: Any, parts: Sequence[Any]) -> bool:
    """Whether its code, and that of the `parts` that it holds, keeps to their attributes.

    It does not if it writes output, opens a link or uses a variable that it could change.
    """
    finalizer = getattr(type(wrapper), "__del__", None)
    if (finalizer and is_users(finalizer)) or any(map(kinds.is_bystander, parts)):
        return False
    return not _Effects([wrapper, *parts]).reach_outside()


def _may_change(function: types.FunctionType, name: str) -> bool:
    value = _look_up(function, name)
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _CALLED_FOR_EFFECT
    if isinstance(value, type | types.FunctionType | np.ufunc):
        return False
    if isinstance(value, types.BuiltinFunctionType):  # `orders.append` is one too.
        return not isinstance(value.__self__, types.ModuleType | None)
    return not _is_unchanging(value) or name in _assigned_variables(function)


def _assigned_variables(function: types.FunctionType) -> set[str]:
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    names = {each.argval for each in dis.get_instructions(function) if each.opname in stores}
    return names - set(function.__code__.co_cellvars)


def _is_unchanging(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_unchanging, value))
    return isinstance(value, _UNCHANGING) or (callable(value) and not is_users(type(value)))
