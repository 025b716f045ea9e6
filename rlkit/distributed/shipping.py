"""The user's code on its way to a worker, where a stand-in takes the place of the trainer."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, runtime_checkable

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlkit.naming import resolve_env
from rlkit.process.shipping import Packed

T = TypeVar("T")
TrainerCall = tuple[str, tuple[object, ...]]
"""A method of `RunControl`, and its arguments."""


@runtime_checkable
class RunControl(Protocol):
    """The methods of a trainer that a hook may call from a worker."""

    def add_metric(self, name: str, value: float) -> None: ...
    def set_env_attr(self, name: str, value: object) -> None: ...
    def stop(self) -> None: ...


class TrainerStandIn:
    """What a callback's episode hooks get as `trainer` in a worker. It notes their calls."""

    def __init__(self) -> None:
        self.env_steps = 0
        self.policy: object = None
        self.calls: list[TrainerCall] = []

    def add_metric(self, name: str, value: float) -> None:
        self.calls.append(("add_metric", (name, float(value))))

    def set_env_attr(self, name: str, value: object) -> None:
        self.calls.append(("set_env_attr", (name, copy.deepcopy(value))))

    def stop(self) -> None:
        self.calls.append(("stop", ()))

    def take_calls(self) -> list[TrainerCall]:
        """Those that were noted since the last time, for the trainer itself to get."""
        calls, self.calls = self.calls, []
        return calls

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"trainer.{name} does not exist in a worker, where episode hooks run. There the "
            "trainer has add_metric, set_env_attr, stop, env_steps and policy."
        )


def portable(env: object) -> Callable[[], Any]:
    """What gives an env's id or function back in another process, which imports what it names."""
    # The user's script may have registered the id itself.
    return partial(_arrive, env, gymnasium.registry.get(env) if isinstance(env, str) else None)


def _arrive(env: object, spec: EnvSpec | None) -> Any:
    if spec is not None:
        gymnasium.registry[spec.id] = spec
    return resolve_env(env)


def pack_code(value: T, what: str, who: str = "Workers") -> tuple[Packed[T], RunControl | None]:
    """The value, to be opened with `[stand_in]`, and the trainer that was left out of it."""
    trainers: list[RunControl] = []

    def refer(part: object) -> int | None:
        # The class is asked first: that answer is cached, and no `__getattr__` can fake it.
        if issubclass(type(part), RunControl) and isinstance(part, RunControl):
            trainers.append(part)
            return 0
        return None

    try:
        return Packed(value, refer), next(iter(trainers), None)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{who} need a copy of {what}, which cannot be pickled: {error}. Make files, "
            "locks and connections where they are used, not beforehand."
        ) from error
