"""Where the benchmarks keep things, and the reading and writing of a file of results."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RESULTS = ROOT / "benchmarks" / "results"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if nothing has been saved there."""
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write_json(path: Path, results: dict[str, Any], indent: int | None = 1) -> None:
    write_whole(path, json.dumps(results, indent=indent) + "\n")


def write_whole(path: Path, text: str) -> None:
    """A benchmark that is stopped leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, "utf-8")
    partial.replace(path)
