"""What the writers and the readers of run folders agree on. It imports no torch."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

VERSION = 1
"""That of config.json covers the logs and the layout too. A sweep's records each carry it."""
CONFIG, PROGRESS, CHECKPOINTS = "config.json", "progress.jsonl", "checkpoints"
TRIAL, SUPERSEDED, LEDGER = "trial.json", "superseded", ".ledger.json"
INCIDENTAL = (
    *("preset", "encoding", "run_dir", "progress", "loggers", "address"),
    *("checkpoint_every", "keep_checkpoints", "video_every", "video_episodes", "video_format"),
)
"""Settings that change where and how a run is watched and kept, but not what it learns."""


def check_version(file: Path, contents: Mapping[str, Any]) -> None:
    """A file that names no version has the first."""
    if (version := contents.get("version", 1)) != VERSION:
        raise ValueError(
            f"{file} has version {version!r:.20}, and this rlkit reads {VERSION}. Upgrade it."
        )


def position(record: Mapping[str, Any]) -> int:
    """How far the run was, at a result or at an evaluation."""
    return record.get("offline_steps", 0) + record["env_steps"]


def make_superseded(run_dir: Path) -> Path:
    """A new folder for what a run sets aside."""
    names = (run_dir / SUPERSEDED / str(number) for number in count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir(parents=True)
    return aside
