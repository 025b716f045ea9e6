"""The worker's side of a subprocess vector env."""

import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle

from rlkit.env.backends.host import EnvHost, check_distinct
from rlkit.env.resuming.replay import Replay
from rlkit.process.serving import Server
from rlkit.process.shipping import Failure


class EnvServer(Server):
    """Hosts some envs. A request names a method of `EnvHost`, and has arguments by env id.

    The reply has each env's result or `Failure`, by id.
    """

    def __init__(self, functions: dict[int, Callable[[], object]], replay: Replay) -> None:
        self._functions, self._replay = functions, replay
        self._hosts: dict[int, EnvHost] = {}
        self._method = ""

    def answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        self._method = method
        if method == "start":
            return self._start(*arguments)
        results = {}
        for env_id, each in arguments[0].items():
            try:
                results[env_id] = getattr(self._hosts[env_id], method)(*each)
            except Exception as error:
                results[env_id] = _failure(error, env_id)
        return results

    def salvage(self, result: Any) -> object:
        return {env_id: self._sendable(env_id, each) for env_id, each in result.items()}

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()

    def _start(self, seeds: dict[int, int], assigned: dict[int, dict[str, object]]) -> object:
        """Make the envs. Those of a successor are given seeds, and the attributes set so far."""
        try:
            for env_id, make in self._functions.items():
                host = self._hosts[env_id] = EnvHost(make, env_id, self._replay)
                host.seed(seeds.get(env_id))
                for key, value in assigned[env_id].items():
                    host.set_attr(key, value)
            check_distinct(self._hosts.values())
        except Exception as error:
            return _failure(error, env_id)
        return None

    def _sendable(self, env_id: int, result: Any) -> object:
        """Keep a run going when only a live object in `info` cannot leave the process."""
        if self._method in ("step", "reset") and not isinstance(result, Failure) and result[-1]:
            for key, value in result[-1].items():
                if _pickling_error(value):
                    message = f"info[{key!r}] cannot be pickled, so it leaves its worker as text."
                    warnings.warn(message, stacklevel=1)
                    result[-1][key] = repr(value)
        error = _pickling_error(result)
        return _failure(error, env_id) if error else result


def _failure(error: Exception, env_id: int) -> Failure:
    return Failure(error, f"Raised by env {env_id} in its worker process")


def _pickling_error(value: object) -> Exception | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return error
    return None
