"""Random env actions, from a generator of the collector's own."""

import copy
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rlkit.errors import UnsupportedSpaceError
from rlkit.seeding import stream
from rlkit.spaces import ActionCodec, Columns, stack, unstack
from rlkit.spaces.masks import AUTO


def codec_for(space: spaces.Space | None, mask_key: str = AUTO) -> ActionCodec | None:
    """None for the spaces that only a custom policy acts in, such as Text or Graph."""
    if not isinstance(space, spaces.Space):
        return None
    try:
        return ActionCodec(space, mask_key, integers_as_choices=True)
    except UnsupportedSpaceError:
        return None


class RandomActions:
    """Samples each env's own action space, under its mask.

    Without `seed` it follows the first action space, if that was seeded, or else the policy.
    """

    def __init__(
        self, action_spaces: Sequence[spaces.Space], seed: int | None, policy_seed: int | None
    ) -> None:
        first = action_spaces[0]
        self.spaces = action_spaces
        self.shared = all(space is first or space == first for space in action_spaces)
        self.codecs = [codec_for(space) for space in action_spaces[: 1 if self.shared else None]]
        if seed is None and isinstance(first, spaces.Space) and first._np_random is not None:
            # Drawing from a copy leaves the user's own samples of the space as they were.
            seed = int(copy.deepcopy(first.np_random).integers(2**63))
        self.rng = stream(policy_seed if seed is None else seed, "random actions")

    def sample(self, envs: np.ndarray, mask: np.ndarray | None) -> Columns:
        if self.shared and self.codecs[0] is not None:
            return self.codecs[0].sample(self.rng, len(envs), mask)
        actions = []
        for row, env in enumerate(envs.tolist()):
            space, codec = self.spaces[env], self.codecs[0 if self.shared else env]
            if codec is not None:
                legal = None if mask is None else mask[row : row + 1]
                actions += unstack(codec.sample(self.rng, 1, legal), space)
            elif isinstance(space, spaces.Space):
                space = copy.deepcopy(space)
                space.seed(int(self.rng.integers(2**31)))
                actions.append(space.sample())
            else:
                raise TypeError(
                    f"random=True samples the action space, but neither env {env} nor the policy "
                    "declares one. Give the env an `action_space`."
                )
        return stack(actions, self.spaces[0])
