"""Turns messages, code and exceptions into bytes for another process, and back."""

import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import cloudpickle
import numpy as np

T = TypeVar("T", covariant=True)

# A smaller array crosses the pipe in less time than two more system calls take.
_SHARED_FROM_BYTES = 8192


def encode(message: tuple[object, ...], shared: int | None = None) -> bytes:
    """Pickle a message, leaving its large arrays in the shared memory with descriptor `shared`.

    Each array carries its own shape and dtype, so none is ever cast or broadcast to fit a slot.
    """
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if shared is None or buffer.raw().nbytes < _SHARED_FROM_BYTES:
            return True
        large.append(buffer.raw())
        return False

    try:
        body = pickle.dumps(message, 5, buffer_callback=in_band)
    except (pickle.PicklingError, AttributeError, TypeError):  # lambdas and local classes
        large.clear()
        body = cloudpickle.dumps(message, 5, buffer_callback=in_band)
    if shared is None or not large:
        return body
    offset = 0
    for view in large:
        while view.nbytes:
            written = os.pwrite(shared, view, offset)
            view, offset = view[written:], offset + written
    return pickle.dumps([body, *(view.nbytes for view in large)], 5)


def decode(data: bytes, shared: int | None = None) -> Any:
    """The message that `encode` was given. It shares no memory with the sender."""
    message = pickle.loads(data)
    if shared is None or type(message) is tuple:
        return message
    body, *sizes = message
    buffers, offset = [np.empty(size, np.uint8) for size in sizes], 0
    for buffer in buffers:
        view = memoryview(buffer.data)
        while view.nbytes:
            read = os.preadv(shared, [view], offset)
            view, offset = view[read:], offset + read
    return pickle.loads(body, buffers=buffers)


class Packed(Generic[T]):
    """A value, lambdas and all, that is pickled now and opened when its receiver chooses.

    `refer(part)` returns None to pickle a part of it, or the index in `open`'s `referents` of
    the object that takes the part's place.
    """

    def __init__(self, value: T, refer: Callable[[object], int | None] = lambda _: None) -> None:
        class Pickler(cloudpickle.Pickler):
            persistent_id = staticmethod(refer)

        Pickler(memory := io.BytesIO()).dump(value)
        self._data = np.frombuffer(memory.getvalue(), np.uint8)  # arrays cross in shared memory

    def open(self, referents: Sequence[object] = ()) -> T:
        class Unpickler(pickle.Unpickler):
            persistent_load = referents.__getitem__

        return Unpickler(io.BytesIO(self._data.data)).load()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and np.array_equal(self._data, other._data)


class Notice(NamedTuple):
    """A warning on its way to the parent, which may lack the module that defines its class."""

    message: str
    classes: list[tuple[str, str]]
    """The module and name of that class, and of each of its bases."""

    @classmethod
    def of(cls, category: type[Warning], message: str) -> "Notice":
        bases = (each for each in category.__mro__ if issubclass(each, Warning))
        return cls(message, [(each.__module__, each.__name__) for each in bases])

    def category(self) -> Any:
        """The first of them that this process has imported."""
        found = (getattr(sys.modules.get(module), name, None) for module, name in self.classes)
        return next(filter(None, found))


class Failure:
    """An exception on its way to the parent, which may be unable to rebuild it."""

    def __init__(self, error: BaseException, origin: str) -> None:
        self.summary = f"{type(error).__name__}: {error}"
        self.note = f"{origin}:\n{''.join(traceback.format_exception(error))}"
        self._pickled = b""
        with suppress(Exception):
            self._pickled = cloudpickle.dumps(error)

    def rebuild(self) -> Exception:
        """The exception, or a `RuntimeError` in its place, with the child's traceback as a note."""
        try:
            error = pickle.loads(self._pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(self.note)
        return error
