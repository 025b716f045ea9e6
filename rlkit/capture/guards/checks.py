"""Notices when anything that a step depends on in Python has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch._C import TensorBase
from torch.utils.hooks import RemovableHandle

from rlkit.capture.cpu.native import Row, Rows, python_function, table_runner
from rlkit.capture.guards.dict_versions import version_address
from rlkit.capture.guards.tensor_words import array_words, tensor_words
from rlkit.capture.settings import torch_settings
from rlkit.capture.trace.places import (
    MISSING,
    ClassEntry,
    Elements,
    Entry,
    Field,
    Item,
    Length,
    Place,
)

_REQUIRES_GRAD = vars(TensorBase)["requires_grad"]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Guards:
    """What must stay as it is. Before each replay, one native call compares nearly all of it.

    Args:
        places: In Python's memory.
        no_hooks: Dicts of hooks that must stay empty.
        tensors: These must keep their shapes, and their values where they are.
        differentiates: Whether it matters which of them get gradients.
    """

    def __init__(
        self,
        places: Iterable[Place],
        no_hooks: list[dict[int, object]],
        tensors: Iterable[Tensor] = (),
        differentiates: bool = False,
    ) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._layouts = list(map(_layout, self._tensors))
        self._parameters = [
            tensor
            for tensor in self._tensors
            if differentiates and isinstance(tensor, nn.Parameter)
        ]
        self.places = [*places]
        self.places += [Field(each, _REQUIRES_GRAD, "requires_grad") for each in self._parameters]
        # Every new hook takes a number, so these need a look only when that number has moved.
        self._no_hooks, self._hook_number = no_hooks, ClassEntry(RemovableHandle, "next_id", "")
        self._settings = torch_settings()
        self._compile()

    def _compile(self) -> None:
        self._rows = Rows()
        elements = (place for place in self.places if isinstance(place, Elements))
        arrays = {each: None if each.changed() else array_words(each.holder) for each in elements}
        self._arrays = [place for place, words in arrays.items() if not words]
        questions: dict[int, tuple[object, list[Row]]] = {}
        # A list's length is a place before its items are, so no list is read past its end.
        for place in (*self.places, self._hook_number):
            if not isinstance(place, Elements):
                questions.setdefault(id(place.holder), (place.holder, []))[1].append(
                    self._row(place)
                )
        rows: list[Row] = []
        groups = []
        for holder, asked in questions.values():
            if type(holder) is dict and (version := version_address(holder)):
                groups.append((version, asked))
            else:
                rows += asked
        rows.append(self._rows.if_changed(groups))
        words = list(map(tensor_words, self._tensors))
        self._storages = [
            t.untyped_storage() for t, w in zip(self._tensors, words, strict=True) if w
        ]
        rows.append(
            self._rows.words(pair for each in (*words, *arrays.values()) for pair in each or ())
        )
        self._ask_torch = not all(words)
        self._first_difference = table_runner([*rows, *map(self._row, self._settings)])
        natively = not (self._ask_torch or self._arrays)
        self.in_doubt: Callable[[], object] = table_runner(rows) if natively else self.broken
        """A quicker `broken`, which may raise a false alarm and need not see PyTorch's settings."""
        self.settings_in_doubt = table_runner(list(map(self._row, self._settings)))
        """The same for those settings alone."""

    def _row(self, place: Place) -> Row:
        holder, expected = place.holder, 0 if place.value is MISSING else id(place.value)
        if isinstance(place, Entry):
            return python_function("PyDict_GetItem"), id(holder), id(place.key), expected
        if isinstance(place, Item):
            return python_function("PyList_GetItem"), id(holder), place.key, expected
        if isinstance(place, Length):
            size = python_function("PyDict_Size" if place.key is dict else "PyList_Size")
            return size, id(holder), 0, place.value
        if isinstance(place, Field):
            return self._rows.field(place.key, holder, expected)
        return self._rows.members(place.key, holder, place.value)

    def broken(self) -> str | None:
        """The name of something that has changed, or None."""
        if (self._ask_torch or self._first_difference()) and (changed := self._changed_value()):
            return changed
        for place in self._arrays:
            if place.changed():
                return f"`{place.label}`"
        return None

    def _changed_value(self) -> str | None:
        """Some object is not the one that was traced, but it may be an equal number or string."""
        if list(map(_layout, self._tensors)) != self._layouts:
            return "a tensor's memory"
        if not self._first_difference():
            return None
        if any(self._no_hooks) or any(each._backward_hooks for each in self._parameters):
            return "a hook"
        for place in (*self.places, *self._settings):
            if place.changed():
                return f"`{place.label}`"
        for place in (*self.places, self._hook_number):
            place.value = place.read()
        self._compile()
        return None
