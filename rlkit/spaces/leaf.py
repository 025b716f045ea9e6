"""One array of an observation: how a network reads it, and whether values fit it."""

import copy
import math
from typing import Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.errors import NonFiniteError, UnsupportedSpaceError
from rlkit.spaces.columns import Path

MIN_IMAGE_SIDE = 5

# Where the byte with the sign and the exponent's top seven bits lies, in each float of a type.
TOP_BYTES = {np.dtype("<f4"): slice(3, None, 4), np.dtype("<f8"): slice(7, None, 8)}
_FEW = 512


class Fault(NamedTuple):
    """The first bad row of a batch. `message` reads on from "env 3 returned"."""

    row: int
    message: str
    non_finite: bool = False

    @property
    def error_type(self) -> type[ValueError]:
        return NonFiniteError if self.non_finite else ValueError


class ObservationError(ValueError):
    """A fault that was met while padding, for the caller to say whose observation it was."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"Row {self.fault.row} of the observations has {self.fault.message}."


def all_finite(values: np.ndarray) -> bool:
    """Searches bytes, which on small arrays takes a fraction of the time of any NumPy function."""
    top = TOP_BYTES.get(values.dtype)
    if top is not None and values.size <= _FEW:
        exponents = values.tobytes()[top]
        if 0x7F not in exponents and 0xFF not in exponents:
            return True
    return 0 not in np.isfinite(values).tobytes()


class ObservationLeaf:
    """One array of an observation.

    `kind` says how a network reads it: a "float" or a "plain" leaf (integers, bits, masks) is
    a vector, a "category" is one-hot encoded and an "image" is convolved. A "padded" one is an
    array of a `PaddedPart`, and is read with the others of that part.

    Args:
        root: The name of what `path` starts from.
    """

    kind: Literal["float", "plain", "category", "image", "padded"]

    def __init__(self, path: Path, space: spaces.Space, root: str = "obs") -> None:
        self.path = path
        self.space = space
        self.name = ".".join((root, *path))
        self.shape = tuple(int(size) for size in space.shape or ())
        self.size = math.prod(self.shape)
        self.divisor = 1.0
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.kind = "category"
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.counts = np.asarray(counts, np.int64)
            self.start = np.asarray(space.start, np.int64)
        elif isinstance(space, spaces.MultiBinary):
            self.kind = "plain"
        elif isinstance(space, spaces.Box):
            self.kind = self._box_kind(space)
            high = float(space.high.max()) if self.size else 1
            if space.dtype == np.uint8 or (self.kind == "image" and high == 255):
                self.divisor = max(high, 1.0)
        else:
            raise UnsupportedSpaceError(
                f"{self.name} is {space}, which no built-in algorithm reads. Wrap the env so that "
                "it observes Gymnasium's own spaces, or write a policy of your own on BasePolicy."
            )

    def _box_kind(self, space: spaces.Box) -> Literal["float", "plain", "image"]:
        rank, key = len(self.shape), self.path[0] if self.path else None
        # What is only called "mask" may be a picture, such as a segmentation.
        is_grid = rank == 3 or (rank in (2, 4) and space.dtype == np.uint8)
        if key != "action_mask" and is_grid and min(self.sides) >= MIN_IMAGE_SIDE:
            return "image"
        is_float = np.issubdtype(space.dtype, np.floating) and key not in ("action_mask", "mask")
        return "float" if is_float else "plain"

    def unless_smaller(self, side: int) -> "ObservationLeaf":
        """This leaf; but for an image with both sides under `side`, one that is a vector."""
        if self.kind != "image" or max(self.sides) >= side:
            return self
        leaf = copy.copy(self)
        leaf.kind = "plain"
        return leaf

    @property
    def has_units(self) -> bool:
        """Whether it measures something on a scale of its own, unlike bits, masks and pixels."""
        space = self.space
        if not isinstance(space, spaces.Box) or self.path[:1] in (("action_mask",), ("mask",)):
            return False
        if self.kind == "float":
            return True
        # Floats that stay below 1, as a field in small units does, are not bits or brightness.
        reaches_one = space.dtype.kind != "f" or bool((space.high == 1).any())
        is_bits = reaches_one and bool((space.low >= 0).all() and (space.high <= 1).all())
        is_pixels = self.kind == "image" and (self.divisor > 1 or space.dtype == np.uint8)
        return not (is_bits or is_pixels)

    @property
    def sides(self) -> tuple[int, ...]:
        """An image's height and width."""
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels_last(self) -> bool:
        """Whether the last of an image's three axes is the channel: the odd one, or the short."""
        if len(self.shape) < 3:
            return False
        first, middle, last = self.shape[-3:]
        if min(first, last) >= MIN_IMAGE_SIDE and middle in (first, last):
            return middle != last
        return last < first

    def find_fault(self, values: np.ndarray, final: np.ndarray | None = None) -> Fault | None:
        if values.dtype.kind not in "biuf":
            for row, value in enumerate(values):
                if np.shape(value) != self.shape:
                    return self._shape_fault(row, np.shape(value))
            row = int(np.argmin([np.asarray(value).dtype.kind in "biuf" for value in values]))
            return Fault(row, f"{self.name} {values[row]!r}, which is not numeric")
        if values.shape[1:] != self.shape:
            return self._shape_fault(0, values.shape[1:])
        if values.dtype.kind == "f" and not all_finite(values):
            where = tuple(int(axis) for axis in np.argwhere(~np.isfinite(values))[0])
            position = str(list(where[1:])) if self.shape else ""
            return Fault(where[0], f"{self.name}{position} {values[where]}", non_finite=True)
        if self.kind == "category":
            end = self.start + self.counts
            if final is not None:
                end = end + final.reshape(-1, *[1] * len(self.shape))
            outside = (values < self.start) | (values >= end)
            if values.dtype.kind == "f":
                outside |= values != values.round()
            if 1 in outside.tobytes():
                row = int(np.argwhere(outside)[0, 0])
                return Fault(row, f"{self.name} {values[row]}, which is not in {self.space}")
        return None

    def _shape_fault(self, row: int, shape: tuple[int, ...]) -> Fault:
        return Fault(row, f"{self.name} of shape {shape} where its space has shape {self.shape}")
