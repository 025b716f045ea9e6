"""A run's numbers for TensorBoard. The package is imported only once a run writes to a folder."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.atomic import naming


class EventFile:
    """A new event file, which tells TensorBoard to drop what older ones hold past `position`.

    It holds no thread and no open file between writes, so the run may fork or be killed.
    """

    def __init__(self, folder: Path, position: int) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(step=position + 1, session_log={"status": "START"})

    def write(self, position: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": float(value)} for tag, value in scalars.items()]
        self._append(step=position, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), **fields)
        with naming(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
