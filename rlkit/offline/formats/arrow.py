"""Parquet and Arrow files as batches, and Arrow's arrays as NumPy's.

pyarrow hands the metadata of an extension type to whichever library has registered it, and some
unpickle that. So pyarrow never sees an extension type here, only the plain type that stores it.
"""

import base64
import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.errors import DatasetError
from rlkit.extras import require
from rlkit.offline.log import Log, reported_as
from rlkit.spaces import Columns, object_array, tree_map
from rlkit.spaces.columns import MAX_DEPTH

PARQUET, ARROW = b"PAR1", b"ARROW1"
MAX_FOOTER_BYTES = 2**28
_BATCH_BYTES = 2**22
_SCHEMA, _HIDDEN_SCHEMA = b"ARROW:schema", b"rlkit:schema"
_EXTENSION, _HIDDEN_EXTENSION = b"ARROW:extension:name", b"rlkit:extension:name"
_TENSORS = (b"arrow.fixed_shape_tensor", b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_BYTES = {"BOOLEAN": 1, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2, "INT32": 4, "FLOAT": 4}


class RowError(DatasetError):
    """A fault in one row of an array. Its text is to follow the name of the column."""

    def __init__(self, row: int, fault: str, keys: tuple[str, ...] = ()) -> None:
        super().__init__(fault)
        self.row, self.keys = row, keys

    def of(self, column: str) -> str:
        return f"{'.'.join((column, *self.keys))!r} {self}"


def pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "offline", "A dataset in Parquet or Arrow")


def _reported() -> contextlib.AbstractContextManager[None]:
    errors = (pyarrow().ArrowException, OSError, ValueError, OverflowError)
    return reported_as("it is cut off or damaged", *errors)


def _footer(path: Path, magic: bytes) -> bytes:
    """The end of a file in either format: its metadata, the length of that, and the magic."""
    size, tail = path.stat().st_size, 4 + len(magic)
    with path.open("rb") as file:
        file.seek(max(size - tail, 0))
        end = file.read()
        length = int.from_bytes(end[:4], "little") + tail
        if end[4:] != magic or length > size:
            raise DatasetError(f"it is cut off or encrypted: it does not end in {magic.decode()}.")
        if length > MAX_FOOTER_BYTES:
            raise DatasetError(f"its metadata is over the limit of {MAX_FOOTER_BYTES:,} bytes.")
        file.seek(size - length)
        return file.read()


def _is_plain_text(chunk: Any) -> bool:
    """Whether it is text that pyarrow can give as a dictionary, as it cannot after DELTA."""
    return chunk.physical_type == "BYTE_ARRAY" and "DELTA" not in "".join(chunk.encodings)


class ParquetFile:
    """Opening one refuses it if the sizes that it declares are past the log's limit.

    Attributes:
        schema: Of the batches.
        stored: The fields as the writer had them, with their metadata, by name.
    """

    def __init__(self, path: Path, log: Log) -> None:
        pa, self._path = pyarrow(), path
        footer = _footer(path, PARQUET).replace(_SCHEMA, _HIDDEN_SCHEMA)
        with _reported():
            self._metadata = self._open(pa.BufferReader(PARQUET + footer)).metadata
            groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
            self._sizes = [(group.num_rows, self._size(group)) for group in groups]
            log.reserve(sum(size for _, size in self._sizes))
            columns = range(self._metadata.num_columns)
            self._texts = [n for n in columns if all(_is_plain_text(g.column(n)) for g in groups)]
            self.schema = self._open(pa.BufferReader(b""), metadata=self._metadata).schema_arrow
            self.stored: dict[str, Any] = {}
            if text := (self._metadata.metadata or {}).get(_HIDDEN_SCHEMA):
                data = base64.b64decode(text).replace(_EXTENSION, _HIDDEN_EXTENSION)
                self.stored = {each.name: each for each in pa.ipc.read_schema(pa.py_buffer(data))}

    def _open(self, source: object, **options: object) -> Any:
        parquet = pyarrow("pyarrow.parquet")
        return parquet.ParquetFile(source, arrow_extensions_enabled=False, **options)

    def _size(self, group: Any) -> int:
        """About the bytes of a row group in memory. Runs of one value take none in the file."""
        size = 0
        for number in range(group.num_columns):
            chunk, column = group.column(number), self._metadata.schema.column(number)
            each = _BYTES.get(column.converted_type) or _BYTES.get(column.physical_type, 8)
            size += max(chunk.total_uncompressed_size, chunk.num_values * max(each, column.length))
        return size

    def batches(self) -> Iterator[Any]:
        with self._path.open("rb") as source, _reported():
            # As dictionaries, a long text that many rows repeat is held once.
            file = self._open(source, metadata=self._metadata, read_dictionary=self._texts)
            for number, (rows, size) in enumerate(self._sizes):
                most = max(1, rows * _BATCH_BYTES // max(size, _BATCH_BYTES))
                yield from file.iter_batches(most, [number], use_threads=False)


def read_whole(path: Path, log: Log) -> tuple[Any, dict[str, Any]]:
    """A small Parquet or Arrow file as a table, and its fields as the writer had them."""
    pa = pyarrow()
    if path.suffix == ".parquet":
        file = ParquetFile(path, log)
        batches = list(file.batches())
        return pa.Table.from_batches(batches, None if batches else file.schema), file.stored
    if _EXTENSION in _footer(path, ARROW):
        raise DatasetError("it has an extension type, which could run code, and is not read.")
    log.reserve(path.stat().st_size)
    with path.open("rb") as source, _reported():
        table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
    log.reserve(table.nbytes)
    return table, {field.name: field for field in table.schema}


def to_columns(array: Any, stored: Any = None, depth: int = 0) -> Columns:
    """Lists become axes, and structs dicts. `stored` is the array's field as it was written.

    Raises:
        RowError: For a null, lists of several lengths, or a type that is no number or text.
    """
    pa, kind = pyarrow(), array.type
    metadata = (stored is not None and stored.metadata) or {}
    extension = metadata.get(_HIDDEN_EXTENSION)
    if depth > MAX_DEPTH:
        raise DatasetError(f"a column is nested more than {MAX_DEPTH} levels deep.")
    if extension and extension not in (*_TENSORS, b"arrow.uuid"):
        name = extension.decode(errors="replace")
        raise RowError(0, f"has the extension type {name!r:.80}, which is not read.")
    if array.null_count:
        row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
        raise RowError(row, "is null. Fill it in, or leave the row out.")
    if pa.types.is_struct(kind):
        columns = {}
        for key, part, field in _fields(array, stored):
            try:
                columns[key] = to_columns(part, field, depth + 1)
            except RowError as error:
                raise RowError(error.row, str(error), (key, *error.keys)) from None
        return columns
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if not pa.types.is_map(kind):
            return _shaped(_from_lists(array, depth), metadata)
    elif pa.types.is_dictionary(kind):
        used, places = np.unique(array.indices.to_numpy(), return_inverse=True)
        values = to_columns(array.dictionary.take(used), None, depth + 1)
        return tree_map(lambda each: each[places], values)
    elif pa.types.is_decimal(kind):
        if kind.scale:
            return np.array(array.cast(pa.float64()))
        # Databases export their integers so, and a float would make two long ids one.
        whole = object_array(list(map(int, array.to_pylist())))
        with contextlib.suppress(OverflowError):
            return whole.astype(np.int64)
        return whole
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    elif pa.types.is_timestamp(kind) or pa.types.is_date(kind):  # as text that sorts by time
        return np.datetime_as_string(array.to_numpy(zero_copy_only=False)).astype(object)
    elif not pa.types.is_nested(kind):
        with _reported():
            return object_array(
                (array.cast("str") if pa.types.is_time(kind) else array).to_pylist()
            )
    raise RowError(0, f"is of the type {kind!s:.80}, which is not read.")


def to_any_columns(array: Any, stored: Any = None) -> Columns:
    """For what learning does not read. Rows that make no array are objects, and nulls None."""
    with contextlib.suppress(RowError):
        return to_columns(array, stored)
    if pyarrow().types.is_struct(array.type):
        return {key: to_any_columns(part, field) for key, part, field in _fields(array, stored)}
    with _reported():
        return object_array(_objects(array))


def _objects(array: Any) -> list[Any]:
    """Like `to_pylist`, but times are as `to_columns` gives them, and texts are not copied."""
    pa, kind = pyarrow(), array.type
    if array.null_count:
        found = iter(_objects(array.drop_null()))
        return [next(found) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if pa.types.is_map(kind):
        pairs = _objects(pa.ListArray.from_arrays(array.offsets, array.values))
        return [[tuple(pair.values()) for pair in row] for row in pairs]
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        items = iter(_objects(array.flatten()))
        return [list(itertools.islice(items, n)) for n in array.value_lengths().to_pylist()]
    if pa.types.is_struct(kind):
        parts = {key: _objects(part) for key, part, _ in _fields(array, None)}
        return [{key: part[row] for key, part in parts.items()} for row in range(len(array))]
    return array.to_pylist() if pa.types.is_nested(kind) else to_columns(array).tolist()


def _fields(array: Any, stored: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the values and the stored field of each part of a struct."""
    keys = [field.name for field in array.type]
    if len(set(keys)) < len(keys):
        raise DatasetError(f"a struct has one name twice among {keys!r:.200}.")
    is_struct = stored is not None and pyarrow().types.is_struct(stored.type)
    fields = {field.name: field for field in stored.type} if is_struct else {}
    return zip(keys, array.flatten(), map(fields.get, keys), strict=True)


def _from_lists(array: Any, depth: int) -> Columns:
    lengths = array.value_lengths().to_numpy()
    sizes, counts = np.unique(lengths, return_counts=True)
    width = int(sizes[counts.argmax()]) if len(array) else 0
    if len(sizes) > 1:
        row = int((lengths != width).argmax())
        raise RowError(row, f"is ragged: it has {lengths[row]} values, and other rows {width}.")
    try:
        inner = to_columns(array.flatten(), None, depth + 1)
    except RowError as error:
        fault = str(error).replace("is null", "holds a null", 1)
        raise RowError(error.row // max(width, 1), fault, error.keys) from None
    return tree_map(lambda values: values.reshape(len(array), width, *values.shape[1:]), inner)


def _shaped(values: Columns, metadata: dict[bytes, bytes]) -> Columns:
    """Flat rows in the shape that a tensor type, or Minari, notes beside them as plain text."""
    text = metadata.get(b"ARROW:extension:metadata") or b"[%b]" % metadata.get(b"shape", b"null")
    try:
        about = json.loads(text)
    except (ValueError, RecursionError):  # Older versions of Ray pickle it. Rows then stay flat.
        return values
    shape: Any = about.get("shape") if type(about) is dict else about
    is_shape = type(shape) is list and all(type(n) is int and n > 0 for n in shape)
    if not is_shape or type(values) is dict or values.shape[1:] != (math.prod(shape),):
        return values
    axes = list(range(len(shape)))
    order = (type(about) is dict and about.get("permutation")) or axes
    with reported_as("the shape of a tensor is damaged", TypeError, ValueError):
        return values.reshape(len(values), *shape).transpose(0, *(axis + 1 for axis in order))
