"""What the writers and the readers of run folders agree on. It imports no torch."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

VERSION = 1
"""That of config.json covers the logs and the layout too. A sweep's records each carry it."""
CONFIG, PROGRESS, CHECKPOINTS = "config.json", "progress.jsonl", "checkpoints"
TRIAL, SUPERSEDED, LEDGER = "trial.json", "superseded", ".ledger.json"
FINAL_EVALUATION = "final-evaluation.json"
RETURN, SUCCESS_RATE, AGAINST_RANDOM = "return", "success_rate", "against_random"
RECENT_EPISODES = 100
"""A run's training scores are means over so many."""
INCIDENTAL = (
    *("preset", "encoding", "run_dir", "progress", "loggers", "address"),
    *("checkpoint_every", "keep_checkpoints", "video_every", "video_episodes", "video_format"),
)
"""Settings that change where and how a run is watched and kept, but not what it learns."""


def read_json(file: Path) -> dict[str, Any]:
    """One of a run's JSON files. Raises `ValueError` if it is damaged."""
    with suppress(RecursionError):
        if isinstance(contents := json.loads(file.read_text("utf-8-sig")), dict):
            return contents
    raise ValueError("it holds no keys with values")


def check_version(file: Path, contents: Mapping[str, Any]) -> None:
    """A file that names no version has the first."""
    if (version := contents.get("version", 1)) != VERSION:
        found = f"{file} has version {version!r:.20}"
        raise ValueError(f"{found}, and this rlkit reads {VERSION}. Upgrade it.")


def position(record: Mapping[str, Any]) -> int:
    """How far the run was, at a result or at an evaluation."""
    return record.get("offline_steps", 0) + record["env_steps"]


def split_score(score: str | None) -> tuple[int, str]:
    """The sign and the metric of a run's `score`, such as "success_rate" or "-cost"."""
    name = score or RETURN
    return -1 if name.startswith("-") else 1, name.removeprefix("-")


def score_name(evaluation: Mapping[str, Any], score: str | None) -> str:
    """With no `score`, the return; but against random play, if the evaluation has that."""
    against_random = f"{AGAINST_RANDOM}/{RETURN}"
    return score or (against_random if against_random in evaluation.get("metrics", ()) else RETURN)


def score_of(evaluation: Mapping[str, Any], score: str | None) -> float | None:
    """What an evaluation scored, if it has that metric. More is better."""
    sign, name = split_score(score_name(evaluation, score))
    value = evaluation["return_mean"] if name == RETURN else evaluation["metrics"].get(name)
    return None if value is None else sign * value


def broken_limits(metrics: Mapping[str, float], limits: Mapping[str, float]) -> list[str]:
    """The keys whose mean cost is over its limit, or is not known."""
    return [key for key, limit in limits.items() if not metrics.get(key, math.inf) <= limit]


def excess_cost(metrics: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """The sum of what is over each limit: as a share of it or, where that is 0, as it stands."""
    broken = broken_limits(metrics, limits)
    return sum(
        (metrics.get(key, math.inf) - limits[key]) / (abs(limits[key]) or 1) for key in broken
    )


def make_superseded(run_dir: Path) -> Path:
    """A new folder for what a run sets aside."""
    names = (run_dir / SUPERSEDED / str(number) for number in count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir(parents=True)
    return aside
