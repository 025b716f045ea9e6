"""The processes of rollout workers, and what a dead one's successor must be told."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rlkit.distributed.jobs import Place
from rlkit.distributed.shipping import pack_code
from rlkit.distributed.worker import EnvMaker, EnvSnapshot, RolloutWorker
from rlkit.process.child import Call, Child, Launcher
from rlkit.process.pool import Patience, RestartingPool
from rlkit.process.resources import Resources
from rlkit.process.serving import Program
from rlkit.seeding import derive_seed

_WARN_SECONDS = 60.0
# Starting means imports, and on a cluster a wait for a free core, whatever the user's timeout.
_SECONDS_TO_START = 120.0


class WorkerPool(RestartingPool):
    """A `RolloutWorker` for each place. They are counted from 0 here, and from 1 by users."""

    _keywords = ("worker_timeout", "worker_restarts")

    def __init__(
        self,
        launcher: Launcher,
        places: list[Place],
        make_envs: EnvMaker,
        variables: dict[str, str],
        resources: Resources,
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.setup: dict[str, Callable[[], object]] = {"open_envs": lambda: make_envs}
        """The methods that a successor is called with, and what gives the argument of each."""
        self.under_way: dict[int, Call] = {}
        """By worker, the order whose fragment has not yet been taken."""
        self.edited_envs: list[EnvSnapshot | None] = [None] * len(places)
        """For each worker's successor: its envs as a function of the user's last left them."""
        self.earlier_restarts = 0
        """Those before a resume."""
        self._places, self._variables, self._resources = places, variables, resources
        super().__init__(launcher, len(places), timeout, max_restarts)

    @property
    def restarts(self) -> int:
        """Also counts those before a resume, so that no successor repeats another's seeds."""
        return self.earlier_restarts + len(self.replaced)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """What a method of every worker returns."""
        workers = range(len(self.children))
        return self.results([self.submit(each, Call(method, *arguments)) for each in workers])

    def configure(self, method: str, argument: object) -> None:
        """Call a method of every worker, and of each successor."""
        self.call(method, argument)
        self.setup[method] = lambda: argument

    def apply(self, function: Callable[[RolloutWorker], object], weights: object) -> list[Any]:
        """What the function returns in each worker, which first loads any `weights`."""
        answers = self.call("apply", pack_code(function, "the function")[0], weights)
        for worker, (_, envs) in enumerate(answers):
            self.edited_envs[worker] = envs or self.edited_envs[worker]
        return [result for result, _ in answers]

    def take_fragments(self) -> list[Any]:
        """Wait for all that are under way."""
        calls, self.under_way = self.under_way, {}
        return self.results(calls.values())

    def _program(self, index: int) -> Program:
        place = self._places[index]._replace(restarts=self.restarts)
        if place.restarts and place.seed is not None:
            # The old seeds would repeat the old episodes, and perhaps the crash.
            place = place._replace(seed=derive_seed(place.seed, "restart", place.restarts))
        return Program(
            f"worker {place.worker_index}",
            partial(RolloutWorker, place, self._resources.threads),
            self._variables,
            shares_memory=True,
            relays_warnings=True,
            remark=", which counts its envs from 0",
            resources=self._resources,
        )

    def _setup_calls(self, index: int) -> list[Call]:
        calls = [Call(method, argument()) for method, argument in self.setup.items()]
        if envs := self.edited_envs[index]:
            calls.insert(1, Call("inherit", envs))  # as soon as its envs are open
        return calls

    def _patience(self, child: Child) -> Patience:
        call, limit = child.calls[0], self.timeout or math.inf
        task, least = ("start", _SECONDS_TO_START) if call.is_setup else (call.method, 0.0)
        return Patience(f"{task} of {child.name}", _WARN_SECONDS, max(limit, least))
