"""Reads what a user passes for one observation with padded parts, or for a batch of them."""

from collections.abc import Callable

import numpy as np

from rlkit.spaces.columns import Columns, Path, object_array, pick
from rlkit.spaces.leaf import ObservationError
from rlkit.spaces.observation import ObservationCodec
from rlkit.spaces.padded import PaddedPart


def is_single(obs: Columns, codec: ObservationCodec) -> bool:
    """Whether `obs`, with dicts for its tuples, is one observation. Padded arrays are a batch."""
    for part in codec.parts:
        if not isinstance(part, PaddedPart):
            return len(np.shape(pick(obs, part.path))) <= len(part.shape)
    part = codec.padded[0]
    value = pick(obs, part.path)
    if part.is_padded(value):
        return False
    if (as_one := _fault(part, [value])) is None:
        return True
    if not isinstance(value, tuple | list | np.ndarray) or as_one.fault.non_finite:
        return True
    # If neither fits, the reading that got further will give the better error.
    as_many = _fault(part, value)
    return not (as_many is None or as_many.fault.row or as_many.fault.non_finite)


def as_rows(
    obs: Columns,
    codec: ObservationCodec,
    single: bool,
    convert: Callable[[Columns], Columns],
    path: Path = (),
) -> Columns:
    """Columns, with an object in each row for a padded part, and `convert` of all else."""
    for part in codec.padded:
        if part.path == path and not part.is_padded(obs):
            return object_array([obs] if single else list(obs))
    if type(obs) is not dict:
        return convert(obs)
    return {key: as_rows(part, codec, single, convert, (*path, key)) for key, part in obs.items()}


def _fault(part: PaddedPart, rows: Columns) -> ObservationError | None:
    try:
        part.pad(rows, {})
    except ObservationError as error:
        return error
    return None
