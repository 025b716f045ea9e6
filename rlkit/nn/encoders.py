"""From observations to feature vectors, leaf by leaf."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.capture.settings import in_mode
from rlkit.nn.board import BoardNetwork
from rlkit.nn.mlp import orthogonal, output_size
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.padded import (
    ROUNDS,
    SIZE,
    AttentionPool,
    GraphEncoder,
    OneOfEncoder,
    SetEncoder,
    TextEncoder,
    members_of,
)
from rlkit.nn.readers import (
    EXAMPLE_WIDTH,
    LeafReader,
    PaddedReader,
    for_each_member,
    only,
    reader_for,
)
from rlkit.nn.settings import KeepsSettings
from rlkit.spaces import Columns, ObservationCodec, Path, nest, pick
from rlkit.spaces.columns import replaced
from rlkit.spaces.padder import picked_part
from rlkit.spaces.rows import PRESENT
from rlkit.spelling import suggestion

_ADVICE = (
    "It gets float32 tensors, with images channels first and categories one-hot, and for a set, a "
    "graph or a text a dict of them."
)
# The smallest image that the network of Mnih et al. (2015) can read.
NATURE_SIDE = 36
# For such images: filters, kernel, stride and padding of each layer, and the features at the end.
# "small" is the network of Mnih et al. (2013), with a third of the arithmetic.
_PLANS = {
    "nature": ([(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512),
    "small": ([(16, 8, 4, 0), (32, 4, 2, 0)], 256),
}
CNNS = (*_PLANS, "board")


def cnn_applies(name: str, sides: Sequence[int]) -> bool:
    """Whether choosing this one of `CNNS` decides the network for an image."""
    return (min(sides) < NATURE_SIDE) == (name == "board")


def cnn(shape: Sequence[int], gain: float | None = None, name: str = "nature") -> nn.Module:
    """For `[channels, height, width]`: one of `CNNS`, or else the default for that size."""
    channels, *sides = shape
    if min(sides) >= NATURE_SIDE:
        plan, features = _PLANS["nature" if name == "board" else name]
    elif name == "board":
        return BoardNetwork(channels)
    else:
        plan, features = [(16, 3, 1 if min(sides) < 10 else 2, 1), (32, 3, 2, 1)], 128
    network = nn.Sequential()
    for filters, kernel, stride, padding in plan:
        network.append(orthogonal(nn.Conv2d(channels, filters, kernel, stride, padding), gain))
        network.append(nn.ReLU(inplace=True))
        channels, sides = filters, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
    linear = orthogonal(nn.Linear(channels * math.prod(sides), features), gain)
    return network.extend([nn.Flatten(), linear, nn.ReLU()])


class MemberEncoder(nn.Module):
    """The default for a padded part: encoders for the leaves of its members, then its network."""

    _unsaved = ("places",)

    def __init__(self, reader: PaddedReader, defaults: "Defaults") -> None:
        super().__init__()
        self.places, sizes = reader.places, []
        self.parts: Any = nn.ModuleList()
        for readers in reader.readers:
            pairs = [defaults.encoder(each) for each in readers]
            self.parts.append(nn.ModuleList(module for module, _ in pairs))
            sizes.append(sum(size for _, size in pairs))
        self.network: nn.Module
        if reader.form == "Set":
            self.network = SetEncoder(sizes[0], gain=defaults.gain)
        elif reader.form == "Graph":
            rounds = defaults.graph_rounds
            self.network = GraphEncoder(sizes[0], sum(sizes[1:]), SIZE, rounds, defaults.gain)
        else:
            is_text = reader.form == "Text"
            self.network = TextEncoder(gain=defaults.gain) if is_text else OneOfEncoder()

    def forward(self, ready: Columns) -> Tensor:
        for (path, flags, option, inner), parts in zip(self.places, self.parts, strict=True):
            present, features = pick(ready, flags), []
            present = present if option is None else present[:, option]
            for key, part in zip(inner, parts, strict=True):
                x = pick(ready, (*path, *key))
                x = x if isinstance(part, nn.Identity) else for_each_member(part, x, present)
                features.append(x.flatten(present.ndim))
            joined = features[0] if len(features) == 1 else torch.cat(features, dim=-1)
            ready = replaced(ready, path, joined)
        return self.network(ready)


class Pooled(nn.Module):
    """Pools what `members` gives for each element, node or word, which is `size` features."""

    def __init__(self, members: nn.Module, size: int, is_picked: bool) -> None:
        super().__init__()
        self.members, self.pool = members, AttentionPool(size)
        self.keys = nn.Linear(size, SIZE) if is_picked and size != SIZE else nn.Identity()

    def forward(self, ready: Columns) -> Tensor:
        return self.with_candidates(ready)[0]

    def with_candidates(self, ready: Columns) -> tuple[Tensor, Tensor]:
        """Also its part of the tail."""
        present = members_of(ready)[PRESENT]
        members = only(self.members(ready), present)
        return self.pool(members, present), self.keys(members).flatten(1)


class Defaults(NamedTuple):
    """Makes the encoder of a part for which the user has none."""

    gain: float | None = None
    cnn_name: str = "nature"
    graph_rounds: int = ROUNDS

    def encoder(
        self, reader: Any, own: nn.Module | None = None, is_picked: bool = False
    ) -> tuple[nn.Module, int]:
        """The module for what `reader` gives, around the user's `own`, and its features."""
        example, module = reader.example(), nn.Identity() if own is None else own
        if own is None and reader.kind == "image":
            module = cnn(example.shape[1:], self.gain, self.cnn_name)
            reader.interleave = min(example.shape[2:]) >= NATURE_SIDE
        elif own is None and reader.kind == "padded":
            module = MemberEncoder(reader, self)
        what = f"The encoder of {reader.name}"
        size = output_size(module, example, what, _ADVICE)
        if reader.kind != "padded" or reader.form == "OneOf":
            return module, size
        with torch.no_grad(), in_mode(module, False):
            shape = tuple(module(example).shape)
        if len(shape) == 3 and shape[1] == EXAMPLE_WIDTH:
            pooled = Pooled(module, shape[2], is_picked)
            return pooled, pooled.pool.size
        if is_picked or len(shape) > 2:
            whole = "as the action picks one" if is_picked else "or else [rows, features]"
            raise ValueError(
                f"{what} must return [rows, width, features], with features for each member, "
                f"{whole}. 2 rows of width {EXAMPLE_WIDTH} gave {shape}."
            )
        return module, size


class Encoder(KeepsSettings):
    """Joins the features of all leaves: a network's for an image, a set, a graph or a text.

    `custom` is one module for the whole observation, or a dict of modules by dotted leaf name.
    `normalize`, `cnn_name` and `min_cnn_side` are `normalize_obs`, `cnn` and `min_cnn_side`.
    With `picks`, the names of the leaves that an action picks from, its `size` features are
    followed by a tail; see `rlkit.nn.picking`.
    """

    _unsaved = ("picks",)

    def __init__(
        self,
        codec: ObservationCodec,
        custom: nn.Module | Mapping[str, nn.Module] | None = None,
        frames: int = 1,
        normalize: bool | None = False,
        gain: float | None = None,
        cnn_name: str = "nature",
        min_cnn_side: int = 0,
        graph_rounds: int = ROUNDS,
        picks: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.paths = tuple(part.path for part in codec.parts)
        names = [".".join(path) for path in self.paths]
        picked = {picked_part(codec, name).path: name for name in picks}
        self.picks = tuple((picked[path], path) for path in self.paths if path in picked)
        by_name = _by_leaf(custom, names)
        readers = [
            reader_for(part, frames, normalize, name in by_name, min_cnn_side)
            for name, part in zip(names, codec.parts, strict=True)
        ]
        self.readers = nn.ModuleList(readers)
        self.whole = custom if isinstance(custom, nn.Module) else None
        self.parts: Any = nn.ModuleList()
        if self.whole is not None and picks and self.paths != ((),):
            raise ValueError(
                f"The action picks among {picks[0]!r}, which needs features for each member. Give "
                f"`encoder` as a dict, {{{picks[0]!r}: module}}, with a module that returns them."
            )
        if self.whole is not None and not (codec.padded and self.paths == ((),)):
            examples = nest(self.paths, [reader.example() for reader in readers])
            self.size = output_size(self.whole, examples, "`encoder`", _ADVICE)
            return
        self.whole, self.size, defaults = None, 0, Defaults(gain, cnn_name, graph_rounds)
        for name, reader in zip(names, readers, strict=True):
            part, size = defaults.encoder(reader, by_name.get(name), name in picks)
            self.parts.append(part)
            self.size += size
        if cnn_name == "board":
            if not any(isinstance(each, BoardNetwork) for each in self.modules()):
                raise ValueError(
                    f'cnn="board" has no effect without an image of 5 to {NATURE_SIDE - 1} cells a '
                    f"side. One with both sides under min_cnn_side, now {min_cnn_side}, counts as "
                    "a vector: pass min_cnn_side=5, or leave cnn out."
                )
            return
        images = (each for each in self.readers.modules() if isinstance(each, LeafReader))
        if cnn_name != "nature" and not any(reader.interleave for reader in images):
            raise ValueError(
                f"cnn has no effect without an image of {NATURE_SIDE} by {NATURE_SIDE} pixels "
                "or more. Leave it out."
            )

    def forward(self, leaves: Sequence[Columns]) -> Tensor:
        ready = [reader(leaf) for reader, leaf in zip(self.readers, leaves, strict=True)]
        if self.whole is not None:
            return self.whole(nest(self.paths, ready)).flatten(1)
        features, tail, picked = [], [], [path for _, path in self.picks]
        for path, part, x in zip(self.paths, self.parts, ready, strict=True):
            if path in picked:
                pooled, candidates = part.with_candidates(x)
                tail.append(candidates)
            features.append(pooled if path in picked else part(x).flatten(1))
        return features[0] if len(features) == 1 and not tail else torch.cat(features + tail, dim=1)

    def leaves_of(self, obs: Columns) -> list[Columns]:
        return [pick(obs, path) for path in self.paths]

    def observe(self, *observations: Columns) -> None:
        """Merge these arrays into the normalisers' statistics."""
        for path, normalizer in self.normalizers():
            for obs in observations:
                normalizer.record(pick(obs, path))
            normalizer.merge()

    def normalizers(self) -> list[tuple[Path, Normalizer]]:
        """Each normaliser, with the path of its leaf."""
        readers: Any = zip(self.paths, self.readers, strict=True)
        return [(path, each) for path, reader in readers for each in reader.normalizers()]


def _by_leaf(custom: object, names: list[str]) -> Mapping[str, nn.Module]:
    if custom is None or isinstance(custom, nn.Module):
        return {} if custom is None else dict.fromkeys(names, custom)
    if not (isinstance(custom, Mapping) and all(isinstance(m, nn.Module) for m in custom.values())):
        raise TypeError(
            "`encoder` must be a torch.nn.Module, or a dict of them by leaf name, "
            f"not {custom!r:.100}."
        )
    for name in custom:
        if name not in names:
            hint = suggestion(str(name), names)
            raise ValueError(f"`encoder` names the leaf {name!r}, but there are {names}.{hint}")
    return custom
