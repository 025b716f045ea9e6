"""The workers of a subprocess vector env, and what a dead one's successor must be told."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlkit.env import rows
from rlkit.env.backends.worker import EnvServer
from rlkit.env.resuming.replay import Replay
from rlkit.env.state import is_plain
from rlkit.process.child import Call, Child, Launcher
from rlkit.process.pool import Patience, RestartingPool
from rlkit.process.resources import Resources
from rlkit.process.serving import Program
from rlkit.process.shipping import Failure, encode
from rlkit.redaction import holds_secret
from rlkit.seeding import derive_seed

Arguments = dict[int, tuple[Any, ...]]
"""Of a method of `EnvHost`, by env id."""

_WARN_SECONDS = 30.0
_STEPS = ("step", "step_afresh")


def name_envs(ids: Sequence[int]) -> str:
    return f"env {ids[0]}" if len(ids) == 1 else f"envs {', '.join(map(str, ids))}"


class EnvCall(Call):
    """A call to some envs of one worker.

    With `as_step` it is a reset that nobody waits for, whose result comes back as a step's does.
    """

    def __init__(self, method: str, arguments: Arguments, as_step: bool) -> None:
        self.method, self.arguments, self.as_step = method, (arguments,), as_step
        self.ids = list(arguments)
        self.encoded = encode((method, self.arguments))

    def outcome_of(self, env_id: int) -> Any:
        """Its result or `Failure`."""
        result = self.outcome if isinstance(self.outcome, Failure) else self.outcome[env_id]
        if not self.as_step or isinstance(result, Failure):
            return result
        obs, info = result
        return obs, None, False, True, {**info, rows.RESTARTED: True}


class EnvPool(RestartingPool):
    """Workers with `per_worker` envs each."""

    _keywords = ("step_timeout", "max_restarts")

    def __init__(
        self,
        launcher: Launcher,
        functions: Sequence[Callable[[], object]],
        per_worker: int,
        replay: Replay,
        shares_memory: bool,
        resources: Resources,
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.replay = replay
        self.renewed: set[int] = set()
        """Envs in a new worker, whose caller still takes them to be in mid-episode."""
        self._functions, self._per_worker = list(functions), per_worker
        self._shares_memory, self._resources = shares_memory, resources
        self._seeds: dict[int, int | None] = {}
        self._assigned: list[dict[str, object]] = [{} for _ in functions]
        super().__init__(launcher, math.ceil(len(functions) / per_worker), timeout, max_restarts)

    def send(self, method: str, arguments: Arguments, as_step: bool = False) -> dict[int, EnvCall]:
        """Call a method of these envs, without waiting. Returns the call that each is part of."""
        groups: dict[int, Arguments] = {}
        for env_id, each in arguments.items():
            groups.setdefault(env_id // self._per_worker, {})[env_id] = each
        # All are pickled before any is sent, so that a failure leaves no env half-way.
        calls = {index: EnvCall(method, group, as_step) for index, group in groups.items()}
        for index, call in calls.items():
            self.children[index].submit(call)
        return {env_id: calls[env_id // self._per_worker] for env_id in arguments}

    def remember(self, method: str, env_id: int, arguments: tuple[Any, ...]) -> None:
        """Keep what a call that succeeded means for the env's successor."""
        if method == "seed":
            self._seeds[env_id] = arguments[0]
        elif method == "reset" and arguments[0].get("seed") is not None:
            self._seeds[env_id] = arguments[0]["seed"]
        elif method == "set_replay":
            self.replay = arguments[0]
        elif method == "set_attr":
            self._assigned[env_id][arguments[0]] = rows.detach(arguments[1])
        elif method == "restore":
            # It takes back later assignments, apart from those that no snapshot holds.
            assigned = self._assigned[env_id].items()
            kept = {k: v for k, v in assigned if not is_plain(v) or holds_secret(v, k)}
            self._assigned[env_id] = kept | arguments[0]["assigned"]

    def _ids(self, index: int) -> range:
        return range(len(self._functions))[index * self._per_worker :][: self._per_worker]

    def _program(self, index: int) -> Program:
        ids = self._ids(index)
        server = partial(EnvServer, {each: self._functions[each] for each in ids}, self.replay)
        name = f"the worker of {name_envs(ids)}"
        return Program(name, server, shares_memory=self._shares_memory, resources=self._resources)

    def _setup_calls(self, index: int) -> list[Call]:
        # The old seed would repeat the old episodes, and perhaps the crash.
        seeds = {
            env_id: derive_seed(seed, "restart", len(self.replaced))
            for env_id in self._ids(index)
            if (seed := self._seeds.get(env_id)) is not None
        }
        return [Call("start", seeds, {each: self._assigned[each] for each in self._ids(index)})]

    def _hand_over(self, index: int, owed: list[Call]) -> None:
        self.renewed.update(self._ids(index))
        for call in owed:
            if isinstance(call, EnvCall) and (call.as_step or call.method in _STEPS):
                self.renewed.difference_update(call.ids)
            if call.method == "step":
                call.method = "step_afresh"
                call.encoded = encode((call.method, call.arguments))

    def _patience(self, child: Child) -> Patience:
        call, limit = child.calls[0], math.inf
        ids = call.ids if isinstance(call, EnvCall) else self._ids(self.children.index(child))
        if self.timeout is not None and call.method in (*_STEPS, "reset"):
            limit = self.timeout * len(ids)
        return Patience(f"{call.method} of {name_envs(ids)}", min(_WARN_SECONDS, limit / 2), limit)
