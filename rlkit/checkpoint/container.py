"""The bytes of a checkpoint: a safetensors file with a version and checksums in its header.

The safetensors package is not used because it can neither stream nor checksum what it writes.
"""

import io
import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from rlkit.errors import CheckpointError

VERSION = 2
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_DOCUMENT_BYTES = 256 * 2**20
MAX_AXES = 64
CHUNK_BYTES = 4 * 2**20

CODES = {
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
"""What safetensors calls each dtype that it has."""
ITEM_BYTES = {code: getattr(torch, name).itemsize for name, code in CODES.items()}

_SIGNATURE = b'{"__metadata__":{"format":"rlkit-checkpoint","version":"'
_PREAMBLE = re.compile(re.escape(_SIGNATURE) + rb'(\d{1,9})"(?:,"header_crc32":"([0-9a-f]{8})")?')
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


class Entry(NamedTuple):
    """An array to write. `chunks` yields its bytes a piece at a time."""

    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Any]]


def document_entry(document: object) -> Entry:
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    data = text.encode("utf-8", "surrogatepass")
    if len(data) > MAX_DOCUMENT_BYTES:
        raise CheckpointError(
            f"the values outside arrays take {len(data):,} bytes, and the limit is "
            f"{MAX_DOCUMENT_BYTES:,}. Keep bulk data in numeric arrays."
        )
    return Entry("U8", (len(data),), lambda: [data])


def write(file: BinaryIO, entries: Mapping[str, Entry]) -> None:
    """Write the entries in one pass, then go back and fill in their checksums."""
    table, offset = {}, 0
    # Widest items first, so that every array is aligned without gaps, which safetensors forbids.
    for name in sorted(entries, key=lambda name: -ITEM_BYTES[entries[name].dtype]):
        dtype, shape, _ = entries[name]
        end = offset + math.prod(shape) * ITEM_BYTES[dtype]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    checksums = dict.fromkeys(table, 0)
    file.write(_header(table, checksums))
    for name in table:
        for chunk in entries[name].chunks():
            checksums[name] = zlib.crc32(chunk, checksums[name])
            file.write(chunk)
    file.seek(0)
    file.write(_header(table, checksums))


def _header(table: dict[str, Any], checksums: dict[str, int]) -> bytes:
    metadata = {"format": "rlkit-checkpoint", "version": str(VERSION), "header_crc32": "0" * 8}
    metadata["crc32"] = "".join(f"{crc:08x}" for crc in checksums.values())
    text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{len(table):,} separate arrays are more than a checkpoint can list. "
            "Stack small arrays into large ones."
        )
    header = len(text).to_bytes(8, "little") + text
    return header.replace(b'"00000000"', b'"%08x"' % zlib.crc32(header), 1)


class Container:
    """An open checkpoint whose every byte has been checked. Arrays are read on request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        size = file.seek(0, io.SEEK_END)
        self._extents = _parse_table(_read_header(file, size), size)
        scratch = memoryview(bytearray(min(size, CHUNK_BYTES)))
        for name, (_, length, _) in self._extents.items():
            self.read_into(name, *(scratch[: length - n] for n in range(0, length, len(scratch))))

    def size(self, name: str) -> int:
        if name not in self._extents:
            raise CheckpointError(f"it is malformed: the entry {name!r} is missing.")
        return self._extents[name][1]

    def read_document(self, name: str) -> Any:
        if self.size(name) > MAX_DOCUMENT_BYTES:
            raise CheckpointError(f"its {name} is over the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
        data = bytearray(self.size(name))
        self.read_into(name, memoryview(data))
        return _parse_json(data, name)

    def read_into(self, name: str, *targets: memoryview) -> None:
        """Fill flat, writable buffers, which together have exactly `size(name)` bytes."""
        # Checked on every read, since the file may have been overwritten after it was opened.
        (start, _, expected), crc = self._extents[name], 0
        self._file.seek(start)
        for target in targets:
            while target:
                count = self._file.readinto(target[:CHUNK_BYTES])  # type: ignore[attr-defined]
                if not count:
                    raise CheckpointError("it was truncated after it was opened.")
                crc = zlib.crc32(target[:count], crc)
                target = target[count:]
        if crc != expected:
            raise CheckpointError(
                f"it is damaged or altered: the checksum of entry {name[:80]!r} does not match."
            )


def _read_header(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    start = file.read(128)
    match = _PREAMBLE.match(start, 8)
    if match and int(match[1]) > VERSION:
        raise CheckpointError(
            f"it has format version {int(match[1])}, from a newer rlkit; this one reads "
            f"versions up to {VERSION}. Upgrade rlkit."
        )
    if not match or not match[2] or int(match[1]) < 1:
        raise CheckpointError(_explain_start(start))
    length = int.from_bytes(start[:8], "little")
    if not match.end() <= length <= MAX_HEADER_BYTES:
        raise CheckpointError(
            f"it is damaged: its header claims {length:,} bytes (the limit is "
            f"{MAX_HEADER_BYTES:,})."
        )
    if 8 + length > size:
        raise CheckpointError(f"it is truncated: it ends inside its header, at {size:,} bytes.")
    file.seek(0)
    header = file.read(8 + length)
    unsigned = header[: match.start(2)] + b"0" * 8 + header[match.end(2) :]
    if zlib.crc32(unsigned) != int(match[2], 16):
        raise CheckpointError("it is damaged or altered: its header's checksum does not match.")
    return header


def _explain_start(start: bytes) -> str:
    if not start:
        return "it is empty."
    if start[8:].startswith(_SIGNATURE) or (start[8:] and _SIGNATURE.startswith(start[8:])):
        return "it is truncated or damaged at the start of its header."
    if start[8:10] == b'{"' and start[4:8] == bytes(4):
        return "it is a safetensors file, but not an rlkit checkpoint, or its header is damaged."
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            return f"it is {kind}, not an rlkit checkpoint."
    return f"it is not an rlkit checkpoint, or is truncated or damaged: it starts {start[:16]!r}."


def _parse_json(data: bytes | bytearray, name: str) -> Any:
    try:
        return json.loads(data.decode("utf-8", "surrogatepass"))
    except RecursionError:
        raise CheckpointError(f"it is malformed: its {name} is nested too deeply.") from None
    except ValueError as error:
        raise CheckpointError(f"it is malformed: its {name} is not JSON ({error}).") from None


def _parse_table(header: bytes, size: int) -> dict[str, tuple[int, int, int]]:
    """Each entry's start, size and checksum. They must tile the file, so that no byte escapes."""
    table = _parse_json(header[8:], "header")
    extents, offset = {}, 0
    try:
        checksums = table.pop("__metadata__")["crc32"]
        if not re.fullmatch("[0-9a-f]*", checksums) or len(checksums) != 8 * len(table):
            raise ValueError("it needs one checksum for each entry")
        for i, (name, entry) in enumerate(table.items()):
            nbytes = math.prod(check_shape(entry["shape"])) * ITEM_BYTES[entry["dtype"]]
            if entry["data_offsets"] != [offset, offset + nbytes]:
                raise ValueError(f"the offsets of {name!r} do not fit its shape and place")
            extents[name] = len(header) + offset, nbytes, int(checksums[8 * i : 8 * i + 8], 16)
            offset += nbytes
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"its header is malformed: {repr(error)[:200]}.") from None
    if size != (whole := len(header) + offset):
        cause = "truncated" if size < whole else "altered"
        raise CheckpointError(f"it is {cause}: it has {size:,} bytes, and should have {whole:,}.")
    return extents


def check_shape(shape: Any) -> tuple[int, ...]:
    is_short_list = type(shape) is list and len(shape) <= MAX_AXES
    if not (is_short_list and all(type(n) is int and 0 <= n < 2**63 for n in shape)):
        raise ValueError(f"a shape must be a list of at most {MAX_AXES} sizes")
    return tuple(shape)
