"""An observation space as a list of arrays, and whether observations fit it."""

import numpy as np
from gymnasium import spaces

from rlkit.spaces.columns import Columns, Path, nest, pick, replaced, unstack
from rlkit.spaces.leaf import TOP_BYTES, Fault, ObservationError, all_finite
from rlkit.spaces.padded import PaddedPart, Widths, arrays_of, parts_of


class ObservationCodec:
    """Splits observations into the leaves of their space.

    Args:
        text_key: The dotted name of a vector of bytes that is to be read as text.

    Attributes:
        parts: One for each leaf of the space.
        padded: Those parts whose size varies. Each becomes several arrays.
        leaves: One for each array of an observation that has been through `pad`.
    """

    def __init__(self, space: spaces.Space, text_key: str | None = None) -> None:
        self.space, self.text_key = space, text_key
        self.parts = parts_of(space, "obs", text_key)
        self.padded = [part for part in self.parts if isinstance(part, PaddedPart)]
        self.leaves = [leaf for part in self.parts for leaf in arrays_of(part)]
        first = self.leaves[0]
        self._plain_shape = None if first.path or first.kind == "category" else first.shape

    def flatten(self, obs: Columns) -> list[np.ndarray]:
        return [pick(obs, leaf.path) for leaf in self.leaves]

    def nest(self, values: list[np.ndarray]) -> Columns:
        return nest([leaf.path for leaf in self.leaves], values)

    def declared(self, obs: Columns) -> Columns:
        """The leaves of `obs` that its space declares. An env may add keys of any kind."""
        return self.nest(self.flatten(obs)) if type(obs) is dict else obs

    def pad(self, obs: Columns, widths: Widths) -> Columns:
        """`obs` with arrays in place of its sets, graphs and texts. What is padded stays as it is.

        Raises:
            ObservationError: If such a value is missing, too large, or does not fit its space.
        """
        for part in self.padded:
            try:
                values = pick(obs, part.path)
            except (KeyError, IndexError, TypeError):
                fault = Fault(_row_without(obs, part.path), f"an observation without {part.name}")
                raise ObservationError(fault) from None
            if not part.is_padded(values):
                rows = unstack(values) if type(values) is dict else values
                obs = replaced(obs, part.path, part.pad(rows, widths))
        return obs

    def find_fault(self, obs: Columns, final: np.ndarray | None = None) -> Fault | None:
        """The first row that a network cannot read. Bounds and dtypes are not enforced.

        In the rows that are `final`, a category may be one past its last, as is a step counter at
        its time limit in envpool's puzzles. Nothing acts on it, and it reads as no category.
        """
        plain = type(obs) is np.ndarray and obs.shape[1:] == self._plain_shape
        if plain and obs.dtype in TOP_BYTES and all_finite(obs):
            return None
        for leaf in self.leaves:
            try:
                values = pick(obs, leaf.path)
            except (KeyError, IndexError, TypeError):
                return Fault(_row_without(obs, leaf.path), f"an observation without {leaf.name}")
            if not isinstance(values, np.ndarray):
                return Fault(0, f"a dict as {leaf.name}, where its space is {leaf.space}")
            if (fault := leaf.find_fault(values, final)) is not None:
                return fault
        return None


def _row_without(obs: Columns, path: Path) -> int:
    """Rows whose keys differ do not stack, so they arrive as an object array of dicts."""
    for depth, key in enumerate(path):
        if isinstance(obs, np.ndarray):
            for row, item in enumerate(obs):
                try:
                    pick(item, path[depth:])
                except (KeyError, IndexError, TypeError):
                    return row
            break
        obs = obs.get(key, {})
    return 0
