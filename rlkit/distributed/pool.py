"""The processes of rollout workers, and what a dead one's successor must be told."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rlkit.distributed.jobs import Place
from rlkit.distributed.shipping import pack_code
from rlkit.distributed.site import SitePool, WorkerSite
from rlkit.distributed.worker import EnvMaker, EnvSnapshot, RolloutWorker
from rlkit.process.child import Call
from rlkit.process.serving import Program
from rlkit.seeding import derive_seed


class WorkerPool(SitePool):
    """A `RolloutWorker` for each place. They are counted from 0 here, and from 1 by users."""

    def __init__(self, site: WorkerSite, places: list[Place], make_envs: EnvMaker) -> None:
        self.setup: dict[str, Callable[[], object]] = {"open_envs": lambda: make_envs}
        """The methods that a successor is called with, and what gives the argument of each."""
        self.under_way: dict[int, Call] = {}
        """By worker, the order whose fragment has not yet been taken."""
        self.edited_envs: list[EnvSnapshot | None] = [None] * len(places)
        """For each worker's successor: its envs as a function of the user's last left them."""
        self.earlier_restarts = 0
        """Those before a resume."""
        self._places = places
        super().__init__(site, len(places))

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
        server = partial(RolloutWorker, place, self.site.resources.threads, self.site.device)
        name = f"worker {place.worker_index}"
        return self.site.program(name, server, ", which counts its envs from 0")

    def _setup_calls(self, index: int) -> list[Call]:
        calls = [Call(method, argument()) for method, argument in self.setup.items()]
        if envs := self.edited_envs[index]:
            calls.insert(1, Call("inherit", envs))  # as soon as its envs are open
        return calls
