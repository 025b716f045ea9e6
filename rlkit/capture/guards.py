"""Notices when anything that a trace read from its modules has changed."""

from __future__ import annotations

import ctypes
import gc
import types
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rlkit.capture.native import table_runner

_MISSING = object()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = (bool, int, float, str, np.generic)
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
# How far into plain containers and objects a guard looks, and how many of their items.
MAX_DEPTH = 3
MAX_ITEMS = 256

_autograd_settings = attrgetter("requires_grad", "_backward_hooks")


@contextmanager
def noting_reads(reads: dict[tuple[int, str], nn.Module]) -> Iterator[None]:
    """Note each attribute that is read from any module."""

    def get(module: nn.Module, name: str) -> Any:
        reads[id(module), name] = module
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = get  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del nn.Module.__getattribute__


def _equal(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and bool(a == b))


class Snapshot:
    """The attributes of a module tree, to find and undo what a step assigns in Python."""

    def __init__(self, root: nn.Module) -> None:
        self._saved: list[tuple[str, Any, Any]] = []
        for prefix, module in root.named_modules():
            path = f"{prefix}." if prefix else ""
            self._saved.append((path, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if isinstance(value, list | dict):
                    where = path if name in ("_buffers", "_modules") else f"{path}{name}."
                    self._saved.append((where, value, value.copy()))

    def undo(self) -> str | None:
        """Put everything back. Returns the name of something that had changed."""
        changed = None
        for path, live, old in self._saved:
            new, before = (c if isinstance(c, dict) else dict(enumerate(c)) for c in (live, old))
            for key in new.keys() | before.keys():
                if not _equal(new.get(key, _MISSING), before.get(key, _MISSING)):
                    changed = f"{path}{key}" if isinstance(live, dict) else path.rstrip(".")
                    live.clear()
                    live.update(old) if isinstance(live, dict) else live.extend(old)
                    break
        return changed


def _c_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class Guards:
    """What must stay as it is. Before each replay, one native call compares nearly all of it.

    Args:
        inputs: The owner's attributes that are inputs of the step, and so may change.
    """

    def __init__(
        self, owner: nn.Module, reads: dict[tuple[int, str], nn.Module], inputs: set[str]
    ) -> None:
        self.hooked: str | None = None
        self._sizes: dict[int, tuple[Any, int]] = {}
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._tensors: dict[int, Tensor] = {}
        self._parameters: list[Tensor] = []
        for name in _HOOKS:
            self._hooks(getattr(torch_module, f"_global{name}"), "every module")
        for (_, name), module in reads.items():
            if module is not owner or name not in inputs:
                self._attribute(module, name)
        self.watch([], differentiates=False)

    def watch(self, tensors: list[Tensor], differentiates: bool) -> None:
        """Also guard where these tensors keep their values, and which of them get gradients."""
        self._tensors.update({id(tensor): tensor for tensor in tensors})
        self._addresses = list(map(Tensor.data_ptr, self._tensors.values()))
        if differentiates:
            self._parameters = [t for t in self._tensors.values() if isinstance(t, nn.Parameter)]
        self._settings = list(map(_autograd_settings, self._parameters))
        for _, hooks in self._settings:
            if hooks is not None:
                self._hooks(hooks, "a parameter")
        self._compile()

    def _compile(self) -> None:
        size, item, element = map(
            _c_function, ("PyObject_Size", "PyDict_GetItem", "PyList_GetItem")
        )
        # Sizes come first, so that no list is read past its end.
        rows: list[tuple[int, ...]]
        rows = [(size, id(container), 0, length) for container, length in self._sizes.values()]
        for container, key, value in self._entries.values():
            lookup = (
                (element, id(container), key)
                if isinstance(container, list)
                else (item, id(container), id(key))
            )
            rows.append((*lookup, 0 if value is _MISSING else id(value)))
        self._first_difference = table_runner(rows, calls_python=True)

    def _hooks(self, hooks: dict[Any, Any], owner: str) -> None:
        self._sizes[id(hooks)] = hooks, len(hooks)
        if hooks:
            self.hooked = owner

    def _attribute(self, module: nn.Module, name: str) -> None:
        attributes, kind = vars(module), type(module)
        if name in _HOOKS:
            self._hooks(attributes[name], f"a {kind.__name__}")
        elif name in attributes:
            self._entry(attributes, name, MAX_DEPTH)
        elif name == "forward" or (hasattr(kind, name) and not hasattr(nn.Module, name)):
            self._entry(attributes, name, 0)
            for base in kind.__mro__:
                # `vars` of a class is a read-only proxy; this is the dict behind it.
                self._entry(gc.get_referents(vars(base))[0], name, MAX_DEPTH)
                if name in vars(base):
                    break
        else:
            for registry in (module._parameters, module._buffers, module._modules):
                if name in registry:
                    self._entry(registry, name, 1)

    def _entry(self, container: Any, key: Any, depth: int) -> None:
        value = _lookup(container, key)
        self._entries[id(container), key] = container, key, value
        self._contents(value, depth)

    def _contents(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value
        elif not depth or isinstance(value, _OPAQUE):
            return
        elif isinstance(value, np.ndarray):
            if value.size <= MAX_ITEMS * MAX_ITEMS:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, tuple):
            for item in value[:MAX_ITEMS]:
                self._contents(item, depth - 1)
        elif isinstance(items := getattr(value, "__dict__", None) or value, dict | list):
            self._sizes[id(items)] = items, len(items)
            for key in islice(items if isinstance(items, dict) else range(len(items)), MAX_ITEMS):
                self._entry(items, key, depth - 1)

    def broken(self) -> str | None:
        """The name of something that has changed, or None."""
        if self._first_difference() and (changed := self._changed_value()):
            return changed
        if list(map(Tensor.data_ptr, self._tensors.values())) != self._addresses:
            return "a tensor's memory"
        if self._settings and list(map(_autograd_settings, self._parameters)) != self._settings:
            return "a parameter's settings"
        for array, contents in self._arrays:
            if array.tobytes() != contents:
                return "an array"
        return None

    def _changed_value(self) -> str | None:
        """Some object is not the one that was traced, but it may be an equal number or string."""
        if any(len(container) != length for container, length in self._sizes.values()):
            return "a container or a hook"
        entries = {}
        for place, (container, key, old) in self._entries.items():
            entries[place] = container, key, _lookup(container, key)
            if not _equal(entries[place][2], old):
                return f"`{key}`" if isinstance(key, str) else "an item of a container"
        self._entries = entries
        self._compile()
        return None


def _lookup(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, list) else dict.get(container, key, _MISSING)
