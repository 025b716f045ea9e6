"""Reaches the wrappers that learn, in any kind of env and wherever its parts run."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.hosted import HostedVectorEnv
from rlkit.env.layers import layers_of
from rlkit.env.statistics.learning_wrappers import LearningWrappers
from rlkit.env.statistics.learnt import Learnt, pooled


class EnvStatistics:
    """The `LearningWrappers` of each single env and those around the vector env, as one."""

    def __init__(self, env: object) -> None:
        *chain, self._core = layers_of(env)
        self._outer = LearningWrappers(chain)
        self._each_env = _broadcaster(self._core)
        if not any(self._each_env("may_learn")):
            self._each_env = _no_answers
        self.may_learn = self._each_env is not _no_answers or self._outer.may_learn()
        if not self.may_learn:  # Then a policy that outlives its run need not keep the envs alive.
            self._core, self._outer = None, LearningWrappers([])

    @property
    def is_reachable(self) -> bool:
        """False once the processes that held the wrappers have ended."""
        core = self._core
        if self._each_env is _no_answers or isinstance(core, DummyVectorEnv | SyncVectorEnv):
            return True
        return not (core.closed if isinstance(core, AsyncVectorEnv) else core.is_closed)

    def is_frozen(self) -> bool:
        return any(self._each_env("is_frozen")) or self._outer.is_frozen()

    def read(self) -> list[Learnt]:
        return self._outer.read(pooled(self._each_env("read") or [[]]))

    def lacking(self, offered: Sequence[Learnt]) -> list[Learnt]:
        return self._offer("lacking", offered)

    def adopt(self, offered: Sequence[Learnt]) -> list[Learnt]:
        return self._offer("adopt", offered)

    @contextmanager
    def borrowing(self, offered: Sequence[Learnt], own_rewards: bool) -> Iterator[None]:
        """Within this, the wrappers use what is offered and learn nothing."""
        try:
            self._offer("borrow", offered, own_rewards)
            yield
        finally:
            self._outer.give_back()
            if self.is_reachable:
                self._each_env("give_back")

    def _offer(self, method: str, offered: Sequence[Learnt], *options: object) -> list[Learnt]:
        left = max(self._each_env(method, offered, *options), key=len, default=offered)
        return getattr(self._outer, method)(left, *options)


def _broadcaster(core: object) -> Callable[..., list[Any]]:
    """What calls a method of each single env's `LearningWrappers`, and lists the answers."""
    if isinstance(core, HostedVectorEnv):
        return functools.partial(_ask_hosts, core)
    if isinstance(core, SyncVectorEnv):
        members = [LearningWrappers(layers_of(env)[:-1]) for env in core.envs]
        return lambda method, *args: [getattr(each, method)(*args) for each in members]
    if isinstance(core, AsyncVectorEnv):
        if not all(core.call("has_wrapper_attr", _WorkerProxy.NAME)):
            core.set_attr(_WorkerProxy.NAME, _WorkerProxy())
        return functools.partial(_ask_async_workers, core)
    return _no_answers


def _no_answers(*request: object) -> list[Any]:
    return []


def _ask_hosts(envs: HostedVectorEnv, *request: object) -> list[Any]:
    ids = list(range(envs.env_num))
    return [each for own in envs._call("ask_wrappers", ids, [request] * len(ids)) for each in own]


def _ask_async_workers(venv: AsyncVectorEnv, *request: object) -> list[Any]:
    answers = list(venv.call(_WorkerProxy.NAME, *request))
    if errors := [answer for answer in answers if isinstance(answer, Exception)]:
        raise errors[0]
    return answers


class _WorkerProxy:
    """Set as an attribute of each env of an AsyncVectorEnv, so that `call` reaches its wrappers."""

    NAME = "_rlkit_learners"
    _wrappers: LearningWrappers | None = None

    def __call__(self, method: str, *args: object) -> Any:
        try:
            if self._wrappers is None:
                # `call` does not pass the env, so it is taken from the worker's loop.
                env = sys._getframe(1).f_locals["env"]
                self._wrappers = LearningWrappers(layers_of(env)[:-1])
            return getattr(self._wrappers, method)(*args)
        except Exception as error:  # Raising would end the worker.
            return error
