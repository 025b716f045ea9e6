"""Move NumPy arrays and tensors to and from the entries of a container, without whole copies."""

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlkit.checkpoint.container import CHUNK_BYTES, CODES, Container, Entry, check_shape

_DTYPE = re.compile(r"[<>|][biufcSUMm]\d{1,9}(\[\w{1,12}\])?|\|O", re.ASCII)
TORCH_DTYPES = {name: getattr(torch, name) for name in (*CODES, "complex128")}


def is_storable(dtype: np.dtype) -> bool:
    return _DTYPE.fullmatch(dtype.str) is not None


def parse_dtype(text: str) -> np.dtype:
    if not _DTYPE.fullmatch(text):
        raise ValueError(f"unknown dtype {text!r}")
    return np.dtype(text)


def torch_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def array_entry(array: np.ndarray) -> Entry:
    def chunks() -> Iterator[np.ndarray]:
        return (np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in _pieces(array))

    code = None if array.dtype.str[0] == ">" else CODES.get(array.dtype.name)
    return Entry(code, array.shape, chunks) if code else Entry("U8", (array.nbytes,), chunks)


def tensor_entry(tensor: torch.Tensor) -> Entry:
    def chunks() -> Iterator[np.ndarray]:
        # One dense CPU buffer serves any strides and device. A new one for each piece would
        # fragment the heap.
        size = min(tensor.numel(), CHUNK_BYTES // tensor.itemsize)
        staging = torch.empty(size, dtype=tensor.dtype, device="cpu")
        for piece in _pieces(tensor.detach()):
            dense = staging[: piece.numel()]
            dense.view(piece.shape).copy_(piece)
            yield dense.view(torch.uint8).numpy()

    code = CODES.get(torch_dtype_name(tensor.dtype))
    shape = tuple(tensor.shape)
    return Entry(code, shape, chunks) if code else Entry("U8", (tensor.nbytes,), chunks)


def _pieces(array: Any) -> Iterator[Any]:
    """Views of about CHUNK_BYTES that cover an array or a tensor in row-major order."""
    if array.nbytes == 0:
        return
    if array.nbytes <= CHUNK_BYTES or array.ndim == 0:
        yield array
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in range(len(array)):
            yield from _pieces(array[row, ...])


def read_array(container: Container, name: str, dtype: np.dtype, shape: object) -> np.ndarray:
    if dtype.hasobject or dtype.itemsize == 0:
        raise ValueError(f"an array of dtype {dtype} cannot be read from bytes")
    array = np.empty(_checked(container, name, shape, dtype.itemsize), dtype)
    if array.size:
        container.read_into(name, array.reshape(-1).view(np.uint8).data)
        check_items(array)
    return array


def read_tensor(container: Container, name: str, dtype: torch.dtype, shape: object) -> torch.Tensor:
    shape = _checked(container, name, shape, dtype.itemsize)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.numel():
        container.read_into(name, tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


def check_items(array: np.ndarray) -> None:
    """Refuse text that Python could not make a string of."""
    if array.dtype.kind == "U":
        points = array.reshape(-1).view(array.dtype.str[0] + "u4")
        if points.max() > sys.maxunicode:
            raise ValueError("a string array holds something that is not a character")


def _checked(container: Container, name: str, shape: object, item_bytes: int) -> tuple[int, ...]:
    """The shape, once it is known to need no more memory than the file holds for it."""
    shape = check_shape(shape)
    if math.prod(shape) * item_bytes != container.size(name):
        raise ValueError(f"shape {shape} does not fit the {container.size(name):,} stored bytes")
    return shape
