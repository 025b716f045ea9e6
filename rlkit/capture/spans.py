"""`Spans`: a quick test of whether tensors lie in the memory of certain others."""

from bisect import bisect
from collections.abc import Iterable
from functools import partial

from torch import Tensor


class Spans:
    """The whole storages under some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors]
        edges: list[int] = []  # each start, and then its end
        for start, size in sorted((each.data_ptr(), each.nbytes()) for each in storages):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], start + size)
            else:
                edges += start, start + size
        self._edges_below = partial(bisect, edges)

    def hold_any(self, tensors: Iterable[Tensor]) -> bool:
        return 1 in map((1).__and__, map(self._edges_below, map(Tensor.data_ptr, tensors)))
