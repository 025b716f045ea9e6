"""A set of rollout workers, and the envs that they hold between them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch

from rlkit.checks import check_count, check_optional_count
from rlkit.distributed.jobs import Place
from rlkit.distributed.pool import WorkerPool
from rlkit.distributed.shipping import pack_code, portable
from rlkit.distributed.site import RESTARTS, TIMEOUT, WorkerSite
from rlkit.distributed.worker import RolloutWorker
from rlkit.env import BaseVectorEnv, make_envs
from rlkit.env.foreign import is_live
from rlkit.env.make import takes_keyword


class RolloutWorkers(AbstractContextManager["RolloutWorkers"]):
    """Starts `num_workers` workers, and shares `num_envs` envs out among them.

    Args:
        env: An id, or a function that makes an env. Only the workers import the module of a
            "module:Env-v0" or a "module:function". Further keywords go to `make_envs`.
        num_envs: In all; by default one for each worker.
        seed: Env `i` of them all gets `seed + i`, as it would from `make_envs`.
        backend: "local" for processes on this machine, or "ray".
        address: Of the Ray cluster, unless this process has joined one or Ray can find one.
        worker_cpus: Of each worker, which has a thread for each whole one. Ray reserves them, and
            there they may be a fraction.
        worker_gpus: Of each worker, which then sees no others. It may be a fraction of one.
        worker_device: Where a worker's copy of the policy acts. "cuda" needs `worker_gpus`.
        context: The start method of local processes.
        worker_variables: Extra environment variables, set before a worker makes its envs.
        worker_timeout: Seconds after which a worker that owes an answer counts as dead.
        worker_restarts: How often in all a dead worker is replaced. One more death is an error.
        part: Internal: which of how many learners these workers serve, each with as many.

    Raises:
        EnvWorkerError: From any method, at that death.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_workers: int,
        num_envs: int | None = None,
        seed: int | None = None,
        *,
        backend: str = "local",
        address: str | None = None,
        worker_cpus: float = 1,
        worker_gpus: float = 0,
        worker_device: str | torch.device = "cpu",
        context: str | None = None,
        worker_variables: Mapping[str, str] | None = None,
        worker_timeout: float | None = TIMEOUT,
        worker_restarts: int = RESTARTS,
        part: tuple[int, int] = (0, 1),
        **env_options: Any,
    ) -> None:
        if is_live(env) or not (isinstance(env, str) or callable(env)):
            raise TypeError(
                f"Workers make their own envs, so they need an id or a function, not {env!r}."
            )
        count = self.num_workers = check_count("num_workers", num_workers)
        total = count if num_envs is None else check_count("num_envs", num_envs)
        if total < count:
            raise ValueError(
                f"num_envs is {total}, which leaves some of the {count} workers without an env. "
                "It counts the envs of all workers together."
            )
        site = WorkerSite(
            backend=backend,
            address=address,
            context=context,
            worker_cpus=worker_cpus,
            worker_gpus=worker_gpus,
            worker_device=worker_device,
            worker_variables=worker_variables,
            worker_timeout=worker_timeout,
            worker_restarts=worker_restarts,
            earlier=part[0] * count,
        )
        self.env_counts = [total // count + (worker < total % count) for worker in range(count)]
        self.first_envs = [0, *accumulate(self.env_counts)][:-1]

        has_processes = env_options.get("vectorize") in ("subprocess", "shmem")
        if context is not None and has_processes:
            env_options["context"] = context
        elif context is not None and backend == "ray":
            raise ValueError("context has no effect on Ray's actors.")
        packed = pack_code(partial(_make_envs, portable(env), env_options), "the env's function")[0]
        seed = check_optional_count("seed", seed, 0)
        shares = enumerate(zip(self.first_envs, self.env_counts, strict=True), part[0] * count + 1)
        places = [Place(index, part[1] * count, *share, seed, 0) for index, share in shares]
        self.pool = WorkerPool(site, places, packed)
        try:
            spaces = self.pool.call("describe")
            for worker, own in enumerate(spaces[1:], 2):
                if own != spaces[0]:
                    raise ValueError(
                        f"The envs of worker {worker} have the spaces {own}, but those of worker 1 "
                        f"have {spaces[0]}. One policy acts in them all, so they must agree."
                    )
        except BaseException:
            self.close()
            raise
        self.single_observation_space, self.single_action_space = spaces[0]

    def __len__(self) -> int:
        """The number of envs."""
        return sum(self.env_counts)

    def foreach_worker(self, function: Callable[[RolloutWorker], object]) -> list[Any]:
        """What `function(worker)` returns in each worker."""
        return self.pool.apply(function, None)

    def foreach_env(self, function: Callable[[Any], object]) -> list[Any]:
        """What `function(env)` returns for each env, in order."""
        return list(chain(*self.foreach_worker(partial(_on_each_env, function))))

    def get_env_attr(self, key: str) -> list[Any]:
        """An attribute of each env, or of one of its wrappers."""
        return list(chain(*self.pool.call("get_env_attr", key)))

    def set_env_attr(self, key: str, value: object) -> None:
        """Assign an attribute of each env. The envs of a restarted worker get it too."""
        self.foreach_worker(lambda worker: worker.envs.set_env_attr(key, value))

    def close(self) -> None:
        """End the workers, which first close their envs."""
        self.pool.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _make_envs(find: Callable[[], Any], options: dict[str, Any], place: Place) -> BaseVectorEnv:
    env = find()
    if not isinstance(env, str) and takes_keyword(env, "worker_index"):
        env = partial(env, worker_index=place.worker_index)
    seed = None if place.seed is None else place.seed + place.first_env
    envs = make_envs(env, place.num_envs, seed, **options)
    if len(envs) != place.num_envs:
        envs.close()
        raise ValueError(
            f"The function makes a vector env of {len(envs)} envs, but each worker needs "
            f"{place.num_envs}. Give it a parameter num_envs, or let it make one env."
        )
    return envs


def _on_each_env(function: Callable[[Any], object], worker: RolloutWorker) -> list[Any]:
    if not hasattr(worker.envs, "foreach_env"):
        raise TypeError(
            "These envs are not Python objects, so no function can be called on them. Use "
            "foreach_worker, and `worker.envs`."
        )
    return worker.envs.foreach_env(function)
