"""Finds the checkpoint that a file, a run folder or some bytes stand for."""

import json
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from rlkit import checkpoint
from rlkit.checks import check_path
from rlkit.errors import CheckpointError
from rlkit.run_files import CHECKPOINTS, CONFIG, check_version
from rlkit.trainer.ledger import numbered_checkpoints


class Found(NamedTuple):
    checkpoint: checkpoint.Checkpoint
    run_dir: Path | None
    """The run folder that the file lies in, if any."""
    may_resize: bool = False
    """Whether the user has asked for another number of envs than the run had."""


Saved = str | os.PathLike[str] | bytes | Found
"""A checkpoint file, a run folder, or a checkpoint in memory."""


def find(saved: Saved) -> Found:
    """The checkpoint that `saved` stands for: for a run folder, its newest good one."""
    if isinstance(saved, Found):
        return saved
    if isinstance(saved, bytes | bytearray | memoryview):
        return Found(checkpoint.read(saved), None)
    if not isinstance(saved, str | os.PathLike):
        raise TypeError(
            f"Expected a path or the bytes of a checkpoint, not {type(saved).__name__}."
        )
    path = check_path("The checkpoint's path", saved)
    if not path.is_dir():
        home = path.absolute().parent
        in_run = home.name == CHECKPOINTS and (home.parent / CONFIG).exists()
        return Found(checkpoint.read(path), home.parent if in_run else None)
    check_layout(path)
    damaged: list[str] = []
    for _, file in reversed(numbered_checkpoints(path)):
        try:
            found = checkpoint.read(file)
        except CheckpointError as error:
            damaged.append(str(error))
            continue
        if damaged:
            warnings.warn(
                f"Using {file}, because newer checkpoints cannot be read. {' '.join(damaged)}",
                stacklevel=3,
            )
        return Found(found, path)
    if damaged:
        raise CheckpointError(f"No checkpoint of the run {path} can be read. {' '.join(damaged)}")
    if (path / CONFIG).exists():
        raise CheckpointError(
            f"The run in {path} has no {CHECKPOINTS}/step-*.ckpt: it has not got as far as its "
            "first. If it has stopped, start it again in an empty folder."
        )
    raise CheckpointError(
        f"{path} has no {CHECKPOINTS}/step-*.ckpt. Give a run folder or a checkpoint file."
    )


def check_layout(run_dir: Path) -> None:
    """Refuse a folder of another version. A lost config.json is no reason to lose the run."""
    try:
        config = json.loads((run_dir / CONFIG).read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return
    if isinstance(config, dict):
        check_version(run_dir / CONFIG, config)
