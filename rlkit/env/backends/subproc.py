"""Vector envs whose envs run in worker processes, on this machine or on Ray."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rlkit.checks import check_count, check_timeout
from rlkit.env.backends.hosted import EnvFn, HostedAdapter, HostedVectorEnv
from rlkit.env.backends.worker_pool import EnvCall, EnvPool, name_envs
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.rows import Transition, check_ids
from rlkit.process.child import Launcher
from rlkit.process.local import LocalLauncher
from rlkit.process.ray import RayLauncher
from rlkit.process.resources import Resources
from rlkit.process.shipping import Failure


class SubprocVectorEnv(HostedVectorEnv):
    """Steps its envs in parallel, in worker processes.

    Args:
        env_fns: A function for each env, which makes it.
        wait_num: `step` returns once this many envs are ready.
        timeout: `step` returns once these seconds have passed and one env is ready.
        step_timeout: A worker that takes more seconds per env to step or reset counts as dead.
        max_restarts: How often in all a dead worker is replaced. The next step of each of its envs
            is then truncated, has `info["env_restarted"]`, and shows a new episode's start.
        envs_per_worker: How many envs share a process.
        context: The start method of `multiprocessing`.
        replay: As for `make_envs`.

    Raises:
        EnvWorkerError: From any method, if a worker dies with no restart left.
    """

    _shares_memory: ClassVar[bool] = False
    _resources = Resources()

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
        limits = step_timeout, check_count("max_restarts", max_restarts, least=0)
        per_worker = check_count("envs_per_worker", envs_per_worker)
        if self._shares_memory and os.name != "posix":
            raise OSError("ShmemVectorEnv needs Linux or macOS. Use SubprocVectorEnv.")
        self._stepping: dict[int, EnvCall] = {}  # the steps that the caller has not yet had back
        self._reward: Any = 0.0  # any recent reward, for its shape
        launcher, needs = self._launcher(context), (self._shares_memory, self._resources)
        self._pool = EnvPool(launcher, env_fns, per_worker, self._replay_limit, *needs, *limits)
        try:
            self._read_spaces()
        except BaseException:
            self.close()
            raise

    @property
    def step_timeout(self) -> float | None:
        return self._pool.timeout

    @property
    def max_restarts(self) -> int:
        return self._pool.max_restarts

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return len(self._pool.replaced)

    @property
    def is_closed(self) -> bool:
        return self._pool.is_closed

    @is_closed.setter
    def is_closed(self, is_closed: bool) -> None:
        if is_closed:
            self._pool.close()

    def close(self) -> None:
        self._pool.close()

    def _launcher(self, context: str | None) -> Launcher:
        return LocalLauncher(context)

    @property
    def _depends_on_timing(self) -> bool:
        return self.timeout is not None or self.wait_num < self.env_num

    def _as_columnar(self) -> ColumnarEnv:
        columnar = super()._as_columnar()
        is_direct = isinstance(columnar, HostedAdapter)
        return _AsyncAdapter(self) if is_direct and self._depends_on_timing else columnar

    def _start_reset(self, ids: list[int], kwargs: dict[str, Any]) -> None:
        """A later `_step` returns the first observations, as it does after a worker's restart."""
        self._check_open()
        self._stepping |= self._pool.send("reset", dict.fromkeys(ids, (kwargs,)), as_step=True)
        self._pool.renewed.difference_update(ids)

    def _call(self, method: str, ids: list[int], arguments: list[tuple[Any, ...]]) -> list[Any]:
        calls = self._pool.send(method, dict(zip(ids, arguments, strict=True)))
        self._pool.wait(calls.values())
        if method in ("reset", "restore"):
            self._pool.renewed.difference_update(ids)
            for env_id in ids:
                self._stepping.pop(env_id, None)
        results = _unless_failed([calls[env_id].outcome_of(env_id) for env_id in ids])
        for env_id, each in zip(ids, arguments, strict=True):
            self._pool.remember(method, env_id, each)
        return results

    def _step(self, actions: list[Any], ids: list[int]) -> tuple[list[int], list[Transition]]:
        self._check_open()
        pool, stepping = self._pool, self._stepping
        arguments = dict(zip(ids, zip(actions), strict=True))
        if len(arguments) < len(ids) or (ids and not 0 <= min(ids) <= max(ids) < self.env_num):
            check_ids(ids, self.env_num)
        if stepping and (busy := sorted(stepping.keys() & ids)):
            raise ValueError(
                f"The last step of {name_envs(busy)} has not been returned yet. Step only the envs "
                "that step() returned, or reset these."
            )
        if self.is_async and not ids and not stepping:
            raise ValueError("No env is being stepped, so there is nothing to wait for.")
        renewed = {env_id: arguments.pop(env_id) for env_id in pool.renewed.intersection(ids)}
        stepping |= pool.send("step", arguments)
        if renewed:
            stepping |= pool.send("step_afresh", renewed)
            pool.renewed.difference_update(renewed)
        if self.is_async:
            ids = self._wait_for_some()
        else:
            pool.wait(stepping.values())
        results = _unless_failed([stepping.pop(env_id).outcome_of(env_id) for env_id in ids])
        self._reward = next((each[1] for each in results if each[1] is not None), self._reward)
        return ids, [self._with_reward(each) if each[1] is None else each for each in results]

    def _with_reward(self, restarted: Transition) -> Transition:
        return (restarted[0], np.zeros_like(self._reward), *restarted[2:])

    def _wait_for_some(self) -> list[int]:
        stepping, wanted = self._stepping, min(self.wait_num, len(self._stepping))
        deadline = time.monotonic() + (math.inf if self.timeout is None else self.timeout)
        self._pool.poll(0.0)
        while len(ready := [env_id for env_id, call in stepping.items() if call.is_done]) < wanted:
            if (left := deadline - time.monotonic()) <= 0 and ready:
                break
            self._pool.poll(left if left > 0 else math.inf)
        # A failure is raised by itself, so that the other envs' results are not lost with it.
        failed = [each for each in ready if isinstance(stepping[each].outcome_of(each), Failure)]
        # So are resets, whose infos would otherwise add their keys to those of the steps.
        return failed[:1] or sorted([each for each in ready if stepping[each].as_step] or ready)

    def _snapshot_envs(self) -> dict[str, Any]:
        tree = super()._snapshot_envs()
        for env_id, each in enumerate(tree["envs"]):
            if env_id in self._pool.renewed:
                each["reason"] = "its worker had just been restarted"
            elif self._depends_on_timing:
                each["reason"] = "the order of asynchronous steps depends on timing"
            elif env_id in self._stepping:
                each["reason"] = "one of its steps was in flight"
        return tree


class ShmemVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` whose large arrays, such as images, return through shared memory."""

    _shares_memory = True


class RayVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` whose workers are Ray actors.

    It uses the cluster that this process has joined, or else joins the one at `address`. Each
    actor reserves `worker_cpus` and `worker_gpus`, which may be fractions.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        address: str | None = None,
        worker_cpus: float = 1,
        worker_gpus: float = 0,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        envs_per_worker: int = 1,
        replay: bool | int | None = None,
    ) -> None:
        self._address, self._resources = address, Resources(worker_cpus, worker_gpus)
        limits: dict[str, Any] = {"step_timeout": step_timeout, "max_restarts": max_restarts}
        super().__init__(
            env_fns, wait_num, timeout, envs_per_worker=envs_per_worker, replay=replay, **limits
        )

    def _launcher(self, context: str | None) -> Launcher:
        return RayLauncher(self._address)


class _AsyncAdapter(HostedAdapter):
    """Lets a collector step the other envs while some reset."""

    def start_reset(self, ids: np.ndarray, **kwargs: Any) -> bool:
        if kwargs.get("seed") is not None:  # each env needs its own, which `reset` sees to
            return False
        self.venv._start_reset(ids.tolist(), kwargs)
        return True


def _unless_failed(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, Failure):
            raise result.rebuild()
    return results
