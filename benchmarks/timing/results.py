"""The results file: figures by row and entrant, with the machine that gave them."""

import json
import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from timing.measure import Figures


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, row: str, figures: Figures) -> None:
    """Replace these entrants' figures. The others' stay, unless another machine gave them."""
    results, here = read(path), machine()
    kept = results[row]["entrants"] if results.get(row, {}).get("machine") == here else {}
    taken = datetime.now(UTC).isoformat(timespec="seconds")
    new = {entrant: {"taken": taken, **values} for entrant, values in figures.items()}
    results[row] = {"machine": here, "entrants": kept | new}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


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
