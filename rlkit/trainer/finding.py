"""Finds the checkpoint that a file, a run folder or some bytes stand for."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from rlkit import checkpoint
from rlkit.checks import check_path
from rlkit.errors import CheckpointError
from rlkit.run_files import CHECKPOINTS, CONFIG, check_version, read_json
from rlkit.trainer.ledger import numbered_checkpoints


class Found(NamedTuple):
    checkpoint: checkpoint.Checkpoint
    run_dir: Path | None
    """The run folder that the file lies in, if any."""
    may_resize: bool = False
    """Whether the user has asked for another number of envs than the run had."""

    def meta(self, *kinds: str) -> dict[str, Any]:
        """The checkpoint's description of itself, which must be of a "trainer" or a "policy"."""
        meta, kinds = self.checkpoint.meta, kinds or ("trainer", "policy")
        kind = meta.get("kind") if isinstance(meta, dict) else None
        if not isinstance(kind, str) or kind not in kinds:
            alone = "a policy alone; rlkit.load_policy reads it"
            held = alone if kind == "policy" else "something else"
            raise CheckpointError(f"This checkpoint holds no {' or '.join(kinds)}, but {held}.")
        policy = meta.get("policy")
        is_sound = isinstance(policy, dict) and isinstance(policy.get("slots"), list)
        if kind == "trainer":
            is_sound &= isinstance(meta.get("schedules"), dict) and "has_buffer" in meta
        if not is_sound:
            raise CheckpointError(f"The checkpoint's description of its {kind} is malformed.")
        return meta

    @property
    def policy_path(self) -> tuple[str, ...]:
        """Where the policy is in the saved tree."""
        return ("policy",) if self.meta()["kind"] == "trainer" else ()

    @property
    def was_offline(self) -> bool:
        """Whether the run had no envs to train on, so that it may go on with any."""
        return "data" in self.meta() and self.meta().get("num_envs") is None


Saved = str | os.PathLike[str] | bytes | Found
"""A checkpoint file, a run folder, or a checkpoint in memory."""


def find(saved: Saved) -> Found:
    """The checkpoint that `saved` stands for: for a run folder, its newest good one."""
    if isinstance(saved, Found):
        return saved
    if isinstance(saved, bytes | bytearray | memoryview):
        return Found(checkpoint.read(saved), None)
    if not isinstance(saved, str | os.PathLike):
        kind = type(saved).__name__
        raise TypeError(f"Expected a path or the bytes of a checkpoint, not {kind}.")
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
            said = f"Using {file}, because newer checkpoints cannot be read. {' '.join(damaged)}"
            warnings.warn(said, stacklevel=3)
        return Found(found, path)
    if damaged:
        raise CheckpointError(f"No checkpoint of the run {path} can be read. {' '.join(damaged)}")
    lacks = f"{path} has no {CHECKPOINTS}/step-*.ckpt"
    if (path / CONFIG).exists():
        raise CheckpointError(
            f"The run in {lacks}: it has not got as far as its first. If it has stopped, start it "
            "again in an empty folder."
        )
    raise CheckpointError(f"{lacks}. Give a run folder or a checkpoint file.")


def check_layout(run_dir: Path) -> None:
    """Refuse a folder of another version. A lost config.json is no reason to lose the run."""
    try:
        config = read_json(run_dir / CONFIG)
    except (OSError, ValueError):
        return
    check_version(run_dir / CONFIG, config)
