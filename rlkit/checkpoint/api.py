"""`save`, `read` and `Checkpoint`: the entry points, which put the file's name on every error."""

import contextlib
import io
import os
import pathlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Self, overload

from rlkit.atomic import replace_file
from rlkit.checkpoint import container
from rlkit.checkpoint.decode import Decoder
from rlkit.checkpoint.document import ABSENT, Document
from rlkit.checkpoint.encode import Encoder
from rlkit.checkpoint.paths import Path, show
from rlkit.checkpoint.slots import Slots
from rlkit.errors import CheckpointError

FilePath = str | os.PathLike[str]


@overload
def save(obj: object, path: None = None, *, meta: object = None) -> bytes: ...
@overload
def save(obj: object, path: FilePath, *, meta: object = None) -> None: ...
def save(obj: object, path: FilePath | None = None, *, meta: object = None) -> bytes | None:
    """Save all of `obj`'s state to the file `path`, or return the same bytes if there is none.

    Args:
        obj: Any object. Its attributes are saved, and its functions and classes only named.
        path: A file there is replaced only once the new one is complete and on disk.
        meta: A tree of plain values, arrays and spaces, which can be read back on its own.

    Raises:
        CheckpointError: If a value cannot be stored, or the file cannot be written.
    """
    memory = io.BytesIO()
    failure = "Cannot save" if path is None else f"Cannot save {os.fspath(path)}"
    with _errors_prefixed(failure, " Whatever was there before is unchanged." * (path is not None)):
        meta_encoder, encoder = Encoder("meta", standalone=True), Encoder("state")
        entries = meta_encoder.entries(meta, ("meta",)) | encoder.entries(obj)
        if path is None:
            container.write(memory, entries)
        else:
            replace_file(pathlib.Path(path), lambda file: container.write(file, entries))
    if dropped := [*meta_encoder.dropped, *encoder.dropped]:
        places = "; ".join(f"{show(column)} holds {what}" for column, what in dropped)
        warnings.warn(
            f"Live objects in object arrays cannot be saved, and will load as None: {places}.",
            stacklevel=2,
        )
    return memory.getvalue() if path is None else None


def read(source: FilePath | bytes | bytearray | memoryview) -> "Checkpoint":
    """Open a checkpoint, from a file or from bytes, and verify all of it. Only `meta` is loaded.

    Raises:
        CheckpointError: If it is missing, damaged, of another kind or from a newer rlkit.
    """
    return Checkpoint(source)


class Checkpoint:
    """A verified checkpoint, as `read` returns it.

    It holds its file open until it is closed or collected, so it stays valid when a later save
    takes over the name.
    """

    meta: Any
    """The `meta` that was given to `save`."""

    def __init__(self, source: FilePath | bytes | bytearray | memoryview) -> None:
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"A checkpoint is a path or bytes, not a {type(source).__name__}.")
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given bytes"
        self._failure = f"Cannot load {name}"
        with contextlib.ExitStack() as on_failure:
            with _errors_prefixed(self._failure):
                file = on_failure.enter_context(_open(source))
                self._close = weakref.finalize(self, file.close)
                self._container = container.Container(file)
                self._container.size("state")
            self.meta = self._load("meta", (), ABSENT, {})
            on_failure.pop_all()

    def restore(self, obj: object, at: Sequence[str | int] = ()) -> None:
        """Load into `obj` the saved object, or its part at the attribute path `at`.

        Raises:
            CheckpointError: If the state does not fit `obj`, which is then unchanged.
        """
        self._load("state", _as_path(at), obj, None)

    def build(self, /, at: Sequence[str | int] = (), **slots: object) -> Any:
        """Make a new object from the saved one, or from its part at the attribute path `at`.

        Only registered classes are created. Keywords supply, by attribute name, what the file
        cannot: functions, `_unsaved` attributes, and instances of other classes to load into.

        Raises:
            CheckpointError: If such a keyword is missing or unknown, or a class is not registered.
        """
        return self._load("state", _as_path(at), ABSENT, slots)

    def attributes(self, at: Sequence[str | int] = ()) -> dict[str, Any]:
        """The attributes of the saved object at `at` that are numbers, text or tuples of them.

        They can be read before there is an object to load into, and are not migrated.
        """
        with _errors_prefixed(self._failure):
            path, document = _as_path(at), self._document("state")
            try:
                return document.simple_attributes(path)
            except CheckpointError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise CheckpointError(f"its state is malformed ({error!s:.200}).") from error

    def close(self) -> None:
        """Release the file. Objects that were loaded from it stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, name: str, at: Path, receiver: object, slots: dict[str, Any] | None) -> Any:
        with _errors_prefixed(self._failure):
            return Decoder(self._container, self._document(name), Slots(slots)).load(at, receiver)

    def _document(self, name: str) -> Document:
        if not self._close.alive:
            raise CheckpointError("it has been closed.")
        return Document(name, self._container.read_document(name))


def _open(source: FilePath | bytes | bytearray | memoryview) -> BinaryIO:
    if not isinstance(source, str | os.PathLike):
        return io.BytesIO(bytes(source))
    path = pathlib.Path(source)
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise CheckpointError("it is a folder or a device, not a checkpoint file.")
    return path.open("rb", buffering=0)


def _as_path(at: Sequence[str | int]) -> Path:
    if isinstance(at, str) or not isinstance(at, Sequence):
        raise TypeError(f"`at` is a tuple of names and positions: write ({at!r},).")
    return tuple(at)


@contextlib.contextmanager
def _errors_prefixed(failure: str, after_os_error: str = "") -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{failure}: {error}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"{failure}: {error.strerror or error}.{after_os_error}") from error
    except RecursionError:
        raise CheckpointError(f"{failure}: it is nested too deeply.") from None
