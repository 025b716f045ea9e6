"""The words of memory that decide where a tensor's values are, for guards to read natively.

Asking PyTorch for each address would cost more than a small step. Its structures are private, so
they are not assumed: each word is found by its known value in a sample tensor, and then confirmed
on the tensor itself. Where that fails, guards ask PyTorch, or NumPy for an array.
"""

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

# For each word: the structure that holds it, its value, and how many words to search.
_Word = tuple[int, int, int]
_SMALL_ARRAY_BYTES = 512


def _expected(tensor: Tensor) -> list[_Word]:
    """In an order in which each word proves that the structure of the next is still alive."""
    storage = tensor.untyped_storage()
    return [
        (id(tensor), tensor._cdata, 4),
        (tensor._cdata, storage._cdata, 4),
        (tensor._cdata, int(tensor.storage_offset()), 20),
        (storage._cdata, storage.data_ptr(), 4),
    ]


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


@functools.cache
def _offsets() -> list[int] | None:
    sample = torch.zeros(100)[37:]
    found = [
        [offset for offset in range(0, 8 * span, 8) if _read(start + offset) == value]
        for start, value, span in _expected(sample)
    ]
    return [offsets[0] for offsets in found] if all(len(each) == 1 for each in found) else None


def tensor_words(tensor: Tensor) -> list[tuple[int, int]] | None:
    """Addresses and their present values, to be compared in order, with the storage kept alive."""
    offsets = _offsets()
    if offsets is None or tensor.layout != torch.strided or tensor.ndim > 5:
        return None
    pairs = zip(_expected(tensor), offsets, strict=True)
    words = [(start + offset, value) for (start, value, _), offset in pairs]
    # Before the storage offset lie the number of dimensions, five sizes and five strides.
    rank = words[2][0] - 8 * 11
    words.append((rank, tensor.ndim))
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        words += [(rank + 8 * (1 + dim), size), (rank + 8 * (6 + dim), stride)]
    return words if all(_read(address) == value for address, value in words) else None


def array_words(array: np.ndarray) -> list[tuple[int, int]] | None:
    """Likewise all of a small NumPy array: its header, its shape and strides, and its elements."""
    if array.nbytes > _SMALL_ARRAY_BYTES or array.nbytes % 8 or not array.flags.c_contiguous:
        return None
    # By NumPy's C API, its fields are data, nd, dimensions, strides, base and descr.
    header = id(array) + object.__basicsize__
    data, rank, shape, strides, _, dtype = (_read(header + at) for at in range(0, 48, 8))
    if (data, rank % 2**32, dtype) != (array.ctypes.data, array.ndim, id(array.dtype)):
        return None
    spans = [(header, 48), (shape, 8 * array.ndim), (strides, 8 * array.ndim), (data, array.nbytes)]
    words = [(at, _read(at)) for start, size in spans for at in range(start, start + size, 8)]
    found = [value for _, value in words[6 : 6 + array.ndim]]
    return words if found == list(array.shape) else None


def _reference_words(tensor: Tensor) -> list[int]:
    # Python's count begins an object, and PyTorch's follow the pointer to a table of methods.
    return [id(tensor), tensor._cdata + 8, tensor.untyped_storage()._cdata + 8]


@functools.cache
def _counts_references() -> bool:
    sample, holder = torch.zeros(2), torch.zeros(2)
    words, kept = _reference_words(sample), []
    seen = [[*map(_read, words)]]
    for refer in (lambda: sample, lambda: setattr(holder, "grad", sample), lambda: sample[:]):
        kept.append(refer())
        seen.append([*map(_read, words)])
    return all(seen[n + 1][n] == seen[n][n] + 1 for n in range(len(words)))


def reference_words(tensor: Tensor) -> list[int] | None:
    """The addresses of the counts of references to a tensor and to its memory, while it lives."""
    return _reference_words(tensor) if _counts_references() else None


def present_words(addresses: list[int]) -> list[tuple[int, int]]:
    return [(address, _read(address)) for address in addresses]
