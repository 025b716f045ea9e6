"""The user's code on its way to a worker, where a stand-in takes the place of the trainer."""

import copy
import io
import pickle
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from rlkit.trainer import Trainer


class TrainerStandIn:
    """What a callback's episode hooks get as `trainer` in a worker."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.notes: list[tuple[str, tuple[Any, ...]]] = []

    @property
    def env_steps(self) -> int:
        return self._worker.env_steps

    @property
    def policy(self) -> Any:
        return self._worker.policy

    def add_metric(self, name: str, value: float) -> None:
        self.notes.append(("add_metric", (name, float(value))))

    def set_env_attr(self, name: str, value: Any) -> None:
        self.notes.append(("set_env_attr", (name, copy.deepcopy(value))))

    def stop(self) -> None:
        self.notes.append(("stop", ()))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"trainer.{name} does not exist in a worker, where episode hooks run. There the "
            "trainer has add_metric, set_env_attr, stop, env_steps and policy."
        )


class _Packer(cloudpickle.Pickler):
    trainer: Trainer | None = None

    def persistent_id(self, obj: Any) -> str | None:
        if not isinstance(obj, Trainer):
            return None
        self.trainer = obj
        return "trainer"


def pack_code(value: Any, what: str) -> tuple[np.ndarray, Trainer | None]:
    """The pickle, as an array so that it crosses in shared memory, and the trainer left out."""
    memory = io.BytesIO()
    packer = _Packer(memory)
    try:
        packer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"Workers need a copy of {what}, which cannot be pickled: {error}. Make files, "
            "locks and connections where they are used, not beforehand."
        ) from error
    return np.frombuffer(memory.getvalue(), np.uint8), packer.trainer


def unpack_code(packed: np.ndarray, trainer: TrainerStandIn) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> TrainerStandIn:
            return trainer

    return Unpacker(io.BytesIO(packed.tobytes())).load()
