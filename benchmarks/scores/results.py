"""One JSON file for each row: its settings, and the result of each seed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rlkit
from files import read_json, write_whole
from rlkit.multiagent import MultiAgentPolicy


def read(row: Any, results: Path) -> dict[str, Any]:
    return read_json(results / f"{row.stem}.json") or {"settings": None, "runs": {}}


def write(row: Any, results: Path, result: dict[str, Any]) -> None:
    runs = ",\n".join(f'  "{seed}": {json.dumps(run)}' for seed, run in result["runs"].items())
    text = f'{{"settings": {json.dumps(result["settings"])},\n "runs": {{\n{runs}\n}}}}\n'
    write_whole(results / f"{row.stem}.json", text)


def describe(
    trainer: rlkit.Trainer, steps: int, dataset: dict[str, Any] | None = None
) -> dict[str, Any]:
    """What a row and its preset come to, as JSON would give it back."""
    source = {"dataset": dataset} if dataset else {"num_envs": trainer.collector.env_num}
    policy = trainer.policy
    if isinstance(policy, MultiAgentPolicy):
        policy = policy["shared"]
    settings = {"steps": steps, **source, **policy.settings(), **trainer.scheduler.describe()}
    return json.loads(json.dumps(settings, default=str))


def is_outdated(result: dict[str, Any], settings: dict[str, Any]) -> bool:
    """A hyperparameter that is newer than the result does not outdate it."""
    saved = result["settings"]
    return saved is None or any(settings.get(name) != value for name, value in saved.items())


def seeds_to_run(
    row: Any, results: Path, settings: dict[str, Any], seeds: Iterable[int], again: bool = False
) -> list[int]:
    """Those that have no result. Outdated results are dropped first, and with `again` all."""
    if again or is_outdated(read(row, results), settings):
        write(row, results, {"settings": settings, "runs": {}})
    runs = read(row, results)["runs"]
    return [seed for seed in seeds if str(seed) not in runs]


def add_run(row: Any, results: Path, seed: int, run: dict[str, Any]) -> None:
    result = read(row, results)
    result["runs"][str(seed)] = run
    write(row, results, result)
