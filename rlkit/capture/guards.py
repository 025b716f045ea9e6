"""Notices when anything that a trace read from its modules has changed."""

from __future__ import annotations

import gc
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter, is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from rlkit.capture.native import python_function, rows_if_changed, table_runner, word_reader
from rlkit.capture.tensor_words import tensor_words

MISSING = object()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = (bool, int, float, str, bytes, np.generic)
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
# How far into plain containers and objects a guard looks, and how many of their items.
MAX_DEPTH = 3
MAX_ITEMS = 256
MAX_ARRAY_SIZE = MAX_ITEMS**2

# Up to CPython 3.12, the word after a dict's length changes whenever the dict does (PEP 509).
_DICTS_COUNT_CHANGES = sys.version_info < (3, 13)
_DICT_VERSION = object.__basicsize__ + 8

_autograd_settings = attrgetter("requires_grad")


@contextmanager
def noting_reads(reads: dict[tuple[int, str], nn.Module]) -> Iterator[None]:
    """Note each attribute that this thread reads from any module."""
    thread = threading.get_ident()

    def get(module: nn.Module, name: str) -> Any:
        if threading.get_ident() == thread:
            reads[id(module), name] = module
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = get  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del nn.Module.__getattribute__


def is_equal(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and bool(a == b))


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
        self._collections: list[tuple[Any, list[Any]]] = []
        self._tensors: dict[int, Tensor] = {}
        self._parameters: list[Tensor] = []
        # Every new hook takes a number, so these need a look only when that number has moved.
        self._no_hooks: list[dict[Any, Any]] = []
        self._hook_number = RemovableHandle.next_id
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
        for parameter in self._parameters:
            self._hooks(parameter._backward_hooks or {}, "a parameter")
        self._compile()

    def _compile(self) -> None:
        size, item, element = map(
            python_function, ("PyObject_Size", "PyDict_GetItem", "PyList_GetItem")
        )
        # Sizes come first, so that no list is read past its end.
        questions: dict[int, tuple[Any, list[tuple[int, ...]]]] = {
            id(container): (container, [(size, id(container), 0, length)])
            for container, length in self._sizes.values()
        }
        for container, key, value in self._entries.values():
            lookup = (
                (element, id(container), key)
                if isinstance(container, list)
                else (item, id(container), id(key))
            )
            asked = questions.setdefault(id(container), (container, []))[1]
            asked.append((*lookup, 0 if value is MISSING else id(value)))
        rows: list[tuple[int, ...]] = []
        blocks = []
        for container, asked in questions.values():
            if _DICTS_COUNT_CHANGES and type(container) is dict:
                row, block = rows_if_changed(id(container) + _DICT_VERSION, asked)
                asked = [row]
                blocks.append(block)
            rows += asked
        tensors = list(self._tensors.values())
        words = list(map(tensor_words, tensors))
        self._storages = [t.untyped_storage() for t, w in zip(tensors, words, strict=True) if w]
        rows += [(word_reader(), at, 0, value) for each in words for at, value in each or ()]
        self._ask_torch = not all(words)
        self._first_difference, self._blocks = table_runner(rows), blocks

    def _hooks(self, hooks: dict[Any, Any], owner: str) -> None:
        if hooks:
            self.hooked, self._sizes[id(hooks)] = owner, (hooks, len(hooks))
        else:
            self._no_hooks.append(hooks)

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
            registries = (module._parameters, module._buffers, module._modules)
            for registry in registries:
                if name in registry:
                    self._entry(registry, name, 1)
                    return
            if not hasattr(kind, name):  # `getattr` with a default: it must stay missing
                for container in (attributes, *registries):
                    self._entry(container, name, 0)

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
            if value.size <= MAX_ARRAY_SIZE:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, set | deque):
            self._collections.append((value, list(value)))
        elif isinstance(value, tuple):
            for item in value[:MAX_ITEMS]:
                self._contents(item, depth - 1)
        elif isinstance(items := getattr(value, "__dict__", None) or value, dict | list):
            self._sizes[id(items)] = items, len(items)
            for key in islice(items if isinstance(items, dict) else range(len(items)), MAX_ITEMS):
                self._entry(items, key, depth - 1)

    def broken(self) -> str | None:
        """The name of something that has changed, or None."""
        if (self._ask_torch or self._first_difference()) and (changed := self._changed_value()):
            return changed
        if RemovableHandle.next_id != self._hook_number:
            hooks = [*self._no_hooks, *(p._backward_hooks for p in self._parameters)]
            if any(hooks) and not self.hooked:
                return "a hook"
            self._hook_number = RemovableHandle.next_id
        if self._settings and list(map(_autograd_settings, self._parameters)) != self._settings:
            return "a parameter's settings"
        for array, contents in self._arrays:
            if array.tobytes() != contents:
                return "an array"
        for collection, items in self._collections:
            if len(collection) != len(items) or not all(map(is_, collection, items)):
                return "a set or a deque"
        return None

    def _changed_value(self) -> str | None:
        """Some object is not the one that was traced, but it may be an equal number or string."""
        if any(len(container) != length for container, length in self._sizes.values()):
            return "a container or a hook"
        if list(map(Tensor.data_ptr, self._tensors.values())) != self._addresses:
            return "a tensor's memory"
        entries = {}
        for place, (container, key, old) in self._entries.items():
            entries[place] = container, key, _lookup(container, key)
            if not is_equal(entries[place][2], old):
                return f"`{key}`" if isinstance(key, str) else "an item of a container"
        if self._first_difference():
            self._entries = entries
            self._compile()
        return None


def _lookup(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, list) else dict.get(container, key, MISSING)
