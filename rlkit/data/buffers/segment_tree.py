"""A sum tree: change values and sample in proportion to them, both in logarithmic time."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlkit.checkpoint import register
from rlkit.checks import check_count
from rlkit.data.buffers.copying import prefetch
from rlkit.data.buffers.memory import check_fits
from rlkit.data.checks import check_indices
from rlkit.data.jit import kernel, light_kernel

_LARGE_LEVELS = 9
_LINE_BYTES = 64


@register
class SegmentTree:
    """An array of `size` non-negative numbers, zero at first, with fast sums over ranges."""

    def __init__(self, size: int) -> None:
        self._size = check_count("size", size)
        self._first_leaf = 1 << (self._size - 1).bit_length()
        check_fits(16 * self._first_leaf, self._size)
        # Node i has the children 2i and 2i + 1; the root is node 1.
        # It starts on a cache line, which `_descend` gains from.
        room = np.zeros(2 * self._first_leaf + _LINE_BYTES // 8)
        self._sums = room[-room.ctypes.data % _LINE_BYTES // 8 :][: 2 * self._first_leaf]
        # The same tree for the smallest positive value; kept only once somebody has asked.
        self._minima = np.zeros(0)

    def __len__(self) -> int:
        return self._size

    def _save_state(self) -> dict[str, Any]:
        used = self._values > 0
        edges = np.flatnonzero(np.diff(used, prepend=False, append=False))
        return {"size": self._size, "runs": edges.reshape(-1, 2), "values": self._values[used]}

    def _load_state(self, tree: dict[str, Any]) -> None:
        # The sums follow from the values alone, so they come back bit for bit.
        loaded, runs, values = SegmentTree(tree["size"]), tree["runs"], tree["values"]
        lengths = [stop - start for start, stop in runs.tolist()]
        if sum(lengths) != len(values) or min(lengths, default=0) < 0:
            raise ValueError("the tree is damaged: its values do not match their positions")
        offsets = runs[:, 1] - np.cumsum(lengths, dtype=np.int64)
        loaded[np.arange(len(values)) + np.repeat(offsets, lengths)] = values
        self.__dict__ = vars(loaded)

    @property
    def _values(self) -> np.ndarray:
        return self._sums[self._first_leaf : self._first_leaf + self._size]

    @property
    def _limit(self) -> float:
        """The largest value that keeps every sum finite."""
        return sys.float_info.max / self._first_leaf

    def _indices(self, index: ArrayLike | slice) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(self._size))
        return check_indices(index, self._size, "Position")

    def __getitem__(self, index: ArrayLike | slice) -> Any:
        return self._values.take(self._indices(index))

    def __setitem__(self, index: ArrayLike | slice, value: ArrayLike) -> None:
        """If an index repeats, its last value holds."""
        indices, values = self._indices(index), np.asarray(value, float)
        if values.ndim and values.shape != indices.shape:
            raise ValueError(f"Got values of shape {values.shape} for indices of {indices.shape}.")
        allowed = (values >= 0) & (values <= self._limit)
        if not allowed.all():
            raise refusal(values[~allowed][0])
        self._assign(indices.ravel(), values.ravel() if values.ndim else float(values))

    def _assign(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        nodes = indices + self._first_leaf
        self._sums[nodes] = values
        _refresh(self._sums, self._minima, nodes)

    def reduce(self, start: int = 0, end: int | None = None) -> float:
        """The sum of `tree[start:end]`."""
        if start == 0 and end is None:
            return self._sums.item(1)
        start, end, _ = slice(start, end).indices(self._size)
        low, high, total = start + self._first_leaf, end + self._first_leaf, 0.0
        while low < high:
            if low % 2:
                total += self._sums[low]
            if high % 2:
                total += self._sums[high - 1]
            low, high = (low + 1) // 2, high // 2
        return float(total)

    def minimum(self) -> float:
        """The smallest positive value, or 0 if there is none."""
        if not len(self._minima):
            self._minima = np.zeros(len(self._sums))
            _refresh(self._sums, self._minima, np.flatnonzero(self._values) + self._first_leaf)
        return float(self._minima[1])

    def get_prefix_sum_idx(self, value: ArrayLike) -> Any:
        """The first index with a positive entry at which the running sum reaches `value`."""
        values = np.array(value, float)
        if not ((values >= 0) & (values < self._sums[1])).all():
            raise ValueError(f"value must be at least 0 and below the sum, {self._sums[1]}.")
        found = self._find(values.ravel())
        return found.reshape(values.shape) if values.ndim else int(found[0])

    def _find(self, values: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """`get_prefix_sum_idx(values * scale)`, without its checks."""
        found = np.empty(len(values), np.int64)
        _descend(self._sums, values, scale, found)
        return found


def refusal(value: float) -> ValueError:
    return ValueError(
        f"Priorities must be finite and not negative, but one is {value}. None was changed."
    )


@kernel
def _refresh(sums: np.ndarray, minima: np.ndarray, nodes: np.ndarray) -> None:
    """Recompute the ancestors of the leaves `nodes`, which it uses up.

    Sums are rebuilt from the children, never adjusted, so no rounding error builds up.
    """
    if len(minima):
        for node in nodes:
            minima[node] = sums[node]
    while len(nodes) and nodes[0] > 1:
        for row in range(len(nodes)):
            node = nodes[row] = nodes[row] >> 1
            sums[node] = sums[2 * node] + sums[2 * node + 1]
            if len(minima):
                left, right = minima[2 * node], minima[2 * node + 1]
                minima[node] = left if right == 0 or 0 < left < right else right


@kernel
def _descend(sums: np.ndarray, values: np.ndarray, scale: float, nodes: np.ndarray) -> None:
    """Walk down for all values at once, level by level, and leave their positions in `nodes`.

    Reading and comparing are separate loops: in the first the cache misses of all rows overlap,
    and the second is vectorised, so it has no branch to mispredict.
    """
    first_leaf, count = len(sums) // 2, len(values)
    scratch = np.empty((2, count))
    rests, lefts = scratch[0], scratch[1]
    for row in range(count):
        nodes[row], rests[row] = 1, values[row] * scale
    levels = 0
    while 1 << levels < first_leaf:
        levels += 1
    for height in range(levels - 1, -1, -1):
        # Eight nodes are one cache line, so two in three of the large levels are not read, but
        # added up again from the third just as `_refresh` does it.
        skipped = height % 3 if height < _LARGE_LEVELS else 0
        if skipped == 2:
            for row in range(count):
                prefetch(sums.ctypes.data + _LINE_BYTES * nodes[row])
            for row in range(count):
                lefts[row] = _pair(sums, 8 * nodes[row]) + _pair(sums, 8 * nodes[row] + 2)
        elif skipped == 1:
            for row in range(count):
                lefts[row] = _pair(sums, 4 * nodes[row])
        else:
            for row in range(count):
                lefts[row] = _at(sums, 2 * nodes[row])
        for row in range(count):
            right = lefts[row] < rests[row]
            rests[row] -= lefts[row] if right else 0.0
            nodes[row] = 2 * nodes[row] + right
    for row in range(count):
        if _at(sums, nodes[row]) == 0:
            nodes[row] = _descend_with_care(sums, values[row] * scale)
        nodes[row] -= first_leaf


@light_kernel
def _descend_with_care(sums: np.ndarray, value: float) -> int:
    """The leaf for a value that is 0, or that rounding has led into an empty subtree."""
    node = 1
    while 2 * node < len(sums):
        node *= 2
        if (sums[node] < value or sums[node] == 0) and sums[node + 1] > 0:
            value -= sums[node]
            node += 1
    return node


@light_kernel
def _pair(sums: np.ndarray, node: int) -> float:
    return _at(sums, node) + _at(sums, node + 1)


@light_kernel
def _at(sums: np.ndarray, node: int) -> float:
    return sums[np.uint64(node)]  # An unsigned index needs no test for its sign.
