"""Notices when anything that a trace read from its modules has changed."""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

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


class Guards:
    """Flat lists of what must stay as it is, compared at C speed before each replay."""

    def __init__(
        self, owner: nn.Module, reads: dict[tuple[int, str], nn.Module], inputs: set[str]
    ) -> None:
        self.hooked: str | None = None
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._classes: list[type] = []
        self._class_keys: list[str] = []
        self._tensors: dict[int, Tensor] = {}
        for name in _HOOKS:
            self._hooks(getattr(torch_module, f"_global{name}"), "every module")
        for (_, name), module in reads.items():
            if module is not owner or name not in inputs:
                self._attribute(module, name)
        self._sizes = list(map(len, self._containers))
        self._class_values = list(map(getattr, self._classes, self._class_keys))
        self.watch([])

    def watch(self, tensors: list[Tensor]) -> None:
        """Also guard where these tensors keep their values."""
        self._tensors.update({id(tensor): tensor for tensor in tensors})
        self._addresses = list(map(Tensor.data_ptr, self._tensors.values()))
        self._parameters = [t for t in self._tensors.values() if isinstance(t, nn.Parameter)]
        self._settings = [(p.requires_grad, p._backward_hooks) for p in self._parameters]
        for _, hooks in self._settings:
            if hooks is not None:
                self._hooks(hooks, "a parameter")
        self._sizes = list(map(len, self._containers))

    def _hooks(self, hooks: dict[Any, Any], owner: str) -> None:
        self._containers.append(hooks)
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
            if not kind.__module__.startswith("torch.") and not name.startswith("__"):
                value = getattr(kind, name)
                if value is getattr(kind, name):  # a class method is bound anew on each read
                    self._classes.append(kind)
                    self._class_keys.append(name)
                    self._contents(value, MAX_DEPTH)
        else:
            for registry in (module._parameters, module._buffers, module._modules):
                if name in registry:
                    self._entry(registry, name, 1)

    def _entry(self, mapping: dict[Any, Any], key: Any, depth: int) -> None:
        value = mapping.get(key, _MISSING)
        self._dicts.append(mapping)
        self._keys.append(key)
        self._values.append(value)
        self._contents(value, depth)

    def _contents(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value
        elif not depth or isinstance(value, _OPAQUE):
            return
        elif isinstance(value, np.ndarray):
            if value.size <= MAX_ITEMS * MAX_ITEMS:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, list | tuple):
            if isinstance(value, list):
                self._lists.append((value, list(value)))
                self._containers.append(value)
            for item in value[:MAX_ITEMS]:
                self._contents(item, depth - 1)
        elif isinstance(mapping := getattr(value, "__dict__", None) or value, dict):
            self._containers.append(mapping)
            for key in list(mapping)[:MAX_ITEMS]:
                self._entry(mapping, key, depth - 1)

    def broken(self) -> str | None:
        """The name of something that has changed, or None."""
        if not all(
            map(is_, map(dict.get, self._dicts, self._keys, repeat(_MISSING)), self._values)
        ):
            values = list(map(dict.get, self._dicts, self._keys, repeat(_MISSING)))
            for key, new, old in zip(self._keys, values, self._values, strict=True):
                if not _equal(new, old):
                    return f"`{key}`"
            self._values = values
        if list(map(len, self._containers)) != self._sizes:
            return "a container or a hook"
        if not all(map(is_, map(getattr, self._classes, self._class_keys), self._class_values)):
            return "a class attribute"
        if list(map(Tensor.data_ptr, self._tensors.values())) != self._addresses:
            return "a tensor's memory"
        if list(map(_autograd_settings, self._parameters)) != self._settings:
            return "a parameter's settings"
        for items, old in self._lists:
            if not all(map(_equal, items, old)):
                return "a list"
        for array, contents in self._arrays:
            if array.tobytes() != contents:
                return "an array"
        return None
