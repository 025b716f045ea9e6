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
from rlkit.spaces import Columns, object_array, pick
from rlkit.spaces.columns import VARIABLE, holds_objects, replaced, walk

VERSION = 1
PACKED_VERSION = 2
"""Of a file in this format that packs sets, graphs or a OneOf. Others stay open to version 1."""


def write(path: Path, columns: dict[str, Columns], spaces: dict[str, Any]) -> None:
    version = VERSION
    for place in _ragged_places(columns, spaces.get("observation_space")):
        if holds_objects(values := pick(columns, place)):  # A run's buffer has them padded.
            version, columns = PACKED_VERSION, replaced(columns, place, ragged.pack(list(values)))
    checkpoint.save(columns, path, meta={"kind": "dataset", "version": version, **spaces})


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
        if meta.get("kind") != "dataset":
            add_buffer(build_buffer(saved), log)
            return
        check_version(meta.get("version"), PACKED_VERSION)
        columns = saved.build()
    if type(columns) is not dict:
        raise DatasetError("it is damaged: it holds no columns.")
    if meta["version"] == PACKED_VERSION:
        with reported_as("it is damaged", ValueError, TypeError, LookupError):
            for place in _ragged_places(columns, meta.get("observation_space")):
                if type(packed := pick(columns, place)) is list:
                    columns = replaced(columns, place, object_array(ragged.unpack(packed)))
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


def check_version(version: object, newest: int = VERSION) -> None:
    if version not in (VERSION, newest):
        raise DatasetError(
            f"it has dataset version {version!r:.40}, and this rlkit reads up to version {newest}. "
            "Upgrade rlkit."
        )
