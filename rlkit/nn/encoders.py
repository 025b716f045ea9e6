"""From observations to feature vectors, leaf by leaf."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.nn.mlp import orthogonal, output_size
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.settings import KeepsSettings
from rlkit.spaces import Columns, ObservationCodec, ObservationLeaf, Path, nest, pick
from rlkit.spelling import suggestion

# The smallest image that the network of Mnih et al. (2015) can read.
NATURE_SIDE = 36
# For such images: filters, kernel, stride and padding of each layer, and the features at the end.
# "small" is the network of Mnih et al. (2013), with a third of the arithmetic.
CNNS = {
    "nature": ([(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512),
    "small": ([(16, 8, 4, 0), (32, 4, 2, 0)], 256),
}


def cnn(shape: Sequence[int], gain: float | None = None, name: str = "nature") -> nn.Sequential:
    """One of `CNNS` for `[channels, height, width]`, or a smaller network for small images."""
    channels, *sides = shape
    if min(sides) >= NATURE_SIDE:
        plan, features = CNNS[name]
    else:
        plan, features = [(16, 3, 1 if min(sides) < 10 else 2, 1), (32, 3, 2, 1)], 128
    network = nn.Sequential()
    for filters, kernel, stride, padding in plan:
        network.append(orthogonal(nn.Conv2d(channels, filters, kernel, stride, padding), gain))
        network.append(nn.ReLU(inplace=True))
        channels, sides = filters, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
    linear = orthogonal(nn.Linear(channels * math.prod(sides), features), gain)
    return network.extend([nn.Flatten(), linear, nn.ReLU()])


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


class Encoder(KeepsSettings):
    """Joins the features of all leaves: a CNN's for an image, the values themselves otherwise.

    `custom` is one module for the whole observation, or a dict of modules by dotted leaf name.
    `normalize`, `cnn_name` and `min_cnn_side` are `normalize_obs`, `cnn` and `min_cnn_side`.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        custom: nn.Module | Mapping[str, nn.Module] | None = None,
        frames: int = 1,
        normalize: bool | None = False,
        gain: float | None = None,
        cnn_name: str = "nature",
        min_cnn_side: int = 0,
    ) -> None:
        super().__init__()
        self.paths = tuple(leaf.path for leaf in codec.leaves)
        names = [".".join(path) for path in self.paths]
        by_name = _by_leaf(custom, names)
        # The user's module may look integers up, or have been trained on the values as they are.
        readers = [
            LeafReader(leaf, frames, bool(normalize) and leaf.kind == "float")
            if name in by_name
            else LeafReader(leaf.unless_smaller(min_cnn_side), frames, normalize is not False)
            for name, leaf in zip(names, codec.leaves, strict=True)
        ]
        self.readers = nn.ModuleList(readers)
        examples = [reader.example() for reader in readers]
        advice = "It gets float32 tensors, with images channels first and categories one-hot."
        self.whole = custom if isinstance(custom, nn.Module) else None
        self.parts = nn.ModuleList()
        if self.whole is not None:
            self.size = output_size(self.whole, nest(self.paths, examples), "`encoder`", advice)
            return
        self.size = 0
        for name, reader, example in zip(names, readers, examples, strict=True):
            part = by_name.get(name, nn.Identity())
            if name not in by_name and reader.kind == "image":
                part = cnn(example.shape[1:], gain, cnn_name)
                reader.interleave = min(example.shape[2:]) >= NATURE_SIDE
            self.parts.append(part)
            self.size += output_size(part, example, f"The encoder of {reader.name}", advice)
        if cnn_name != "nature" and not any(reader.interleave for reader in readers):
            raise ValueError(
                f"cnn has no effect without an image of {NATURE_SIDE} by {NATURE_SIDE} pixels "
                "or more. Leave it out."
            )

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        ready = [reader(leaf) for reader, leaf in zip(self.readers, leaves, strict=True)]
        if self.whole is not None:
            return self.whole(nest(self.paths, ready)).flatten(1)
        features = [part(x).flatten(1) for part, x in zip(self.parts, ready, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def leaves_of(self, obs: Columns) -> list[Tensor]:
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
        return [(path, reader.transform) for path, reader in readers if reader.normalizes]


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
