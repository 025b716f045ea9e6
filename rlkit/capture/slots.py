"""The tensors that a step leaves in Python: each `.grad`, and the weights that norm hooks set.

A replay writes them to fixed memory, which all traces share. That memory itself is lent out as the
`.grad`, so the usual call copies nothing. Once the user is seen to keep a gradient, which the next
call would overwrite, it is theirs, and they get copies from then on.
"""

import sys
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rlkit.capture.assignments import Assignments
from rlkit.capture.guards.checks import add_field_check
from rlkit.capture.guards.tensor_words import present_words, reference_words, tensor_words
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.table import Table
from rlkit.capture.trace.operations import address_of, placement
from rlkit.capture.trace.places import GRAD, Place


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


class _Store:
    """The memory behind one place."""

    era = 0
    """Counts the times that any store has stopped lending."""

    def __init__(self, place: Place, like: Tensor) -> None:
        self.place, self.memory = place, torch.zeros_like(like)
        self.lent: Tensor | None = None
        if place.key is GRAD and like.numel():
            # With a storage of its own, so that only the user's references to it are counted.
            self.lent = torch.from_dlpack(self.memory)
            self._storage = self.lent.untyped_storage()  # native checks read its count
            self._placement, self._alone = placement(self.lent), self._references()

    def _references(self) -> tuple[int, int, int]:
        """How often Python and PyTorch refer to the lent tensor, and to its memory."""
        assert self.lent is not None
        uses = torch._C._storage_Use_Count(self.lent.untyped_storage()._cdata)
        return sys.getrefcount(self.lent), self.lent._use_count(), uses  # type: ignore[attr-defined]

    def is_moved(self) -> bool:
        """Whether the tensor that was lent has other memory now, as after `grad.data = ...`."""
        return self.lent is not None and placement(self.lent) != self._placement

    def is_kept(self) -> bool:
        """Whether the user has moved the tensor that was lent, or refers to it."""
        if self.lent is None or self.is_moved():
            return self.lent is not None
        if is_there := self.place.read() is self.lent:
            self.place.write(None)
        kept = self._references() != self._alone
        if is_there:
            self.place.write(self.lent)
        return kept

    def stop_lending(self) -> None:
        self.memory, self.lent = torch.zeros_like(self.memory), None
        _Store.era += 1

    def give(self) -> None:
        self.place.write(self.memory.clone() if self.lent is None else self.lent)


_STORES: weakref.WeakValueDictionary[tuple[int, object], _Store] = weakref.WeakValueDictionary()


def _words_of(store: _Store) -> list[tuple[int, int]] | None:
    """The words of memory that change if the lent tensor is moved or kept, with their values."""
    assert store.lent is not None
    layout, counts = tensor_words(store.lent), reference_words(store.lent)
    return [*layout, *present_words(counts)] if layout and counts else None


def _store_for(place: Place, like: Tensor) -> _Store:
    store = _STORES.get(place.identity)
    if store is None or _kind(store.memory) != _kind(like):
        store = _STORES[place.identity] = _Store(place, like)
    return store


@dataclass
class _Slot:
    """What one trace does with one place."""

    place: Place
    was_set: bool
    store: _Store | None = None
    memory: Tensor | None = None
    is_read: bool = False
    """Whether the step uses the tensor that it finds there."""
    is_replaced: bool = False
    is_cleared: bool = False


class Slots:
    """The places in which one trace finds tensors, or None, and leaves others."""

    def __init__(self, places: Sequence[Place] = (), assigned: Sequence[Tensor] = ()) -> None:
        self.assignments = Assignments(assigned)
        self._slots = [_Slot(place, place.read() is not None) for place in places]
        # A usual call needs no copies. These hold for such calls, as long as the era lasts.
        self._era = -1
        self._is_unusual: Callable[[], int] = lambda: 1
        self._usually: list[Callable[[], object]] = []
        self._afterwards: list[Callable[[], object]] = []
        for slot in self._slots:
            if (store := _STORES.get(slot.place.identity)) and store.is_kept():
                store.stop_lending()
            if slot.was_set:
                slot.store = _store_for(slot.place, slot.place.read())
                slot.memory = slot.store.memory
                if slot.place.read() is not slot.store.lent:
                    slot.memory.copy_(slot.place.read().detach())

    def __bool__(self) -> bool:
        return bool(self._slots or self.assignments.tensors)

    @contextmanager
    def borrowed(self) -> Iterator[list[Tensor | None]]:
        """Within it, a run in Python finds the fixed memory in the places. Yields what it finds."""
        originals = [slot.place.read() for slot in self._slots]
        found = [
            s.memory.detach() if s.was_set and s.memory is not None else None for s in self._slots
        ]
        for slot, tensor in zip(self._slots, found, strict=True):
            slot.place.write(tensor)
        try:
            with self.assignments.borrowed():
                yield found
        finally:
            for slot, tensor in zip(self._slots, originals, strict=True):
                slot.place.write(tensor)

    def plan(self, found: list[Tensor | None], external: Container[int]) -> None:
        """Note what the traced run has left in the places. It did not make `external` memory."""
        self.assignments.plan(external)
        for slot, old in zip(self._slots, found, strict=True):
            new = slot.place.read()
            slot.is_read = old is not None and address_of(old) in external
            slot.is_cleared = new is None and old is not None
            slot.is_replaced = new is not None and new is not old
            if slot.is_replaced:
                if slot.place.key is GRAD and (new.requires_grad or address_of(new) in external):
                    raise Unsupported("it sets `grad` to a tensor that is shared, or has a graph")
                slot.store = _store_for(slot.place, new.detach())
                slot.memory = slot.store.memory

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those whose gradients are among the places, and the fixed memory of all places."""
        leaves = [slot.place.holder for slot in self._slots if slot.place.key is GRAD]
        return leaves, [slot.memory for slot in self._slots if slot.memory is not None]

    def store(self) -> None:
        """Copy the new tensors that a run in Python has left to the fixed memory."""
        self.assignments.store()
        for slot in self._slots:
            if slot.is_replaced and slot.memory is not None and slot.place.read() is not None:
                slot.memory.copy_(slot.place.read().detach())

    def _note_as_usual(self) -> None:
        """Have one native call confirm that all is as now: the places, and who refers to them."""
        table, stop = Table(), Table()
        words = [_words_of(slot.store) for slot in self._slots if slot.store]
        if all(words):
            for slot in self._slots:
                add_field_check(table, slot.place, id(slot.place.read()))
            stop.stop()
            table.if_changed([(at, word, stop) for each in words for at, word in each or ()])
            self._is_unusual, self._usually, self._era = (
                table.runner(),
                self._afterwards,
                _Store.era,
            )

    def begin(self) -> bool:
        """Get ready for a replay. False if the places do not suit this trace."""
        if self.assignments.tensors and not self.assignments.begin():
            return False
        if self._era == _Store.era and not self._is_unusual():
            self._afterwards = self._usually
            return True
        self._afterwards, is_usual = [], True
        for slot in self._slots:
            store, place = slot.store, slot.place
            if (place.read() is not None) != slot.was_set:
                return False
            if store is None:
                continue
            is_lent = store.lent is not None and place.read() is store.lent
            stays = is_lent and not (slot.is_replaced or slot.is_cleared)
            if store.is_moved() if stays else store.is_kept():
                store.stop_lending()
            if store.memory is not slot.memory:
                return False
            if slot.is_read and not is_lent:
                if _kind(place.read()) != _kind(store.memory):
                    return False
                store.memory.copy_(place.read().detach())
                if not slot.is_replaced:
                    self._afterwards.append(partial(place.read().detach().copy_, store.memory))
            if slot.is_cleared:
                self._afterwards.append(partial(place.write, None))
            elif slot.is_replaced and not is_lent:
                self._afterwards.append(store.give)
            is_usual &= store.lent is not None and (is_lent or not slot.was_set)
        if is_usual:
            self._note_as_usual()
        return True

    def end(self) -> None:
        """After a replay, leave in the places what the step would have left."""
        afterwards, self._afterwards = self._afterwards, []
        for action in afterwards:
            action()
        if self.assignments.tensors:
            self.assignments.end()
