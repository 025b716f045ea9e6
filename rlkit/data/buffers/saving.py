"""Turn a store's parts into a plain tree without unwritten slots, and check such a tree on return.

Kernels trust the cursors and the lengths of the columns, so nothing is taken from a file unseen.
"""

import math
from typing import Any

import numpy as np

from rlkit.checks import check_count
from rlkit.data.batch.leaves import NUMERIC_KINDS
from rlkit.data.buffers.final_observations import FinalObservations
from rlkit.data.buffers.kernels import FIELDS, LENGTH, SIZE, START
from rlkit.data.buffers.memory import check_fits
from rlkit.data.buffers.table import FIXED
from rlkit.spaces import Columns, allocate, leaves, tree_map


def pack(
    rings: np.ndarray, columns: dict[str, Columns], finals: FinalObservations | None
) -> dict[str, Any]:
    spans = _spans(rings)

    def pieces(column: np.ndarray) -> list[np.ndarray]:
        views = [column[span] for span in spans] or [column[:0]]
        # Joining objects copies references only, and a warning then names the column once.
        return [np.concatenate(views)] if column.dtype.hasobject else views

    packed = finals and {
        "row_of": pieces(finals.row_of),
        "size": finals.table.size,
        "free": np.array(finals.free, np.int64),
        "columns": finals.table.columns,
    }
    return {"columns": tree_map(pieces, columns), "finals": packed}


def unpack(tree: dict[str, Any]) -> tuple[dict[str, Columns], FinalObservations | None]:
    """What `pack` was given. The tree's `rings` and `returns` are checked too."""
    rings = tree["rings"]
    _check_rings(rings)
    size, spans, saved = sum(rings[:, SIZE].tolist()), _spans(rings), tree["columns"]
    require(type(saved) is dict and bool(saved or not spans), "it has cursors but no columns")
    check_fits(size * sum(_row_bytes(pieces) for pieces in leaves(saved)), size)

    columns = tree_map(lambda pieces: _assemble(pieces, spans, size), saved)
    for key, dtype in FIXED.items() if columns else ():
        column = columns.get(key)
        require(column is not None, f"the column {key!r} is missing")
        if dtype is not None:
            fits = _is_array(column, dtype) and (column.ndim == 1 or key == "rew")
            require(fits, f"the column {key!r} has the wrong type or shape")
    shape = (len(rings), math.prod(columns["rew"].shape[1:]) if columns else 1)
    require(_is_array(tree["returns"], float, shape), "the episode returns have the wrong shape")
    return columns, None if tree["finals"] is None else _unpack_finals(tree["finals"], rings)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"the buffer is damaged: {fault}")


def _is_array(value: object, dtype: type, shape: tuple[int, ...] | None = None) -> bool:
    return type(value) is np.ndarray and value.dtype == dtype and shape in (None, value.shape)


def _spans(rings: np.ndarray) -> list[slice]:
    """The stretches of slots that are in use."""
    spans: list[slice] = []
    for start, length in rings[:, [START, LENGTH]].tolist():
        if length:
            joins = bool(spans) and spans[-1].stop == start
            spans.append(slice(spans.pop().start if joins else start, start + length))
    return spans


def _check_rings(rings: np.ndarray) -> None:
    is_table = _is_array(rings, np.int64) and rings.shape[1:] == (FIELDS,) and len(rings)
    require(is_table, "its cursors are not a table of integers")
    start, size, head, length, is_open, episode_start, episode_length = rings.T
    # Only the first may have no slots: the main buffer of a cached one.
    possible = size[0] >= 0 and (size[1:] > 0).all() and sum(size.tolist()) < 2**60
    require(possible, "a ring has an impossible size")
    laid_out = (start == size.cumsum() - size).all() and (size[1:] == size[-1]).all()
    require(laid_out, "its rings do not lie end to end")
    episode, limit = episode_start - start, np.maximum(size, 1)
    valid = (head >= 0) & (head < limit) & ((length == size) | (length == head))
    valid &= (episode >= 0) & (episode < limit) & (episode_length >= 0)
    require((valid & np.isin(is_open, (0, 1))).all(), "a cursor lies outside its ring")


def _row_bytes(pieces: list[np.ndarray]) -> int:
    are_arrays = type(pieces) is list and {type(piece) for piece in pieces} == {np.ndarray}
    require(are_arrays and all(piece.ndim for piece in pieces), "a column is not an array")
    first = pieces[0]
    alike = all((p.dtype, p.shape[1:]) == (first.dtype, first.shape[1:]) for p in pieces)
    require(alike and first.dtype.kind in NUMERIC_KINDS + "O", "a column has no single type")
    return first.itemsize * math.prod(first.shape[1:])


def _assemble(pieces: list[np.ndarray], spans: list[slice], size: int) -> np.ndarray:
    first, lengths = pieces[0], [span.stop - span.start for span in spans]
    fits = [len(piece) for piece in pieces] in (lengths, [sum(lengths)])
    require(fits, "the length of a column does not match the cursors")
    if len(first) == size:
        return np.require(first, requirements=["C", "W"])
    if len(pieces) == 1:
        pieces = np.split(first, np.cumsum(lengths[:-1], dtype=int))
    column = allocate((size, *first.shape[1:]), first.dtype)
    for span, piece in zip(spans, pieces, strict=False):
        column[span] = piece
    return column


def _unpack_finals(tree: dict[str, Any], rings: np.ndarray) -> FinalObservations:
    finals = FinalObservations(int(rings[:, SIZE].sum()), len(rings))
    size = check_count("size", tree["size"], finals.reserved)
    columns, free = tree["columns"], tree["free"]
    _row_bytes(tree["row_of"])
    row_of = _assemble(tree["row_of"], _spans(rings), len(finals.row_of))
    require(_is_array(row_of, np.int64) and row_of.ndim == 1, "its final rows are not integers")
    require(_is_array(free, np.int64) and free.ndim == 1, "its free rows are not integers")
    used = np.concatenate([np.zeros(0, np.int64), *tree["row_of"]])
    rows = np.sort(np.concatenate([used[used >= finals.reserved], free]))
    whole = len(rows) == size - finals.reserved and (rows == np.arange(finals.reserved, size)).all()
    require(whole and (used >= 0).all(), "its final observations do not match their slots")
    has_all = type(columns) is dict and (list(columns) == ["obs_next"] or not used.any())
    fits = all(type(a) is np.ndarray and a.shape[:1] == (size,) for a in leaves(columns))
    require(has_all and fits, "its final observations are incomplete")
    finals.row_of, finals.free, finals.table.size = row_of, free.tolist(), size
    finals.table.replace(tree_map(np.ascontiguousarray, columns))
    return finals
