"""Compare trees exactly, and take checkpoints apart by the documented layout alone."""

import collections
import json
import struct
import zlib

import numpy as np
import torch

from rlkit import checkpoint


class Thing:
    """Not registered, so it loads only in place."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


@checkpoint.register
class Known(Thing):
    pass


def copy_of(value):
    return checkpoint.read(checkpoint.save(value)).build()


def load(saved, into):
    checkpoint.read(checkpoint.save(saved)).restore(into)
    return into


def objects(*items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


def exact(value):
    """A form that is equal only for values of the same types, order and bits."""
    cls = type(value)
    if cls is float:
        return cls, struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic):
        data = [exact(x) for x in value.flat] if value.dtype == object else value.tobytes()
        return cls, value.dtype.str, value.shape, data
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        return cls, value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, dict):
        return cls, [(exact(k), exact(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return cls, getattr(value, "maxlen", None), [exact(x) for x in value]
    if isinstance(value, Thing):
        return cls, exact(vars(value))
    return cls, value


def unpack(data):
    """The header's metadata, its table, and the bytes of each entry."""
    start = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:start])
    metadata = table.pop("__metadata__")
    body = data[start:]
    return metadata, table, {name: body[slice(*e["data_offsets"])] for name, e in table.items()}


def sign(metadata, table, blobs):
    checksums = "".join(f"{zlib.crc32(blob):08x}" for blob in blobs.values())
    metadata = {**metadata, "header_crc32": "0" * 8, "crc32": checksums}
    text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":")).encode()
    header = len(text).to_bytes(8, "little") + text
    header = header.replace(b"0" * 8, b"%08x" % zlib.crc32(header), 1)
    return header + b"".join(blobs.values())


def document_of(data, name="state"):
    return json.loads(unpack(data)[2][name])


def with_entry(data, name, content):
    """A validly signed checkpoint in which one byte entry, such as a document, is replaced."""
    metadata, table, blobs = unpack(data)
    blobs[name] = content if isinstance(content, bytes) else json.dumps(content).encode()
    table[name] = {"dtype": "U8", "shape": [len(blobs[name])]}
    offset = 0
    for key, blob in blobs.items():
        table[key]["data_offsets"] = [offset, offset + len(blob)]
        offset += len(blob)
    return sign(metadata, table, blobs)
