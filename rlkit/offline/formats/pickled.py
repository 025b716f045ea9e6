"""RLlib's compressed columns: base64 of an LZ4 frame of a pickle.

The pickle is never loaded. Its opcodes are read as data, and only those that describe plain NumPy
arrays, alone or in dicts and tuples, are understood.
"""

import base64
import math
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlkit.data.hdf5 import in_native_order
from rlkit.errors import DatasetError
from rlkit.extras import require
from rlkit.offline.log import reported_as
from rlkit.spaces.columns import MAX_DEPTH, Columns

MAX_BYTES = 2**30
MAX_OPCODES = 100_000
PLAIN_DTYPE = r"b1|[iu][1248]|f[248]"
"""NumPy's codes for the types that are read from RLlib's arrays."""
_STEP = 2**20

_LITERALS = re.compile(r"(SHORT_)?BIN(INT\d?|UNICODE8?|BYTES8?|STRING)|BYTEARRAY8|LONG1")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NAMES = re.compile(
    r"numpy (dtype|ndarray)|numpy\._?core\.(numeric _frombuffer|multiarray _reconstruct)"
    r"|_codecs encode|collections OrderedDict"
)


@dataclass
class _Call:
    """A call that the pickle asks for, and that is never made. With no arguments, just a name."""

    name: str
    arguments: Any = None
    state: Any = None


def is_packed(value: object) -> bool:
    """Whether it is a text that begins as a compressed column does."""
    return type(value) is str and value.startswith("BCJNG")


def unpack(text: str, reserve: Callable[[int], None]) -> Columns:
    """The message of a `DatasetError` is to follow the name of the column."""
    data = _decompress(text, reserve)
    errors = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
    with reported_as("is not the pickle of an array", *errors):
        return _Arrays(len(data)).build(_parse(data), 0)


def _decompress(text: str, reserve: Callable[[int], None]) -> bytearray:
    try:
        packed = base64.b64decode(text, validate=True)
    except ValueError:
        packed = b""
    if not packed.startswith(b"\x04\x22\x4d\x18"):
        raise DatasetError(f"is the text {text[:40]!r}, not a list or a compressed column.")
    frame = require("lz4.frame", "offline", "A compressed column")
    decompressor, data = frame.LZ4FrameDecompressor(), bytearray()
    with reported_as("is compressed, and damaged", RuntimeError):
        declared = frame.get_frame_info(packed)["content_size"]
        while not decompressor.eof:
            if (size := max(declared, len(data))) > MAX_BYTES:
                raise DatasetError(f"unpacks to more than the limit of {MAX_BYTES:,} bytes.")
            try:
                reserve(size)
            except DatasetError as error:
                raise DatasetError(f"is too large: {error}") from None
            part = decompressor.decompress(packed, min(_STEP, declared + 64) if declared else _STEP)
            if not part and not decompressor.eof:
                raise DatasetError("is compressed, and cut off.")
            data += part
            packed = b""
    return data


def _parse(data: bytearray) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int) -> list[Any]:
        if not 0 <= count <= len(stack):
            raise ValueError("its stack is empty")
        return [stack.pop() for _ in range(count)][::-1]

    for count, (opcode, argument, _) in enumerate(pickletools.genops(bytes(data))):
        if count > MAX_OPCODES:
            raise _refusal(f"more than {MAX_OPCODES:,} opcodes")
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if _LITERALS.fullmatch(name):
                stack.append(argument)
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(pop(int(name[5:] or len(stack) - marks.pop()))))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS" as name:
                items = pop(2 if name == "SETITEM" else len(stack) - marks.pop())
                if any(type(key) is not str for key in items[::2]):
                    raise _refusal("a key that is not a string")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                name = " ".join(pop(2)) if argument is None else argument
                if not _NAMES.fullmatch(name):
                    raise _refusal(repr(name.replace(" ", ".")[:80]))
                stack.append(_Call(name.split()[1]))
            case "REDUCE":
                function, arguments = pop(2)
                is_dict = function.name == "OrderedDict" and arguments == ()
                stack.append({} if is_dict else _Call(function.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case name:
                raise _refusal(f"the opcode {name}")
    (result,) = stack
    return result


class _Arrays:
    """Builds what was parsed, but no more of it than the pickle holds: its parts can repeat."""

    def __init__(self, size: int) -> None:
        self.bytes_left, self.nodes_left = size, MAX_OPCODES

    def build(self, node: object, depth: int) -> Columns:
        self.nodes_left -= 1
        if depth > MAX_DEPTH or self.nodes_left < 0:
            raise _refusal(f"more than {MAX_DEPTH} levels or {MAX_OPCODES:,} parts")
        match node:
            case dict() | tuple():
                items = node.items() if type(node) is dict else enumerate(node)
                return {str(key): self.build(part, depth + 1) for key, part in items}
            case _Call("_frombuffer", (data, dtype, shape, "C" | "F" as order)):
                return self.array(data, dtype, shape, order)
            case _Call(
                "_reconstruct", (_Call("ndarray", None), *_), (_, shape, dtype, fortran, data)
            ):
                return self.array(data, dtype, shape, "F" if fortran else "C")
        raise _refusal("something else")

    def array(
        self, data: Any, kind: object, shape: tuple[int, ...], order: Literal["C", "F"]
    ) -> np.ndarray:
        match kind:
            case _Call("dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as ends, *_)):
                if not re.fullmatch(PLAIN_DTYPE, code):
                    raise _refusal(f"an array of type {code!r:.40}")
                dtype = np.dtype(ends + code)
            case _:
                raise _refusal("an array with no plain type")
        match data:
            case str(text) | _Call("encode", (str(text), "latin1")):  # Protocols before 3.
                data = text.encode("latin1")
        if len(shape) > MAX_DEPTH or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("its shape is wrong")
        self.bytes_left -= len(data)
        if math.prod(shape) * dtype.itemsize != len(data) or self.bytes_left < 0:
            raise ValueError("its shape does not match its bytes")
        values = np.frombuffer(data, dtype).reshape(shape, order=order)
        return in_native_order(values.view(np.uint8) != 0 if dtype.kind == "b" else values.copy())


def _refusal(what: str) -> DatasetError:
    return DatasetError(
        f"is a pickle that holds {what}. Only plain NumPy arrays are read, and nothing was run. "
        "Write the data again with no compressed columns."
    )
