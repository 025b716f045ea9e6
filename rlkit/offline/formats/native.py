"""Our own files: datasets, which are checkpoints of columns and spaces, and saved buffers."""

from pathlib import Path
from typing import Any

from rlkit import checkpoint
from rlkit.data import ReplayBuffer
from rlkit.data.buffers.dataset_columns import columns_of
from rlkit.errors import CheckpointError, DatasetError
from rlkit.offline.log import ActionOrigin, Log
from rlkit.offline.rows import pruned
from rlkit.spaces import Columns

VERSION = 1


def write(path: Path, columns: dict[str, Columns], spaces: dict[str, Any]) -> None:
    checkpoint.save(columns, path, meta={"kind": "dataset", "version": VERSION, **spaces})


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
        check_version(meta.get("version"))
        columns = saved.build()
    if type(columns) is not dict:
        raise DatasetError("it is damaged: it holds no columns.")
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
