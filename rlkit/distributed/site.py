"""Where workers run and with what, and how long they are waited for."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import chain
from typing import Any, TypeVar

import torch

from rlkit.checks import check_count, check_timeout
from rlkit.distributed.shipping import pack_code
from rlkit.process.child import Call, Child, Launcher
from rlkit.process.local import LocalLauncher
from rlkit.process.pool import Patience, RestartingPool
from rlkit.process.ray import RayLauncher
from rlkit.process.resources import VISIBLE_GPUS, Resources
from rlkit.process.serving import Program, Server
from rlkit.process.shipping import Packed

T = TypeVar("T")

RESTARTS = 3
TIMEOUT = 600.0
WARN_SECONDS = 60.0
# Starting means imports, and on a cluster a wait for a free core, whatever the user's timeout.
SECONDS_TO_START = 120.0


class WorkerSite:
    """What all workers of a run have in common. The arguments are those of `RolloutWorkers`.

    `earlier` counts the run's workers that come before these, which go on round the local GPUs.
    """

    def __init__(
        self,
        *,
        backend: str = "local",
        address: str | None = None,
        context: str | None = None,
        worker_cpus: float = 1,
        worker_gpus: float = 0,
        worker_device: str | torch.device = "cpu",
        worker_variables: Mapping[str, str] | None = None,
        worker_timeout: float | None = TIMEOUT,
        worker_restarts: int = RESTARTS,
        earlier: int = 0,
    ) -> None:
        self.backend, self.address, self.context = backend, address, context
        self.resources = Resources(worker_cpus, worker_gpus)
        self.first_gpu = earlier * math.ceil(worker_gpus)
        self.device = _checked_device(worker_device, worker_gpus)
        self.variables = _checked_variables({} if worker_variables is None else worker_variables)
        self.timeout = check_timeout("worker_timeout", worker_timeout)
        self.restarts = check_count("worker_restarts", worker_restarts, 0)
        if worker_gpus and VISIBLE_GPUS in self.variables:
            raise ValueError(f"worker_gpus sets {VISIBLE_GPUS}. Leave it out of worker_variables.")

    def program(self, name: str, make_server: Callable[[], Server], remark: str = "") -> Program:
        options: dict[str, Any] = {"shares_memory": True, "relays_warnings": True, "remark": remark}
        return Program(name, make_server, self.variables, resources=self.resources, **options)

    def ask(self, question: Callable[[], T]) -> T:
        """What a function returns in a worker that is started for it alone."""
        packed = pack_code(question, "the env's function")[0]
        with closing(LoneWorker(self, "the worker that looks at the env", _Answerer)) as pool:
            return pool.results([pool.submit(0, Call("look", packed))])[0]


class SitePool(RestartingPool):
    """So many workers at a site."""

    _keywords = ("worker_timeout", "worker_restarts")

    def __init__(self, site: WorkerSite, count: int) -> None:
        self.site = site
        launcher = launcher_for(site.backend, site.address, site.context, site.resources)
        if isinstance(launcher, LocalLauncher):
            launcher.first_gpu = site.first_gpu
        super().__init__(launcher, count, site.timeout, site.restarts)

    def _patience(self, child: Child) -> Patience:
        call, limit = child.calls[0], self.timeout or math.inf
        task, least = ("start", SECONDS_TO_START) if call.is_setup else (call.method, 0.0)
        return Patience(f"{task} of {child.name}", WARN_SECONDS, max(limit, least))


class LoneWorker(SitePool):
    """One worker beside those that sample. It and each successor first get `set_up(setup)`."""

    def __init__(
        self, site: WorkerSite, name: str, make_server: Callable[[], Server], setup: object = None
    ) -> None:
        self.setup, self._own_program = setup, site.program(name, make_server)
        super().__init__(site, 1)

    def _program(self, index: int) -> Program:
        return self._own_program

    def _setup_calls(self, index: int) -> list[Call]:
        return [Call("set_up", self.setup)]

    def _patience(self, child: Child) -> Patience:
        usual = super()._patience(child)
        if child.calls[0].is_setup:
            return usual
        # An evaluation may take far longer than a fragment, and would take as long again.
        return Patience(usual.task, max(usual.warn_after, usual.limit), math.inf)


class _Answerer(Server):
    def set_up(self, setup: None) -> None:
        """It needs nothing."""

    def look(self, question: Packed[Callable[[], object]]) -> object:
        return question.open()()


def launcher_for(
    backend: str, address: str | None, context: str | None, resources: Resources
) -> Launcher:
    """For children with these resources, under a run's keywords of the same names."""
    if backend == "ray":
        return RayLauncher(address)
    if backend != "local":
        raise ValueError(f"backend must be 'local' or 'ray', not {backend!r}.")
    if address is not None:
        raise ValueError(f"address has no effect on local {resources.role}s. Add backend='ray'.")
    return LocalLauncher(context, torch.cuda.device_count() if resources.gpus else 0)


def _checked_device(given: str | torch.device, gpus: float) -> str:
    """Only its name: whether there is such a device shows in the worker."""
    if not isinstance(given, str | torch.device):
        raise TypeError(f"worker_device must be a name such as 'cpu' or 'cuda', not {given!r}.")
    try:
        device = torch.device(given)
    except RuntimeError:
        raise ValueError(f"worker_device is {given!r}, which PyTorch does not know.") from None
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise ValueError(
            f"worker_device is '{device}', but worker_gpus={gpus:g} gives a worker no such GPU. "
            "Each counts its own from 0: use 'cuda', with a worker_gpus such as 1 or 0.25."
        )
    return str(device)


def _checked_variables(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(x, str) for x in chain(*given.items())):
        raise TypeError(f"worker_variables must be a dict of strings, not {given!r}.")
    for name, value in given.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} = {value!r} cannot be an environment variable.")
    return dict(given)
