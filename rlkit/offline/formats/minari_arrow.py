"""An episode of Minari's Arrow and Parquet forms, as the tree that its HDF5 form has."""

from pathlib import Path
from typing import Any

from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.formats import arrow
from rlkit.offline.log import Log, error_at, errors_at, reported_as
from rlkit.spaces import Columns
from rlkit.spaces.columns import children

_SPACE_OF = {"observations": "observation_space", "actions": "action_space"}


def read_episode(folder: Path, given: dict[str, Any], log: Log) -> dict[str, Columns]:
    """`given` has the two spaces. The table has a row for each observation."""
    paths = [path for suffix in ("arrow", "parquet") for path in folder.glob(f"part-*.{suffix}")]
    if len(paths) != 1:
        raise DatasetError(f"it has {len(paths)} files such as part-0.arrow, and should have one.")
    with errors_at(paths[0].name):
        table, stored = arrow.read_whole(paths[0], log)
    tree: dict[str, Columns] = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        with reported_as(f"{name!r} is too large", ValueError):
            array = column.combine_chunks()
        if name == "infos":
            tree[name] = arrow.to_any_columns(array, stored.get(name))
            continue
        try:  # The last row of the others is padding.
            values = arrow.to_columns(array if name == "observations" else array[:-1])
        except arrow.RowError as error:
            raise error_at(f"step {error.row}", error.of(name)) from None
        tree[name] = _unflattened(values, given.get(_SPACE_OF.get(name, "")))
    return tree


def _unflattened(values: Columns, space: spaces.Space | None) -> Columns:
    if type(values) is dict:
        parts = children(space) or {}
        return {key: _unflattened(part, parts.get(key)) for key, part in values.items()}
    shape = None if space is None else space.shape
    if shape is None or values.ndim != 2:
        return values
    with reported_as(f"rows of {values.shape[1]} values do not fit {space}", ValueError):
        return values.reshape(len(values), *shape)
