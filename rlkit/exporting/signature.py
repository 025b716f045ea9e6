"""The names, shapes and types of an exported file's inputs and outputs."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.checks import check_count
from rlkit.data import Batch
from rlkit.errors import UnsupportedSpaceError
from rlkit.nn.trunk import NOISE
from rlkit.policy import BasePolicy
from rlkit.spaces import ActionCodec, ObservationCodec, ObservationLeaf, entries, is_nested
from rlkit.spaces.columns import Path, leaves_with_paths, pick, replaced
from rlkit.spaces.masks import show
from rlkit.spaces.padded import LIMITS, PaddedArray
from rlkit.spaces.rows import LINKS, PRESENT, VALUE

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]

STARTED = "state.started"
_EXAMPLE_WIDTH = 3
_OF_PADDING = {
    PRESENT: "false for padding",
    LINKS: "the positions of each edge's two nodes",
    VALUE: "the id of each word",
}


class Port(NamedTuple):
    """One input or output. `shape` leaves out the batch axis, and the `axes` that follow it.

    Those may have any length, and are named.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    meaning: str
    axes: tuple[str, ...] = ()

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *[_EXAMPLE_WIDTH] * len(self.axes), *self.shape), self.dtype)


def _port(leaf: ObservationLeaf) -> Port:
    dtype = np.dtype(leaf.space.dtype)
    if not isinstance(leaf, PaddedArray):
        return Port(leaf.shape, dtype, f"raw, in {leaf.space}")
    meaning = f"raw, in {leaf.space}" if leaf.is_value else _OF_PADDING[leaf.path[-1]]
    return Port(leaf.shape, dtype, f"{meaning}; as policy.pad gives it", leaf.axes)


def dotted(root: str, path: Path) -> str:
    return ".".join((root, *path))


class Signature:
    """Flat names for all that a policy reads and returns. Input `state.x` gives `next_state.x`.

    Args:
        mask: Whether the mask is an input of its own; None decides by how the policy was trained.
        explore: Whether the file samples, and so needs the state of any exploration noise.
        by_forward: Whether the policy's own `forward` acts, whose state is for `add_state`.
    """

    def __init__(
        self, policy: BasePolicy, mask: bool | None, explore: bool, by_forward: bool
    ) -> None:
        self.observations = policy.acting_codec or ObservationCodec(policy.observation_space)
        space, codec = policy.action_space, policy.action_codec
        self.actions = codec or ActionCodec(space, policy.mask_key, True)
        observations, actions = self.observations.leaves, self.actions.leaves
        actor, options = policy.actor if policy.has_actor else None, self.actions.mask_size
        _check_unique([leaf.name for leaf in (*observations, *actions)])
        if self.observations.padded and not policy.has_actor:
            part = self.observations.padded[0]
            raise UnsupportedSpaceError(
                f"{part.name} is {part.space}, which only a policy with an Actor reads as arrays."
            )
        if mask and not options:
            raise ValueError(f"{space} has no choice to mask. Leave `mask` out.")
        self.inputs = {leaf.name: _port(leaf) for leaf in observations}
        if normalizers := policy.input_transforms.present().of_observations:
            first = normalizers[0]
            meaning = f"raw, as {first.wrapper} got it"
            self.inputs["obs"] = Port(observations[0].shape, np.dtype(first.dtype), meaning)
        # The inputs that, flattened and joined, are the mask.
        self.mask_parts = [] if mask else self._masks_in_observation()
        if mask is None:
            mask = bool(options and actor and actor.trained_with_masks) and not self.mask_parts
        if mask:
            width = self.actions.joint_size if actor and actor.masks_are_joint else options
            meaning = f"true for each legal {'option' if width == options else 'combination'}"
            self.inputs["mask"] = Port((width,), np.dtype(bool), meaning)
            self.mask_parts = ["mask"]
        self.outputs = {
            leaf.name: Port(leaf.shape, leaf.dtype, f"for the env, in {leaf.space}")
            for leaf in actions
        }
        self.explore = explore
        self.state: list[str] = []
        self.widths: dict[str, int] = {}
        if by_forward:
            return
        trunk = policy.actor.trunk
        for leaf in actions if trunk.previous_action else ():
            port = Port(leaf.shape, leaf.dtype, "the last env action")
            self.inputs[dotted("prev_act", leaf.path)] = port
        if trunk.previous_reward:
            self.inputs["prev_rew"] = Port((), np.dtype(np.float32), "the last reward")
        for key, (shape, dtype) in trunk.state_layout.items():
            if explore or key != NOISE:
                self.add_state(f"state.{key}", shape, np.dtype(dtype))
        if policy.reads_previous and STARTED not in self.inputs:
            # A zero is a real env action, so only the state can say that there was none yet.
            self.add_state(STARTED, (), np.dtype(bool))

    def add_state(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        meaning = f"zeros at an episode's start, then the last next_{name}"
        self.inputs[name] = Port(shape, dtype, meaning)
        self.outputs[f"next_{name}"] = Port(shape, dtype, f"the next step's {name}")
        self.state.append(name)

    def first_state(self, rows: int) -> Arrays:
        return {name: self.inputs[name].zeros(rows) for name in self.state}

    def fix_widths(self, width: int | Mapping[str, int] | None) -> None:
        """Give each axis of a set, graph or text one length: `width`, or that under its name."""
        axes = list(dict.fromkeys(axis for port in self.inputs.values() for axis in port.axes))
        given = dict.fromkeys(axes, width) if not isinstance(width, Mapping) else dict(width)
        if width is not None and not axes:
            raise ValueError("width is for sets, graphs and texts, and the policy observes none.")
        if axes and (width is None or given.keys() != set(axes)):
            raise ValueError(
                f"C arrays have a fixed size, so say how many there can be of {axes}: width=20 "
                f"(--width 20) for all, or one for each, as in width={dict.fromkeys(axes, 20)}."
            )
        for axis in axes:
            self.widths[axis] = check_count(f"The width of {axis}", given[axis])
            if self.widths[axis] > (limit := LIMITS[axis.rpartition(".")[2]]):
                raise ValueError(f"The width of {axis} is {given[axis]}; the limit is {limit:,}.")
        for name, port in self.inputs.items():
            shape = (*map(self.widths.__getitem__, port.axes), *port.shape)
            self.inputs[name] = port._replace(shape=shape, axes=())

    def _masks_in_observation(self) -> list[str]:
        codec = self.observations
        zeros = codec.nest([self.inputs[leaf.name].zeros(1) for leaf in codec.leaves])
        if (found := self.actions.masks.locate(zeros)) is None:
            return []
        root, mask = found

        def start(path: Path) -> int:
            """Where the policy's own reading of the mask puts this part."""
            marked = replaced(mask, path, np.ones_like(pick(mask, path)))
            return int(self.actions.read_mask(marked, show(root)).argmax())

        paths = [path for path, _ in leaves_with_paths(mask)]
        return [".".join((*root, *path)) for path in sorted(paths, key=start)]

    def describe(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            side: {
                name: {"shape": ["batch", *axes, *shape], "dtype": dtype.name, "meaning": meaning}
                for name, (shape, dtype, meaning, axes) in ports.items()
            }
            for side, ports in (("inputs", self.inputs), ("outputs", self.outputs))
        }


def _check_unique(names: list[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} leaves of the spaces would be named {name!r} in the file. Rename the keys "
            "that hold a dot."
        )


def map_state(function: Callable[[str, Any], object], state: object, name: str = "state") -> Any:
    """A recurrent state of the same structure, with `function(name, array)` for each array."""
    if isinstance(state, tuple | list):
        return type(state)(map_state(function, x, f"{name}.{n}") for n, x in enumerate(state))
    if is_nested(state):
        parts = {k: map_state(function, x, f"{name}.{k}") for k, x in entries(state).items()}
        return Batch(parts) if isinstance(state, Batch) else parts
    return None if state is None else function(name, state)


def named_state(state: object) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_state(lambda name, array: found.setdefault(name, torch.as_tensor(array)), state)
    return found
