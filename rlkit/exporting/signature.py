"""The names, shapes and types of an exported file's inputs and outputs."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.nn.trunk import NOISE
from rlkit.policy import BasePolicy
from rlkit.spaces.columns import Path, children

STARTED = "state.started"


class Port(NamedTuple):
    """One input or output. `shape` leaves out the batch axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    meaning: str

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self.shape), self.dtype)


def dotted(root: str, path: Path) -> str:
    return ".".join((root, *path))


class Signature:
    """Flat names for all that a policy reads and returns. Input `state.x` gives `next_state.x`.

    Args:
        mask: Whether the mask is an input of its own; None decides by how the policy was trained.
        explore: Whether the file samples, and so needs the state of any exploration noise.
    """

    def __init__(self, policy: BasePolicy, mask: bool | None, explore: bool = False) -> None:
        observations, actions = policy.observation_codec.leaves, policy.action_codec.leaves
        trunk, options = policy.actor.trunk, policy.action_codec.mask_size
        _check_unique([leaf.name for leaf in (*observations, *actions)])
        if mask and not options:
            raise ValueError(f"{policy.action_space} has no choice to mask. Leave `mask` out.")
        self.inputs = {
            leaf.name: Port(leaf.shape, np.dtype(leaf.space.dtype), f"raw, in {leaf.space}")
            for leaf in observations
        }
        if normalizers := policy.input_transforms.present().of_observations:
            meaning = f"raw, as {normalizers[0].wrapper} got it"
            self.inputs["obs"] = Port(
                observations[0].shape, np.dtype(normalizers[0].dtype), meaning
            )
        # The inputs that, flattened and joined, are the mask.
        self.mask_parts = [] if mask else _masks_in_observation(policy, self.inputs)
        if mask is None:
            mask = bool(options) and policy.actor.trained_with_masks and not self.mask_parts
        if mask:
            width = policy.action_codec.joint_size if policy.actor.masks_are_joint else options
            meaning = f"true for each legal {'option' if width == options else 'combination'}"
            self.inputs["mask"] = Port((width,), np.dtype(bool), meaning)
            self.mask_parts = ["mask"]

        layout = {key: port for key, port in trunk.state_layout.items() if explore or key != NOISE}
        for leaf in actions if trunk.previous_action else ():
            port = Port(leaf.shape, leaf.dtype, "the last env action")
            self.inputs[dotted("prev_act", leaf.path)] = port
        if trunk.previous_reward:
            self.inputs["prev_rew"] = Port((), np.dtype(np.float32), "the last reward")
        if policy.reads_previous:
            # A zero is a real env action, so only the state can say that there was none yet.
            layout["started"] = (), "bool"

        self.outputs = {
            leaf.name: Port(leaf.shape, leaf.dtype, f"for the env, in {leaf.space}")
            for leaf in actions
        }
        self.state = [f"state.{key}" for key in layout]
        for name, (shape, dtype) in zip(self.state, layout.values(), strict=True):
            meaning = f"zeros at an episode's start, then the last next_{name}"
            self.inputs[name] = Port(shape, np.dtype(dtype), meaning)
            self.outputs[f"next_{name}"] = Port(shape, np.dtype(dtype), f"the next step's {name}")

    def describe(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            side: {
                name: {"shape": ["batch", *shape], "dtype": dtype.name, "meaning": meaning}
                for name, (shape, dtype, meaning) in ports.items()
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


def _masks_in_observation(policy: BasePolicy, inputs: dict[str, Port]) -> list[str]:
    codec = policy.observation_codec
    zeros = codec.nest([inputs[leaf.name].zeros(1) for leaf in codec.leaves])
    if (found := policy.action_codec.masks.locate(zeros)) is None:
        return []
    path, space = found[0], policy.observation_space
    for key in path[1:]:
        space = (children(space) or {})[key]
    return list(_in_mask_order(space, ".".join(path)))


def _in_mask_order(space: spaces.Space, name: str) -> Iterator[str]:
    parts = children(space)
    if parts is None:
        yield name
        return
    positions = [str(position) for position in range(len(parts))]
    for key in positions if set(positions) == set(parts) else sorted(parts):
        yield from _in_mask_order(parts[key], f"{name}.{key}")
