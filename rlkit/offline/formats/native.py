"""Our own files: datasets, which are checkpoints of columns and spaces, and saved buffers."""

from pathlib import Path
from typing import Any

from gymnasium import Space

from rlkit import checkpoint
from rlkit.data import ReplayBuffer
from rlkit.data.buffers.dataset_columns import columns_of
from rlkit.errors import CheckpointError, DatasetError
from rlkit.offline.formats import ragged
from rlkit.offline.log import ActionOrigin, Log, reported_as
from rlkit.offline.rows import pruned
from rlkit.spaces import Columns, object_array, pick, unstack
from rlkit.spaces.columns import VARIABLE, replaced, walk

VERSION = 1
_PACKED = "packed dataset"
"""The kind of a dataset with sets, graphs or a OneOf, which releases without them must refuse."""


def write(path: Path, columns: dict[str, Columns], spaces: dict[str, Any]) -> None:
    kind, places = "dataset", _ragged_places(columns, spaces.get("observation_space"))
    for place in places:
        kind, values = _PACKED, pick(columns, place)
        rows = unstack(values) if type(values) is dict else list(values)
        columns = replaced(columns, place, ragged.pack(rows))
    checkpoint.save(columns, path, meta={"kind": kind, "version": VERSION, **spaces})


def _ragged_places(columns: dict[str, Columns], space: object) -> list[tuple[str, ...]]:
    leaves = walk(space) if isinstance(space, Space) else ()
    paths = [path for path, leaf in leaves if isinstance(leaf, VARIABLE)]
    return [(key, *path) for key in ("obs", "obs_next") if key in columns for path in paths]


def read(path: Path, log: Log) -> None:
    log.open(str(path))
    log.reserve(path.stat().st_size)
    with checkpoint.read(path) as saved:
        meta = saved.meta if type(saved.meta) is dict else {}
        if meta.get("kind") in ("trainer", "policy"):
            raise DatasetError(
                "it is the checkpoint of a run or a policy, not a dataset. Make one from it with "
                "`rlkit record`, or save the run's buffer."
            )
        if meta.get("kind") not in ("dataset", _PACKED):
            add_buffer(build_buffer(saved), log)
            return
        check_version(meta.get("version"))
        columns = saved.build()
    if type(columns) is not dict:
        raise DatasetError("it is damaged: it holds no columns.")
    if meta["kind"] == _PACKED:
        with reported_as("it is damaged", ValueError, TypeError, LookupError):
            for place in _ragged_places(columns, meta.get("observation_space")):
                values = object_array(ragged.unpack(pick(columns, place)))
                columns = replaced(columns, place, values)
    log.formats.append("rlkit")
    log.store_spaces(meta)
    log.add(columns, exact=True)


def build_buffer(saved: checkpoint.Checkpoint) -> Any:
    try:
        return saved.build()
    except CheckpointError as error:
        if "compute_reward_fn" not in str(error):
            raise
    # Only the stored transitions are read, so a hindsight buffer's function is never called.
    return saved.build(compute_reward_fn=lambda achieved, desired: None)


def add_buffer(buffer: object, log: Log) -> None:
    if not isinstance(buffer, ReplayBuffer):
        raise DatasetError(f"it holds a {type(buffer).__name__}, not a dataset or a buffer.")
    log.formats.append("buffer")
    log.file.origin = ActionOrigin.POLICY
    if len(buffer):
        log.add(pruned(columns_of(buffer)), exact=True)


def check_version(version: object) -> None:
    if version != VERSION:
        raise DatasetError(
            f"it has dataset version {version!r:.40}, and this rlkit reads version {VERSION}. "
            "Upgrade rlkit."
        )
