"""Makes each part of an observation ready for a network."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.nn.normalizer import Normalizer
from rlkit.spaces import Columns, ObservationLeaf, Path, nest, pick, tree_map
from rlkit.spaces.padded import PaddedArray, PaddedPart, Part, TextPart, arrays_of
from rlkit.spaces.rows import PRESENT
from rlkit.utils import RunningMeanStd

EXAMPLE_WIDTH = 3


class OneHot(nn.Module):
    """`[..., choices]` of integers to `[..., options]`: one block of options for each choice."""

    _setting_names = ("option",)
    choice: Tensor
    option: Tensor

    def __init__(self, counts: ArrayLike, start: ArrayLike = 0) -> None:
        super().__init__()
        sizes = np.ravel(counts)
        starts = np.broadcast_to(np.ravel(start), sizes.shape)
        options = [np.arange(first, first + n) for first, n in zip(starts, sizes, strict=True)]
        self.register_buffer("option", torch.tensor(np.concatenate(options)), persistent=False)
        choice = torch.tensor(np.repeat(np.arange(len(sizes)), sizes))
        self.register_buffer("choice", choice, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        chosen = x if x.shape[-1] == 1 else x.index_select(-1, self.choice)
        return (chosen == self.option).float()


class LeafReader(nn.Module):
    """Makes one leaf ready for a network: float32, scaled, one-hot, or an image channels first."""

    _setting_names = ("name", "kind", "divisor", "frames", "normalizes")
    _version = 3

    def __init__(self, leaf: ObservationLeaf, frames: int, normalize: bool) -> None:
        super().__init__()
        self.name, self.kind, self.divisor = leaf.name, leaf.kind, leaf.divisor
        self.frames = (frames,) if frames > 1 else ()
        self.shape, self.channels_last = leaf.shape, leaf.channels_last
        # Convolutions learn faster if a pixel's channels lie together in memory. A user's own
        # module is spared that layout, which breaks `view`.
        self.interleave = False
        self.transform: nn.Module | None = None
        if leaf.kind == "category":
            self.transform = OneHot(leaf.counts, leaf.start)
        elif normalize and leaf.has_units:
            self.transform = Normalizer(_channels(leaf) if leaf.kind == "image" else leaf.shape)
        self.normalizes = isinstance(self.transform, Normalizer)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:  # integers and images were never standardised
            state["normalizes"] = self.normalizes and self.kind == "float"
        # Nor, in version 2, were images of floats below 1. Their normaliser stays unused.
        if self.normalizes and not state["normalizes"] and state.get("transform") is None:
            state["transform"] = self.transform

    def normalizers(self) -> list[Any]:
        return [self.transform] if self.normalizes else []

    def example(self) -> Tensor:
        """What it makes of two rows of zeros."""
        return self(torch.zeros(2, *self.frames, *self.shape))

    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[1:]) != self.frames + self.shape:
            raise ValueError(
                f"The policy reads {self.name} of shape {self.frames + self.shape} but was given "
                f"{tuple(x.shape[1:])}. The buffer's stack_num must equal the policy's "
                "frame_stack; policy.make_buffer(num_envs) makes a buffer that fits."
            )
        if self.normalizes:
            x = self.transform(x.float())  # type: ignore[misc]
        if self.kind == "image":
            x = x.movedim(-1, -3) if self.channels_last else x
            x = x.unsqueeze(1) if x.ndim == 3 else x.flatten(1, -3)
            x = torch.stack(x.unbind(1), -1).movedim(-1, 1) if self.interleave else x
        if self.kind == "category":
            x = x.reshape(*x.shape[: 1 + len(self.frames)], math.prod(self.shape))
            x = self.transform(x)  # type: ignore[misc]
        elif self.divisor == 1 or self.normalizes:
            x = x.float()
        else:  # in place, since a second batch of images costs more in page faults than in work
            x = x.to(torch.float32, copy=True).mul_(1 / self.divisor)
        return x.unsqueeze(1) if x.ndim == 1 else x


def _channels(image: ObservationLeaf) -> list[int]:
    """The shape of statistics that all pixels of a channel share."""
    shape = [1] * len(image.shape)
    if len(shape) > 2:
        axis = -1 if image.channels_last else -3
        shape[axis] = image.shape[axis]
    return shape


class MemberNormalizer(Normalizer):
    """Records, of a padded part, one array's entries that are present, and no padding.

    `values` and `flags` are paths from that part. `option` is the column of a OneOf's flags.
    """

    _unsaved: Any = (*Normalizer._unsaved, "values", "flags", "option")

    def __init__(self, shape: tuple[int, ...], values: Path, flags: Path, option: int | None):
        super().__init__(shape)
        self.values, self.flags, self.option = values, flags, option

    def record(self, rows: Columns) -> None:
        if len(members := self._members(rows)):
            super().record(members)

    def moments_of(self, rows: Columns) -> RunningMeanStd:
        members = self._members(rows)
        return super().moments_of(members) if len(members) else RunningMeanStd()

    def _members(self, padded: Columns) -> np.ndarray:
        present = pick(padded, self.flags)
        present = present if self.option is None else present[..., self.option]
        return pick(padded, self.values)[present]


class PaddedReader(nn.Module):
    """Makes the members of a set, a graph or a OneOf ready, and sets all padding to zero.

    Of stacked frames of a text it reads the newest.

    Args:
        above: For a part inside another, the path to it from the outermost.
    """

    kind = "padded"
    _unsaved = ("places", "_arrays", "_structure")
    _setting_names = ("name", "form")

    def __init__(
        self, part: PaddedPart, frames: int, options: dict[str, Any], above: Path = ()
    ) -> None:
        super().__init__()
        self.name, self.form = part.name, type(part).__name__.removesuffix("Part")
        if frames > 1 and not isinstance(part, TextPart):
            raise ValueError(
                f"frame_stack cannot stack {part.name}, a {type(part.space).__name__} whose "
                "members need not be the same from step to step. Use `memory`."
            )
        self.places = tuple(
            (each.path, each.flags, each.option, tuple(inner.path for inner in each.parts))
            for each in part.members
        )
        """For each kind of member: its `path`, `flags` and `option`, and the paths of its parts."""
        self.readers: Any = nn.ModuleList()
        for each in part.members:
            readers = nn.ModuleList()
            for inner in each.parts:
                path = (*above, *each.path, *inner.path)
                readers.append(reader := reader_for(inner, 1, above=path, **options))
                if isinstance(reader, LeafReader) and isinstance(reader.transform, Normalizer):
                    shape, flags = tuple(reader.transform.mean.shape), (*above, *each.flags)
                    reader.transform = MemberNormalizer(shape, path, flags, each.option)
            self.readers.append(readers)
        self._structure = tuple(part.structure())
        self._arrays = tuple(
            (array.path[len(part.path) :], len(array.axes), array.shape)
            for array in arrays_of(part)
            if isinstance(array, PaddedArray)
        )

    def normalizers(self) -> list[Normalizer]:
        return [each for group in self.readers for reader in group for each in reader.normalizers()]

    def example(self) -> dict[str, Any]:
        """What it makes of two rows whose members are zeros."""
        arrays = [
            torch.full((2, *[EXAMPLE_WIDTH] * axes, *shape), int(path[-1] == PRESENT))
            for path, axes, shape in self._arrays
        ]
        return self(nest([path for path, *_ in self._arrays], arrays))

    def forward(self, padded: Columns) -> dict[str, Any]:
        if self.form == "Text" and padded[PRESENT].ndim == 3:
            padded = tree_map(lambda frames: frames[:, -1], padded)
        paths, values = [], []
        for path in self._structure:
            present = pick(padded, (*path[:-1], PRESENT)).bool()
            is_flags = path[-1] == PRESENT
            paths.append(path)
            values.append(present if is_flags else only(pick(padded, path).long(), present))
        for (path, flags, option, inner), readers in zip(self.places, self.readers, strict=True):
            present = pick(padded, flags).bool()
            present = present if option is None else present[:, option]
            for key, reader in zip(inner, readers, strict=True):
                paths.append((*path, *key))
                values.append(for_each_member(reader, pick(padded, paths[-1]), present))
        return nest(paths, values)


def reader_for(
    part: Part, frames: int, normalize: bool | None, is_users: bool, side: int, above: Path = ()
) -> LeafReader | PaddedReader:
    """`is_users` says whose module comes next. `normalize` and `side` are as for an `Encoder`."""
    if isinstance(part, PaddedPart):
        options = {"normalize": normalize, "is_users": is_users, "side": side}
        return PaddedReader(part, frames, options, above)
    if is_users:  # It may look integers up, or have been trained on the values as they are.
        return LeafReader(part, frames, bool(normalize) and part.kind == "float")
    return LeafReader(part.unless_smaller(side), frames, normalize is not False)


def only(values: Tensor, present: Tensor) -> Tensor:
    """`values`, with zeros wherever `present`, which has their first axes, is false."""
    present = present[(..., *[None] * (values.ndim - present.ndim))]
    return values & present if values.dtype == torch.bool else values.masked_fill(~present, 0)


def for_each_member(module: nn.Module, values: Columns, present: Tensor) -> Columns:
    """`module` on the members of all rows at once, as rows. Its outputs for padding are zero."""
    if present.ndim == 1:
        return tree_map(lambda x: only(x, present), module(values))
    outputs = module(tree_map(lambda x: x.flatten(0, 1), values))
    return tree_map(lambda x: only(x.unflatten(0, present.shape), present), outputs)
