"""Notices when anything that a step depends on in Python has changed."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn
from torch._C import TensorBase
from torch.utils.hooks import RemovableHandle

from rlkit.capture.cpu.runtime import python_function, runtime_function
from rlkit.capture.guards.dict_versions import version_address
from rlkit.capture.guards.tensor_words import array_words, tensor_words
from rlkit.capture.settings import torch_settings
from rlkit.capture.table import Table
from rlkit.capture.trace import places
from rlkit.capture.trace.operations import placement
from rlkit.capture.trace.places import ClassEntry, Elements, Entry, Field, Item, Length, Place

_REQUIRES_GRAD = vars(TensorBase)["requires_grad"]
MEMORY = "a tensor's memory"
_TP_DESCR_GET, _TP_ITER = 54, 62
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    python_function("PyType_GetSlot")
)


def add_field_check(table: Table, place: Place, expected: int) -> None:
    """A row that stops unless a `Field` holds the object at this address."""
    get = _get_slot(type(place.key), _TP_DESCR_GET)
    key, holder = table.keep(place.key), table.keep(place.holder)
    table.add(runtime_function("read_field"), get, key, holder, expected=expected)


def _add_comparison(table: Table, place: Place) -> None:
    """A row that stops unless the place holds the very object that it holds now."""
    holder, key, value = table.keep(place.holder), place.key, place.value
    expected = 0 if value is places.MISSING else table.keep(value)
    if isinstance(place, Entry):
        table.add(python_function("PyDict_GetItem"), holder, table.keep(key), expected=expected)
    elif isinstance(place, Item):
        table.add(python_function("PyList_GetItem"), holder, key, expected=expected)
    elif isinstance(place, Length):
        size = python_function("PyDict_Size" if key is dict else "PyList_Size")
        table.add(size, holder, expected=value)
    elif isinstance(place, Field):
        add_field_check(table, place, expected)
    else:
        members = table.block(map(id, value))
        table.add(runtime_function("members_differ"), _get_slot(key, _TP_ITER), holder, members)


def _first_changed(watched: Iterable[Place]) -> str | None:
    return next((f"`{place.label}`" for place in watched if place.changed()), None)


class Guards:
    """What must stay as it is. Before each replay, one native call compares nearly all of it.

    Args:
        watched: Places in Python's memory.
        no_hooks: Dicts of hooks that must stay empty.
        tensors: These must keep their shapes, and their values where they are.
        differentiates: Whether it matters which of them get gradients.
        moving: Those among them that may get other memory.
    """

    def __init__(
        self,
        watched: Iterable[Place],
        no_hooks: list[dict[int, object]],
        tensors: Iterable[Tensor] = (),
        differentiates: bool = False,
        moving: Iterable[Tensor] = (),
    ) -> None:
        by_id, free = {id(tensor): tensor for tensor in tensors}, {*map(id, moving)}
        self._tensors = [tensor for identity, tensor in by_id.items() if identity not in free]
        self._placements = list(map(placement, self._tensors))
        differentiable = by_id.values() if differentiates else []
        self._parameters = [
            t for t in differentiable if isinstance(t, nn.Parameter) or t.requires_grad
        ]
        self.places = [*watched]
        self.places += [Field(each, _REQUIRES_GRAD, "requires_grad") for each in self._parameters]
        # Every new hook takes a number, so these need a look only when that number has moved.
        self._no_hooks, self._hook_number = no_hooks, ClassEntry(RemovableHandle, "next_id", "")
        self._settings = torch_settings()
        self._compile()

    def _compile(self) -> None:
        table, elements = Table(), [place for place in self.places if isinstance(place, Elements)]
        arrays = {each: None if each.changed() else array_words(each.holder) for each in elements}
        self._arrays = [place for place, words in arrays.items() if not words]
        # A dict's entries are compared only once its version has moved.
        by_dict: dict[int, tuple[int | None, Table]] = {}
        # A list's length is a place before its items are, so no list is read past its end.
        for place in (*self.places, self._hook_number):
            holder, rows = place.holder, table
            if type(holder) is dict or (type(holder) is defaultdict and isinstance(place, Entry)):
                if id(holder) not in by_dict:
                    version = version_address(holder)
                    by_dict[id(holder)] = version, Table() if version else table
                rows = by_dict[id(holder)][1]
            if not isinstance(place, Elements):
                _add_comparison(rows, place)
        for setting in self._settings:
            table.check(setting.holder, setting.value)
        table.if_changed([(at, 2**64 - 1, rows) for at, rows in by_dict.values() if at])
        words = list(map(tensor_words, self._tensors))
        table.keep([t.untyped_storage() for t, w in zip(self._tensors, words, strict=True) if w])
        pairs = (pair for each in (*words, *arrays.values()) for pair in each or ())
        (differ := Table()).stop()
        table.if_changed([(at, word, differ) for at, word in pairs])
        self._ask_torch, self._first_difference = not all(words), table.runner()
        if self._ask_torch or self._arrays:
            table = Table()
            table.check(self.broken)
        self.table = table
        """Rows that stop if anything has changed, and at times if it has only been replaced."""

    def broken(self) -> str | None:
        """The name of something that has changed, or None."""
        if (self._ask_torch or self._first_difference()) and (changed := self._changed_value()):
            return changed
        return _first_changed(self._arrays)

    def _changed_value(self) -> str | None:
        """Some object is not the one that was traced, but it may be an equal number or string."""
        if list(map(placement, self._tensors)) != self._placements:
            return MEMORY
        if not self._first_difference():
            return None
        hooks = (t._backward_hooks or t._post_accumulate_grad_hooks for t in self._parameters)
        if any(self._no_hooks) or any(hooks):
            return "a hook"
        if changed := _first_changed([*self.places, *self._settings]):
            return changed
        for place in (*self.places, self._hook_number):
            place.value = place.read()
        self._compile()
        return None
