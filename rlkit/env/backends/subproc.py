"""Vector envs whose envs run in worker processes."""

import multiprocessing
import multiprocessing.util
import os
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, ClassVar

import numpy as np

from rlkit.checks import check_count, check_timeout
from rlkit.env import rows
from rlkit.env.backends.host import Transition
from rlkit.env.backends.hosted import EnvFn, HostedAdapter, HostedVectorEnv
from rlkit.env.backends.worker import Failure, encode
from rlkit.env.process import Request, WorkerProcess, name_envs, stop
from rlkit.env.protocol import ColumnarEnv
from rlkit.errors import EnvWorkerError
from rlkit.seeding import derive_seed

_WARN_SECONDS = 30.0
_POLL_SECONDS = 0.25
_TIMED = ("step", "reset", "step_afresh")
_STEPS = ("step", "step_afresh")


class SubprocVectorEnv(HostedVectorEnv):
    """Steps its envs in parallel, `envs_per_worker` to a process.

    With `wait_num` or `timeout` (seconds), `step` returns once that many envs are ready, or once
    that time has passed and one is. A worker that takes more than `step_timeout` seconds per env to
    step or reset counts as dead. Up to `max_restarts` times in all a dead worker is replaced: the
    next step of each of its envs is then truncated, has `info["env_restarted"]`, and shows the
    first observation of a new episode. `context` is the start method of `multiprocessing`.
    `replay` is as for `make_envs`.
    """

    _share: ClassVar[bool] = False
    _own: ClassVar[tuple[str, ...]] = (
        *("step_timeout", "max_restarts", "restarts", "_context", "_functions", "_per_worker"),
        *("_workers", "_stop", "_stepping", "_ready", "_answers", "_lost", "_seeds", "_assigned"),
        *("_reward", "_resetting"),
    )

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        envs_per_worker: int = 1,
        context: str | None = None,
        replay: bool | int | None = None,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, replay)
        step_timeout = check_timeout("step_timeout", step_timeout)
        max_restarts = check_count("max_restarts", max_restarts, least=0)
        envs_per_worker = check_count("envs_per_worker", envs_per_worker)
        if context not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise ValueError(f"context must be None or one of {methods}, got {context!r}.")
        if self._share and os.name != "posix":
            raise OSError("ShmemVectorEnv needs Linux or macOS. Use SubprocVectorEnv.")
        self.step_timeout = step_timeout
        self.max_restarts = max_restarts
        self.restarts = 0
        self._context = multiprocessing.get_context(context)
        self._functions = list(env_fns)
        self._per_worker = envs_per_worker
        self._stepping: set[int] = set()  # Sent a step whose result the caller has not yet had.
        self._resetting: set[int] = set()  # Those of them whose "step" is a reset.
        self._ready: dict[int, Any] = {}  # The results of those steps.
        self._answers: dict[int, Any] = {}  # The results of any other call.
        self._lost: set[int] = set()  # In a new worker, unknown to the caller.
        self._seeds: list[int | None] = [None] * self.env_num
        self._assigned: list[dict[str, Any]] = [{} for _ in env_fns]
        self._reward: Any = 0.0  # Any recent reward, for its shape.
        self._workers: list[WorkerProcess] = []
        # Also runs on garbage collection and at exit, and never in a forked child.
        self._stop = multiprocessing.util.Finalize(
            self, self._stopper(), (self._workers,), exitpriority=10
        )
        try:
            for first in range(0, self.env_num, envs_per_worker):
                ids = range(first, min(first + envs_per_worker, self.env_num))
                self._workers.append(self._start(ids))
            self._read_spaces()
        except BaseException:
            self.close()
            raise

    def _start(self, ids: Sequence[int]) -> WorkerProcess:
        functions = {env_id: self._functions[env_id] for env_id in ids}
        return WorkerProcess(self._context, functions, self._replay_limit, self._share)

    def _stopper(self) -> Callable[[list[Any]], None]:
        """What ends the workers. It must not keep this object alive."""
        return stop

    def _answering(self, workers: list[Any], seconds: float) -> list[Any]:
        readable = wait([worker.pipe for worker in workers], seconds)
        return [worker for worker in workers if worker.pipe in readable]

    def close(self) -> None:
        self.is_closed = True
        self._stop()

    @property
    def _depends_on_timing(self) -> bool:
        return self.timeout is not None or self.wait_num < self.env_num

    def _as_columnar(self) -> ColumnarEnv:
        columnar = super()._as_columnar()
        if self._depends_on_timing and isinstance(columnar, HostedAdapter):
            return _AsyncAdapter(self)
        return columnar

    def _start_reset(self, ids: list[int], kwargs: dict[str, Any]) -> None:
        """A later `_step` returns the first observations, as it does after a worker's restart."""
        self._check_open()
        self._submit("reset", ids, [(kwargs,)] * len(ids), as_step=True)
        self._stepping.update(ids)
        self._resetting.update(ids)
        self._lost.difference_update(ids)

    def _submit(
        self, method: str, ids: list[int], arguments: list[tuple[Any, ...]], as_step: bool = False
    ) -> None:
        groups: dict[int, tuple[list[int], list[Any]]] = {}
        for env_id, each in zip(ids, arguments, strict=True):
            group = groups.setdefault(env_id // self._per_worker, ([], []))
            group[0].append(env_id)
            group[1].append(each)
        # All are pickled before any is sent, so that a failure leaves no env half-way.
        requests = {
            index: Request(method, group[0], encode((method, *group)), as_step)
            for index, group in groups.items()
        }
        for index, request in requests.items():
            self._workers[index].submit(request)

    def _call(self, method: str, ids: list[int], arguments: list[tuple[Any, ...]]) -> list[Any]:
        self._submit(method, ids, arguments)
        # A worker answers in order, so once it is idle its last answer is the one to this call.
        indices = {env_id // self._per_worker for env_id in ids}
        self._wait(lambda: not any(self._workers[index].requests for index in indices))
        results = [self._answers.pop(env_id) for env_id in ids]
        if method in ("reset", "restore"):
            self._stepping.difference_update(ids)
            self._resetting.difference_update(ids)
            self._lost.difference_update(ids)
            for env_id in ids:
                self._ready.pop(env_id, None)
        _raise_first(results)
        for env_id, each in zip(ids, arguments, strict=True):
            self._remember(method, env_id, each)
        return results

    def _remember(self, method: str, env_id: int, arguments: tuple[Any, ...]) -> None:
        """Keep what the env's successor must be told after a restart."""
        if method == "seed":
            self._seeds[env_id] = arguments[0]
        elif method == "reset" and arguments[0].get("seed") is not None:
            self._seeds[env_id] = arguments[0]["seed"]
        elif method == "set_attr":
            self._assigned[env_id][arguments[0]] = rows.detach(arguments[1])
        elif method == "restore":
            self._assigned[env_id].update(arguments[0]["assigned"])

    def _step(self, actions: list[Any], ids: list[int]) -> tuple[list[int], list[Transition]]:
        self._check_open()
        if ids and not 0 <= min(ids) <= max(ids) < self.env_num:
            rows.check_ids(ids, self.env_num)
        if busy := sorted(self._stepping.intersection(ids)):
            raise ValueError(
                f"The last step of {name_envs(busy)} has not been returned yet. Step only the envs "
                "that step() returned, or reset these."
            )
        if self.is_async and not ids and not self._stepping:
            raise ValueError("No env is being stepped, so there is nothing to wait for.")
        if self._lost:
            for env_id, action in zip(ids, actions, strict=True):
                method = "step_afresh" if env_id in self._lost else "step"
                self._submit(method, [env_id], [(action,)])
            self._lost.difference_update(ids)
        else:
            self._submit("step", ids, [(action,) for action in actions])
        self._stepping.update(ids)
        if self.is_async:
            ids = self._wait_for_some()
        else:
            self._wait(lambda: all(env_id in self._ready for env_id in ids))
        results = [self._ready.pop(env_id) for env_id in ids]
        self._stepping.difference_update(ids)
        self._resetting.difference_update(ids)
        _raise_first(results)
        self._reward = next((each[1] for each in results if each[1] is not None), self._reward)
        return ids, [self._with_reward(each) if each[1] is None else each for each in results]

    def _with_reward(self, restarted: Transition) -> Transition:
        return (restarted[0], np.zeros_like(self._reward), *restarted[2:])

    def _wait_for_some(self) -> list[int]:
        wanted = min(self.wait_num, len(self._stepping))
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        self._poll(0.0)
        self._wait(lambda: len(self._ready) >= wanted, deadline)
        self._wait(lambda: bool(self._ready))
        # A failure is raised by itself, so that the other envs' results are not lost with it.
        failed = [i for i, each in self._ready.items() if isinstance(each, Failure | Exception)]
        # So are resets, whose infos would otherwise add their keys to those of the steps.
        return failed[:1] or sorted(self._resetting.intersection(self._ready) or self._ready)

    def _wait(self, done: Callable[[], bool], deadline: float | None = None) -> None:
        while not done():
            left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return
            self._poll(min(left, _POLL_SECONDS, self.step_timeout or _POLL_SECONDS))

    def _poll(self, seconds: float) -> None:
        """Take in the answers that have come, and look after the workers that owe one."""
        busy = [(index, worker) for index, worker in enumerate(self._workers) if worker.requests]
        answering = self._answering([worker for _, worker in busy], seconds)
        now = time.monotonic()
        for index, worker in busy:
            if worker in answering:
                self._take_answer(index)
            elif now - worker.sent_at > min(_POLL_SECONDS, self.step_timeout or _POLL_SECONDS):
                self._check_health(index, now - worker.sent_at)

    def _take_answer(self, index: int) -> None:
        answer = self._workers[index].receive()
        if answer is None:
            self._replace(index, self._workers[index].cause_of_death())
            return
        request, results = answer
        if isinstance(results, Exception):
            results = [results] * len(request.ids)
        if request.method == "start" and results:
            self.close()
            _raise_first(results)
        if request.as_step:
            results = list(map(_as_first_step, results))
        if request.method != "start":
            store = self._ready if request.as_step or request.method in _STEPS else self._answers
            store.update(zip(request.ids, results, strict=True))

    def _check_health(self, index: int, waited: float) -> None:
        worker = self._workers[index]
        request = worker.requests[0]
        if worker.has_died():
            self._replace(index, worker.cause_of_death())
            return
        limit = float("inf")
        if self.step_timeout is not None and request.method in _TIMED:
            limit = self.step_timeout * len(request.ids)
        if waited > min(_WARN_SECONDS, limit / 2) and not worker.warned:
            worker.warned = True
            advice = "" if self.step_timeout else " Set step_timeout to give up on a stuck env."
            warnings.warn(
                f"The {request.method} of {name_envs(request.ids)} has taken {waited:.1f} s so far "
                f"({worker.whereabouts}).{advice}",
                RuntimeWarning,
                stacklevel=2,
            )
        if waited > limit and not worker.has_answer():
            self._replace(index, f"did not answer within step_timeout={self.step_timeout:g} s")

    def _replace(self, index: int, cause: str) -> None:
        dead = self._workers[index]
        report = f"The worker of {name_envs(dead.ids)} {cause} (in {dead.requests[0].method})."
        dead.kill()
        if self.restarts >= self.max_restarts:
            self.close()
            if self.max_restarts:
                raise EnvWorkerError(f"{report} All {self.max_restarts} restarts are used up.")
            raise EnvWorkerError(f"{report} Pass max_restarts to replace dead workers and go on.")
        self.restarts += 1
        self._workers[index] = self._start(dead.ids)
        self._lost.update(dead.ids)
        for env_id in dead.ids:
            if (seed := self._seeds[env_id]) is not None:
                # The old seed would repeat the old episodes, and perhaps the crash.
                self._submit("seed", [env_id], [(derive_seed(seed, "restart", self.restarts),)])
            for item in self._assigned[env_id].items():
                self._submit("set_attr", [env_id], [item])
        for request in dead.requests:
            if request.method in _STEPS:
                self._submit("step_afresh", request.ids, [(None,)] * len(request.ids))
            elif request.method != "start":
                self._workers[index].submit(request)
            if request.as_step or request.method in _STEPS:
                self._lost.difference_update(request.ids)
        warnings.warn(
            f"{report} It was replaced (restart {self.restarts} of {self.max_restarts}), and the "
            "episodes that it was running were cut.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _snapshot_envs(self) -> dict[str, Any]:
        tree = super()._snapshot_envs()
        for env_id in self._stepping:
            tree["envs"][env_id]["reason"] = "one of its steps was in flight"
        if self._depends_on_timing:
            for each in tree["envs"]:
                each["reason"] = "the order of asynchronous steps depends on timing"
        for env_id in self._lost:
            tree["envs"][env_id]["reason"] = "its worker had just been restarted"
        return tree


class ShmemVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` whose large arrays, such as images, return through shared memory."""

    _share = True


class _AsyncAdapter(HostedAdapter):
    """Lets a collector step the other envs while some reset."""

    def start_reset(self, ids: np.ndarray, **kwargs: Any) -> bool:
        if kwargs.get("seed") is not None:  # each env needs its own, which `reset` sees to
            return False
        self.venv._start_reset(ids.tolist(), kwargs)
        return True


def _as_first_step(result: Any) -> Any:
    if isinstance(result, Failure | Exception):
        return result
    obs, info = result
    return obs, None, False, True, {**info, rows.RESTARTED: True}


def _raise_first(results: list[Any]) -> None:
    for result in results:
        if isinstance(result, Failure):
            raise result.rebuild()
        if isinstance(result, Exception):
            raise result
