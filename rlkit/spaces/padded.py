"""Sets, graphs, texts and alternatives as arrays, filled up with zeros to one of a few widths.

| Space    | Arrays, after the axis of rows                                              |
|----------|-----------------------------------------------------------------------------|
| Sequence | `value` [width, ...], nested like an element; `present` [width]             |
| Text     | `value` [width], an id for each word; `present` [width]                     |
| Graph    | `nodes`, as a Sequence; `edges`, as one with `links` [width, 2] beside it   |
| OneOf    | `value`, with the keys "0", "1", ... for the options; `present` [options]   |
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces.columns import MAX_DEPTH, Columns, Path, is_text, nest, object_array, pick, walk
from rlkit.spaces.leaf import Fault, ObservationError, ObservationLeaf, all_finite
from rlkit.spaces.rows import LINKS, PRESENT, VALUE, is_padded
from rlkit.spaces.sizes import round_up

LIMITS = {"elements": 4096, "nodes": 4096, "edges": 65_536, "words": 1024}
WORD_IDS = 2**30

Widths = dict[str, int]
"""How wide each axis has been padded so far. They only grow, so steps are seldom traced anew."""

# Thai to Myanmar, Khmer, kana and Chinese characters, where no spaces mark the ends of words.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_BOOL: Any = np.bool_  # Gymnasium takes it for a Box, though its annotations do not.
_FLAG = spaces.Box(0, 1, (), _BOOL)
_MISFIT = (TypeError, ValueError, KeyError, IndexError)


def width_for(count: int) -> int:
    """The next of 4, 8, 12, 16, 24, 32, 48, 64, 96, ..."""
    return round_up(count, parts=4, least=4)


@lru_cache(4096)
def word_ids(text: str | bytes) -> tuple[int, ...]:
    """An id from 1 for each word and punctuation mark, which depends on nothing but its letters."""
    if isinstance(text, bytes):
        text = text.partition(b"\0")[0].decode(errors="replace")
    words = _WORD.findall(unicodedata.normalize("NFC", text))
    return tuple(1 + zlib.crc32(x.encode(errors="surrogatepass")) % (WORD_IDS - 1) for x in words)


class PaddedArray(ObservationLeaf):
    """One array of a `PaddedPart`.

    Attributes:
        axes: The names of its axes of varying width, which come before `shape`.
        element: What its entries are, where they are the env's own values.
    """

    def __init__(
        self, path: Path, element: ObservationLeaf, axes: tuple[str, ...], is_value: bool
    ) -> None:
        vars(self).update(vars(element), kind="padded", path=path, name=".".join(("obs", *path)))
        self.axes, self.element, self.is_value = axes, element, is_value

    @property
    def has_units(self) -> bool:
        return self.is_value and self.element.has_units

    def find_fault(self, values: np.ndarray, final: np.ndarray | None = None) -> Fault | None:
        if values.dtype.kind not in "biuf" or values.shape[1 + len(self.axes) :] != self.shape:
            return Fault(0, f"{self.name} of shape {values.shape[1:]}, which is not padded")
        if values.dtype.kind == "f" and not all_finite(values):
            where = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
            return Fault(where[0], f"{self.name}{list(where[1:])} {values[where]}", True)
        return None


class Members:
    """The elements of a set, a graph's nodes or edges, or one option of a OneOf.

    Attributes:
        path: Where their values are in the padded part, and `flags` where `present` is.
        option: For a OneOf, their column of `present`.
    """

    def __init__(
        self, space: spaces.Space, name: str, under: Path = (), option: int | None = None
    ) -> None:
        self.parts, self.option = parts_of(space, name), option
        self.path = (*under, VALUE) if option is None else (VALUE, str(option))
        self.flags = (*under, PRESENT)
        self._keys = [_own_keys(space, part.path) for part in self.parts]

    def split(self, members: Any, is_stacked: bool) -> list[Any]:
        """For each part, a sequence with its value in each of these members."""
        if is_stacked or isinstance(members, Mapping) or self._keys == [()]:
            chunks = [pick(members, keys) for keys in self._keys]
        else:
            chunks = [[pick(member, keys) for member in members] for keys in self._keys]
        if len({len(chunk) for chunk in chunks}) > 1 or isinstance(chunks[0], str | Mapping):
            raise ValueError
        return chunks

    def pad(self, rows: Sequence[list[Any]], present: np.ndarray, widths: Widths) -> Columns:
        """What `split` gave for each row, at the places that are `present`."""
        columns = []
        for number, part in enumerate(self.parts):
            chunks = [row[number] for row in rows]
            try:
                if isinstance(part, PaddedPart):
                    flat: Columns = part.pad([*chain.from_iterable(chunks)], widths)
                else:
                    flat = _joined(part, chunks)
            except ObservationError as error:
                row = int(present.nonzero()[0][error.fault.row])
                raise ObservationError(error.fault._replace(row=row)) from None
            columns.append(_spread(flat, present))
        return nest([part.path for part in self.parts], columns)


class PaddedPart:
    """A leaf of an observation space whose values differ in size or form.

    Attributes:
        members: The kinds of things in it that have a space of their own.
        countable: Where in its arrays the things are that an action could pick, if any.
    """

    kind = "padded"
    countable: Path | None = ()

    def __init__(self, path: Path, space: Any, root: str) -> None:
        self.path, self.space, self.name = path, space, ".".join((root, *path))
        self.members: list[Members] = []

    def is_padded(self, values: Columns) -> bool:
        """Whether these columns are what `pad` gives, and not one set with keys of those names."""
        return is_padded(values) and np.ndim(values[PRESENT]) > 1

    def pad(self, rows: Sequence[Any], widths: Widths) -> dict[str, Columns]:
        """The arrays for these values, one for each row. It updates `widths`.

        Raises:
            ObservationError: If a value is too large, or does not fit the space.
        """
        raise NotImplementedError

    def structure(self) -> dict[Path, tuple[spaces.Space, str | None]]:
        """The arrays that are not its members' values: the space of an entry, and any axis."""
        raise NotImplementedError

    def _present(self, counts: list[int], what: str, widths: Widths) -> np.ndarray:
        most, axis = max(counts, default=0), f"{self.name}.{what}"
        if most > LIMITS[what]:
            message = f"{self.name} with {most:,} {what}, where the limit is {LIMITS[what]:,}"
            raise ObservationError(Fault(counts.index(most), message))
        widths[axis] = width = max(widths.get(axis, 0), width_for(most))
        return np.arange(width) < np.array(counts, np.int64)[:, None]

    def _read(self, rows: Sequence[Any]) -> list[Any]:
        values = []
        for number, row in enumerate(rows):
            try:
                values.append(self._read_one(row))
            except _MISFIT:
                message = f"{self.name} {row!r:.120}, which is not a value of {self.space}"
                raise ObservationError(Fault(number, message)) from None
        return values

    def _read_one(self, value: Any) -> Any:
        raise NotImplementedError


class SetPart(PaddedPart):
    """A Sequence. Networks read it as a set: the order of its elements has no meaning."""

    def __init__(self, path: Path, space: spaces.Sequence, root: str) -> None:
        super().__init__(path, space, root)
        # Names tell axes apart, so a set right inside this one needs another.
        is_nested = isinstance(space.feature_space, spaces.Sequence)
        name = f"{self.name}.{VALUE}" if is_nested else self.name
        self.members = [Members(space.feature_space, name)]

    def structure(self) -> dict[Path, tuple[spaces.Space, str | None]]:
        return {(PRESENT,): (_FLAG, "elements")}

    def _read_one(self, value: Any) -> list[Any]:
        is_empty = isinstance(value, tuple | list) and not value
        return self.members[0].split(value, self.space.stack and not is_empty)

    def pad(self, rows: Sequence[Any], widths: Widths) -> dict[str, Columns]:
        split = self._read(rows)
        present = self._present([len(row[0]) for row in split], "elements", widths)
        return {VALUE: self.members[0].pad(split, present, widths), PRESENT: present}


class TextPart(PaddedPart):
    """Strings, or vectors of UTF-8 bytes that end at the first zero."""

    countable = None

    def structure(self) -> dict[Path, tuple[spaces.Space, str | None]]:
        ids = spaces.Box(0, WORD_IDS - 1, (), np.int32)
        return {(VALUE,): (ids, "words"), (PRESENT,): (_FLAG, "words")}

    def _read_one(self, value: Any) -> tuple[int, ...]:
        if isinstance(value, str):
            return word_ids(value)
        if isinstance(self.space, spaces.Box) and np.shape(value) == self.space.shape:
            return word_ids(np.asarray(value, np.uint8).tobytes())
        raise TypeError

    def pad(self, rows: Sequence[Any], widths: Widths) -> dict[str, Columns]:
        words = self._read(rows)
        present = self._present([len(row) for row in words], "words", widths)
        ids = np.fromiter(chain.from_iterable(words), np.int32)
        return {VALUE: _spread(ids, present), PRESENT: present}


class GraphPart(PaddedPart):
    """A Graph. It may have `edge_links` though its edges have no space."""

    countable = ("nodes",)

    def __init__(self, path: Path, space: spaces.Graph, root: str) -> None:
        super().__init__(path, space, root)
        inner = {"nodes": space.node_space, "edges": space.edge_space}
        self.members = [
            Members(each, f"{self.name}.{key}", (key,))
            for key, each in inner.items()
            if each is not None
        ]

    def is_padded(self, values: Columns) -> bool:
        return type(values) is dict and super().is_padded(values.get("nodes"))

    def structure(self) -> dict[Path, tuple[spaces.Space, str | None]]:
        return {
            ("nodes", PRESENT): (_FLAG, "nodes"),
            ("edges", PRESENT): (_FLAG, "edges"),
            ("edges", LINKS): (spaces.Box(0, LIMITS["nodes"] - 1, (2,), np.int32), "edges"),
        }

    def _read_one(self, value: Any) -> tuple[list[Any], list[Any], np.ndarray]:
        nodes, edges, links = value
        links = np.asarray(() if links is None else links)
        if not links.size:
            links, edges = np.zeros((0, 2), np.int32), None
        if links.shape[1:] != (2,) or links.dtype.kind not in "iu":
            raise ValueError
        split = []
        if len(self.members) > 1:
            split = self.members[1].split(() if edges is None else edges, edges is not None)
            if len(split[0]) != len(links):
                raise ValueError
        return self.members[0].split(nodes, True), split, links

    def pad(self, rows: Sequence[Any], widths: Widths) -> dict[str, Columns]:
        graphs = self._read(rows)
        nodes, edges, links = ([graph[field] for graph in graphs] for field in range(3))
        counts = [len(row[0]) for row in nodes]
        has_node = self._present(counts, "nodes", widths)
        has_edge = self._present([len(row) for row in links], "edges", widths)
        ends = _spread(np.concatenate([np.zeros((0, 2), np.int32), *links]), has_edge)
        outside = ((ends < 0) | (ends >= np.array(counts)[:, None, None])) & has_edge[..., None]
        if outside.any():
            row, edge, _ = np.argwhere(outside)[0].tolist()
            message = f"{self.name} with {counts[row]} nodes and the link {ends[row, edge]}"
            raise ObservationError(Fault(row, message))
        padded = {
            "nodes": {VALUE: self.members[0].pad(nodes, has_node, widths), PRESENT: has_node},
            "edges": {LINKS: ends.astype(np.int32), PRESENT: has_edge},
        }
        if len(self.members) > 1:
            padded["edges"][VALUE] = self.members[1].pad(edges, has_edge, widths)
        return padded


class OneOfPart(PaddedPart):
    """A OneOf. Every option has its arrays, which are zero in the rows that have another."""

    countable = None

    def __init__(self, path: Path, space: spaces.OneOf, root: str) -> None:
        super().__init__(path, space, root)
        options = enumerate(space.spaces)
        self.members = [Members(each, f"{self.name}.{n}", option=n) for n, each in options]

    def structure(self) -> dict[Path, tuple[spaces.Space, str | None]]:
        return {(PRESENT,): (spaces.Box(0, 1, (len(self.members),), _BOOL), None)}

    def _read_one(self, value: Any) -> tuple[int, list[Any]]:
        option, member = value
        if np.ndim(option) or option not in range(len(self.members)):
            raise ValueError
        return int(option), self.members[int(option)].split([member], False)

    def pad(self, rows: Sequence[Any], widths: Widths) -> dict[str, Columns]:
        read = self._read(rows)
        options = np.array([option for option, _ in read], np.int64)
        present = options[:, None] == np.arange(len(self.members))
        values = {
            str(n): each.pad([row for at, row in read if at == n], present[:, n], widths)
            for n, each in enumerate(self.members)
        }
        return {VALUE: values, PRESENT: present}


Part = ObservationLeaf | PaddedPart


def parts_of(space: spaces.Space, root: str, text_key: str | None = None) -> list[Part]:
    """A part for each leaf of a space, which is called `root`."""
    if root.count(".") > MAX_DEPTH:
        raise UnsupportedSpaceError(f"The space is more than {MAX_DEPTH} levels deep. Flatten it.")
    parts: list[Part] = []
    for path, leaf in walk(space):
        if is_text(leaf) or (".".join(path) == text_key and holds_bytes(leaf)):
            parts.append(TextPart(path, leaf, root))
        elif isinstance(leaf, spaces.Sequence):
            parts.append(SetPart(path, leaf, root))
        elif isinstance(leaf, spaces.Graph):
            parts.append(GraphPart(path, leaf, root))
        elif isinstance(leaf, spaces.OneOf):
            parts.append(OneOfPart(path, leaf, root))
        else:
            parts.append(ObservationLeaf(path, leaf, root))
    if not parts:
        raise UnsupportedSpaceError(f"{root} is {space}, which holds nothing to observe.")
    return parts


def holds_bytes(space: spaces.Space) -> bool:
    """Whether it is a vector that could hold a text."""
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype == np.uint8


def arrays_of(
    part: Part, above: Path = (), axes: tuple[str, ...] = ()
) -> Iterator[ObservationLeaf]:
    """The arrays of a part. One inside another lies under `above`, with those `axes` before it."""
    path = (*above, *part.path)
    if isinstance(part, ObservationLeaf):
        yield PaddedArray(path, part, axes, True) if above else part
        return
    structure, inner = part.structure(), {}
    for key, (space, axis) in structure.items():
        inner[key] = (*axes, f"{part.name}.{axis}") if axis else axes
        yield PaddedArray((*path, *key), ObservationLeaf((), space), inner[key], False)
    for members in part.members:
        for each in members.parts:
            yield from arrays_of(each, (*path, *members.path), inner[members.flags])


def _own_keys(space: Any, path: Path) -> tuple[Any, ...]:
    """The keys and positions by which the env's own value holds what is at `path`."""
    keys = []
    for name in path:
        is_dict = isinstance(space, spaces.Dict)
        keys.append(next(key for key in space.spaces if str(key) == name) if is_dict else int(name))
        space = space.spaces[keys[-1]]
    return tuple(keys)


def _joined(leaf: ObservationLeaf, chunks: Sequence[Any]) -> np.ndarray:
    """The values of all rows' members, checked, in the dtype of their space where it holds them."""
    dtype = np.dtype(leaf.space.dtype)
    if not (chunks := [chunk for chunk in chunks if len(chunk)]):
        return np.zeros((0, *leaf.shape), dtype)
    try:
        values = np.concatenate(chunks)
    except _MISFIT:
        values = object_array([*chain.from_iterable(chunks)])
    if values.ndim == 1 and leaf.size == 1 and values.dtype != object:
        values = values.reshape(-1, *leaf.shape)  # bare numbers for a Box of one
    try:
        fault = leaf.find_fault(values)
    except ValueError:  # a member that is ragged itself
        fault = Fault(0, f"{leaf.name} with a member that is not a value of {leaf.space}")
    if fault is not None:
        raise ObservationError(fault)
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    return cast if dtype.kind == "f" or (cast == values).all() else values


def _spread(flat: Columns, present: np.ndarray) -> Columns:
    """Rows in the places that are `present`, and zeros in the others."""
    if type(flat) is dict:
        return {key: _spread(part, present) for key, part in flat.items()}
    padded = np.zeros((*present.shape, *flat.shape[1:]), flat.dtype)
    padded[present] = flat
    return padded
