"""RLlib's default output: Parquet with one episode, or a piece of one, in each row, in msgpack.

msgpack is plain data. Its arrays of objects are pickles, and are never loaded.
"""

import re
from typing import Any

import numpy as np

from rlkit.errors import DatasetError
from rlkit.extras import require
from rlkit.offline.formats import arrow, json_lines, pickled
from rlkit.offline.log import Log, errors_at, reported_as

COLUMN = "item"
_PICKLE = object()
_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def read(name: str, file: arrow.ParquetFile, log: Log) -> None:
    msgpack = require("msgpack", "offline", "A dataset of RLlib's episodes")
    log.open(name, lambda row, step: f"row {row}, step {step}")
    log.formats.append("parquet")
    reader = json_lines.Reader(log)
    items = (item for batch in file.batches() for item in batch.column(0))
    for number, item in enumerate(items):
        with errors_at(f"row {number}"):
            with reported_as(f"{COLUMN!r} is not one of RLlib's episodes", *_ERRORS):
                data = item.as_py()
                log.reserve(8 * len(data))  # as lists
                batch = _batch(msgpack.unpackb(data, object_hook=_decoded), log)
            reader.read_batch(number, batch, None, by_rows=True)


def _decoded(value: dict[Any, Any]) -> object:
    """An array or a number of NumPy's, as msgpack-numpy spells it, in Python's own types."""
    if b"nd" not in value:
        return value
    code = value[b"type"]
    if type(code) is not str or not re.fullmatch(f"[<>|=]?({pickled.PLAIN_DTYPE})", code):
        return _PICKLE
    array = np.frombuffer(value[b"data"], code).reshape(value.get(b"shape", ()))
    return array.tolist() if array.size else []


def _holds_pickle(value: object) -> bool:
    if type(value) is dict:
        return any(map(_holds_pickle, value.values()))
    if type(value) is list and not set(map(type, value)) <= {int, float}:
        return any(map(_holds_pickle, value))
    return value is _PICKLE


def _batch(state: dict[str, Any], log: Log) -> dict[str, Any]:
    """An episode's state as the columns of RLlib's JSON."""

    def rows(name: str, buffer: dict[str, Any], is_needed: bool) -> list[Any]:
        if not _holds_pickle(data := buffer["data"]):
            return data[buffer["lookback"] :]  # Those before belong to the piece before.
        fault = f"{name!r:.80} holds pickled objects, which could run code"
        if is_needed:
            raise DatasetError(f"{fault}. Only numbers and arrays of them are read.")
        log.note(f"{log.file.name}: {fault}, and is left out.")
        return []

    seen, actions, rewards = (
        rows(k, state[k], True) for k in ("observations", "actions", "rewards")
    )
    count = len(rewards)
    batch = {"obs": seen[:-1], "new_obs": seen[1:], "actions": actions, "rewards": rewards}
    for key, flag in (("terminateds", "is_terminated"), ("truncateds", "is_truncated")):
        batch[key] = [state[flag] and step == count - 1 for step in range(count)]
    batch["eps_id"] = [state["id_"]] * count
    batch["t"] = list(range(state["t_started"], state["t_started"] + count))
    if infos := rows("infos", state["infos"], False)[1:]:
        batch["infos"] = infos
    for key, buffer in (state.get("extra_model_outputs") or {}).items():
        if buffer and (values := rows(key, buffer, False)):
            batch.setdefault(key, values)
    return batch
