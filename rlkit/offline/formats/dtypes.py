"""The types that numbers from text stand for, since text gives only int64 and float64."""

from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import DTypeLike

from rlkit.offline.formats.names import FLAGS
from rlkit.offline.log import Log
from rlkit.spaces.columns import ArraySpace, Path, children


def narrow(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Numbers that were parsed from text in the type that they stand for, if it can hold them."""
    if values.dtype == dtype or not {values.dtype.kind, np.dtype(dtype).kind} <= set("biuf"):
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    fits = np.isfinite(cast) == np.isfinite(values) if cast.dtype.kind == "f" else cast == values
    return cast if fits.all() else values


def as_meant(log: Log, path: Path, values: np.ndarray) -> np.ndarray:
    """Numbers from text in the type of their space, or else in a smaller one that loses nothing."""
    if path[0] in FLAGS:
        return narrow(values, bool)
    if path[0] not in ("obs", "obs_next", "act") or type(values) is not np.ndarray:
        return values
    if (dtype := dtype_at(log.space_of(path[0]), path[1:])) is not None:
        return narrow(values, dtype)
    if values.dtype == np.float64:
        single = narrow(values, np.float32)
        return single if (single == values).all() else values
    return narrow(values, np.uint8) if values.dtype == np.int64 and values.ndim > 2 else values


def dtype_at(space: Space | None, path: Path) -> Any:
    for key in path:
        space = (children(space) or {}).get(key)
    return space.dtype if isinstance(space, ArraySpace) else None
