"""The processes of rollout workers, and what a dead one's successor must be told."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rlkit.distributed.jobs import Place
from rlkit.distributed.worker import EnvMaker, EnvSnapshot, RolloutWorker
from rlkit.process.child import Call, Child, Launcher
from rlkit.process.pool import Patience, RestartingPool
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
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.setup: dict[str, Callable[[], tuple[object, ...]]] = {}
        """The methods that a successor is called with, and what gives their arguments."""
        self.edited_envs: list[EnvSnapshot | None] = [None] * len(places)
        """For each worker's successor: its envs as a function of the user's last left them."""
        self._places, self._make_envs, self._variables = places, make_envs, variables
        self._earlier_restarts = 0
        super().__init__(launcher, len(places), timeout, max_restarts)

    @property
    def restarts(self) -> int:
        """Also counts those before a resume, so that no successor repeats another's seeds."""
        return self._earlier_restarts + len(self.replaced)

    @restarts.setter
    def restarts(self, count: int) -> None:
        self._earlier_restarts = count - len(self.replaced)

    @property
    def healthy(self) -> int:
        """How many workers are not known to be lost, or still starting."""
        return sum(not (child.calls and child.calls[0].is_setup) for child in self.children)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """What a method of every worker returns."""
        workers = range(len(self.children))
        return self.results([self.submit(each, Call(method, *arguments)) for each in workers])

    def configure(self, method: str, arguments: Callable[[], tuple[object, ...]]) -> None:
        """Call a method of every worker, and of each successor, with `arguments()`."""
        self.call(method, *arguments())
        self.setup[method] = arguments

    def _program(self, index: int) -> Program:
        place = self._places[index]._replace(restarts=self.restarts)
        if place.restarts and place.seed is not None:
            # The old seeds would repeat the old episodes, and perhaps the crash.
            place = place._replace(seed=derive_seed(place.seed, "restart", place.restarts))
        return Program(
            f"worker {place.worker_index}",
            partial(RolloutWorker, place),
            self._variables,
            shares_memory=True,
            relays_warnings=True,
            remark=", which counts its envs from 0",
        )

    def _setup_calls(self, index: int) -> list[Call]:
        calls = [Call("open_envs", self._make_envs)]
        if envs := self.edited_envs[index]:
            calls.append(Call("inherit", envs))
        return calls + [Call(method, *arguments()) for method, arguments in self.setup.items()]

    def _patience(self, child: Child) -> Patience:
        call, limit = child.calls[0], self.timeout or math.inf
        if call.is_setup:
            return Patience(f"start of {child.name}", _WARN_SECONDS, max(limit, _SECONDS_TO_START))
        return Patience(f"{call.method} of {child.name}", _WARN_SECONDS, limit)
