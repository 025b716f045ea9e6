"""Time and peak memory of reading 100k and 1M transitions in each format (Linux only).

    python benchmarks/datasets.py [FORMAT...]

The data is random and has Hopper's shapes, in episodes of 500 steps. Each read is a process of its
own. Time is CPU time with the file in the page cache; memory is the rise of peak resident memory.
"""

import base64
import json
import multiprocessing
import pickle
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces

from command_line import add_names, make_parser
from doc_tables import markdown, table_row
from files import RESULTS, read_json, write_json
from rlkit.data.buffers.dataset_columns import buffer_around
from rlkit.offline import Dataset, read_dataset, write_dataset
from timing.results import machine

SAVED = RESULTS / "datasets.json"
SIZES = (100_000, 1_000_000)
LENGTH = 500
FILES = {
    "rlkit": "a.rlkit",
    "buffer": "a.ckpt",
    "hdf5": "a.hdf5",
    "npz": "a.npz",
    "minari": "a-v0",
    "jsonl": "a.jsonl",
    "jsonl-lz4": "a.json",
    "jsonl-steps": "a.ndjson",
    "csv": "a.csv",
    "parquet": "a.parquet",
}


def make(size: int) -> Dataset:
    rng = np.random.default_rng(0)
    seen = rng.standard_normal((size // LENGTH, LENGTH + 1, 11), np.float32)
    step = np.arange(1, size + 1)
    columns = {
        "obs": seen[:, :-1].reshape(size, 11),
        "obs_next": seen[:, 1:].reshape(size, 11),
        "act": rng.uniform(-1, 1, (size, 3)).astype(np.float32),
        "rew": rng.standard_normal(size),
        "terminated": step % (2 * LENGTH) == 0,
        "truncated": step % (2 * LENGTH) == LENGTH,
    }
    both = spaces.Box(-np.inf, np.inf, (11,)), spaces.Box(-1, 1, (3,))
    return Dataset(buffer_around(columns), *both)


def write_as_rllib(dataset: Dataset, path: Path) -> None:
    """With compressed observations, as RLlib writes by default."""

    def packed(values: np.ndarray) -> str:
        return base64.b64encode(lz4.frame.compress(pickle.dumps(values, 5))).decode()

    with path.open("w") as file:
        for start in range(0, len(dataset), LENGTH):
            rows = dataset.buffer[np.arange(start, start + LENGTH)]
            line = {"obs": packed(rows.obs), "new_obs": packed(rows.obs_next)}
            line |= {"actions": rows.act.tolist(), "rewards": rows.rew.tolist()}
            line |= {"terminateds": rows.terminated.tolist(), "truncateds": rows.truncated.tolist()}
            print(
                json.dumps({"type": "SampleBatch", **line, "eps_id": [start] * LENGTH}), file=file
            )


def write_steps(dataset: Dataset, path: Path) -> None:
    """With one row or one line for each step."""
    columns = {}
    for key in ("obs", "obs_next", "act", "rew", "terminated", "truncated"):
        values = getattr(dataset.buffer, key)
        flat = pa.array(values.reshape(-1))
        is_vector = values.ndim > 1
        columns[key] = (
            pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if is_vector else flat
        )
    table = pa.table(columns)
    if path.suffix == ".parquet":
        return pq.write_table(table, path)
    with path.open("w") as file:
        for batch in table.to_batches(LENGTH):
            file.writelines(json.dumps(step) + "\n" for step in batch.to_pylist())


def write(kind: str, size: int, path: Path) -> float:
    dataset = make(size)
    if kind == "buffer":
        dataset.buffer.save(path)
    elif kind == "jsonl-lz4":
        write_as_rllib(dataset, path)
    elif kind in ("jsonl-steps", "parquet"):
        write_steps(dataset, path)
    else:
        write_dataset(dataset, path)
    return checksum(dataset)


def checksum(dataset: Dataset) -> float:
    buffer = dataset.buffer
    return float(
        buffer.obs_next.sum(dtype=float) + buffer.act.sum(dtype=float) + dataset.returns[-1]
    )


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def read(path: Path) -> dict[str, float]:
    before, started = memory("VmRSS"), time.process_time()
    dataset = read_dataset(path)
    seconds, peak = time.process_time() - started, memory("VmHWM") - before
    keys = ("obs", "obs_next", "act", "rew", "terminated", "truncated", "done")
    data = sum(getattr(dataset.buffer, key).nbytes for key in keys)
    figures = {"seconds": seconds, "peak_mb": peak / 1e6, "data_mb": data / 1e6}
    return figures | {"checksum": checksum(dataset)}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(kind: str, size: int) -> dict[str, float]:
    """The median of three reads, or of as many as begin within five seconds."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / FILES[kind]
        expected, runs = apart(write, kind, size, path), []
        while len(runs) < 3 and sum(run["seconds"] for run in runs) < 5:
            runs.append(apart(read, path))
            if runs[-1].pop("checksum") != expected:
                raise RuntimeError(f"{kind} read other data than was written.")
        on_disk = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    figures = {key: round(statistics.median(run[key] for run in runs), 3) for key in runs[0]}
    return figures | {"file_mb": round(on_disk / 1e6, 1), "reads": len(runs)}


def main() -> None:
    parser = make_parser(__doc__)
    add_names(parser, "format", FILES)
    kinds = parser.parse_args().formats or list(FILES)
    results = read_json(SAVED)
    if results.get("machine") != machine():
        results = {"machine": machine(), "formats": {}}
    print(markdown(["Format", "Seconds, 100k", "1M", "Peak MB, 100k", "1M", "File MB, 1M"]))
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:  # So that imports are not measured.
            write(kind, LENGTH, Path(folder) / FILES[kind])
            read(Path(folder) / FILES[kind])
        small, large = (measure(kind, size) for size in SIZES)
        results["formats"][kind] = dict(zip(map(str, SIZES), (small, large), strict=True))
        write_json(SAVED, results)
        cells = [f"{each['seconds']:.2f}" for each in (small, large)]
        cells += [f"{size:.0f}" for size in (small["peak_mb"], large["peak_mb"], large["file_mb"])]
        print(table_row([f"`{kind}`", *cells]), flush=True)


if __name__ == "__main__":
    main()
