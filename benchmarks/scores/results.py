"""One JSON file for each row: its settings, and the result of each seed."""

import json
import os
from pathlib import Path
from typing import Any


def read(row: Any, results: Path) -> dict[str, Any]:
    path = results / f"{row.stem}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {"settings": None, "runs": {}}


def write(row: Any, results: Path, result: dict[str, Any]) -> None:
    runs = ",\n".join(f'  "{seed}": {json.dumps(run)}' for seed, run in result["runs"].items())
    results.mkdir(parents=True, exist_ok=True)
    partial = results / f"{row.stem}.partial"
    text = f'{{"settings": {json.dumps(result["settings"])},\n "runs": {{\n{runs}\n}}}}\n'
    partial.write_text(text, "utf-8")
    os.replace(partial, partial.with_suffix(".json"))


def is_outdated(result: dict[str, Any], settings: dict[str, Any]) -> bool:
    """A hyperparameter that is newer than the result does not outdate it."""
    saved = result["settings"]
    return saved is None or any(settings.get(name) != value for name, value in saved.items())
