"""The results files: figures by row and entrant, with the machine that gave them."""

import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from files import RESULTS, read_json, write_json

FOLDER = RESULTS / "speed"

Figures = dict[str, dict[str, Any]]
"""By entrant. For a workload: `rounds` (each with work, updates and seconds), versions, a note."""


def entrants_here(path: Path, row: str) -> Figures:
    """A row's figures, if this machine gave them."""
    saved = read_json(path).get(row, {})
    return saved["entrants"] if saved.get("machine") == machine() else {}


def merge(path: Path, row: str, figures: Figures) -> None:
    """Replace these entrants' figures. The others' stay, unless another machine gave them."""
    results, kept = read_json(path), entrants_here(path, row)
    taken = datetime.now(UTC).isoformat(timespec="seconds")
    new = {entrant: {"taken": taken, **values} for entrant, values in figures.items()}
    results[row] = {"machine": machine(), "entrants": kept | new}
    write_json(path, results)


def machine() -> dict[str, Any]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "vectors": [name for name in ("avx2", "avx512f", "asimd", "sve") if name in flags],
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
