"""The command line of a benchmark whose parts each take seeds and give a result for one file."""

import argparse
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from rlkit.errors import CaptureWarning


def run_parts(
    description: str, functions: Sequence[Callable[[list[int]], object]], seeds: int, path: Path
) -> None:
    """Run the parts that the command line names, and merge their results into `path`."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seeds", type=int, default=seeds)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    warnings.simplefilter("error", CaptureWarning)
    for name in arguments.parts or parts:
        result = parts[name](list(range(arguments.seeds)))
        print(name, json.dumps(result), flush=True)
        results = json.loads(path.read_text()) if path.exists() else {}
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({**results, name: result}, indent=1) + "\n")
