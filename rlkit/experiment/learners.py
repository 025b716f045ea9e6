"""The settings of a run with several learners: what each one gets, and what cannot be split."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rlkit.capture.exchanges import among
from rlkit.checks import check_count, check_timeout
from rlkit.distributed.group import FOR_EVER, Link
from rlkit.distributed.learners import (
    Learners,
    StartedLearners,
    TorchrunLearners,
    is_under_torchrun,
    serve_under_torchrun,
)
from rlkit.distributed.site import launcher_for
from rlkit.env.foreign import is_live
from rlkit.env.make import takes_keyword
from rlkit.experiment.config import RunConfig, names
from rlkit.nn.torch_optimizer import TorchOptimizer
from rlkit.policy import BasePolicy
from rlkit.policy.protocol import Trainable
from rlkit.process.cores import usable_cores
from rlkit.process.local import LocalLauncher
from rlkit.process.resources import Resources
from rlkit.seeding import derive_seed

TIMEOUT = 1800.0
"""Longer than a learner waits for a worker that hangs, and then for its successor."""


def count_of(config: RunConfig) -> int:
    return 1 if config.num_learners is None else check_count("num_learners", config.num_learners)


def serve_if_follower(num_learners: object) -> None:
    """Under `torchrun`, only the first process returns from this."""
    if (count := count_of(RunConfig({"num_learners": num_learners}))) > 1:
        serve_under_torchrun(count)


def with_equal_shares(config: RunConfig) -> RunConfig:
    """A preset's or a saved run's envs and workers, rounded up so that all learners have as many.

    Raises:
        ValueError: The user's own do not divide, or the env is already made.
    """
    if (count := count_of(config)) == 1:
        return config
    if is_live(config.env) and not config.is_offline:
        raise ValueError("Learners make their own envs, so they need an id or a function as env.")
    for name in ("num_envs", "num_workers"):
        if (total := getattr(config, name)) and total % count:
            rounded = total + -total % count
            if name in config.given:
                raise ValueError(
                    f"{name}={total} cannot be shared out equally among {count} learners. It "
                    f"counts those of all learners together: try {rounded}."
                )
            config = config.replace(**{name: rounded})
    return config


def share_of(config: RunConfig, rank: int) -> RunConfig:
    """The settings by which one learner makes its envs and workers."""
    if (count := count_of(config)) == 1:
        return config
    config = with_equal_shares(config)
    shared = [name for name in ("num_envs", "num_workers") if getattr(config, name)]
    config = config.replace(**{name: getattr(config, name) // count for name in shared})
    if not rank:
        return config
    if (
        callable(config.env)
        and takes_keyword(config.env, "vector_index")
        and not config.num_workers
    ):
        config = config.replace(env=_counting_from(rank * (config.num_envs or 1), config.env))
    return config.replace(seed=derive_seed(config.seed, "learner", rank))


def _counting_from(first: int, make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make, updated=())
    def numbered(*, vector_index: int, **keywords: object) -> Any:
        return make(vector_index=first + vector_index, **keywords)

    return numbered


def for_followers(config: RunConfig) -> RunConfig:
    """Without what only the first learner has a use for, which need not pickle."""
    groups = "dataset", "env", "workers", "learners", "collector", "hindsight"
    kept = (*names(*groups), "env", "seed", "encoding", "iteration_steps")
    return RunConfig({n: value for n, value in config.values().items() if n in kept}, config.given)


@dataclass
class _Unjoined:
    count: int
    rank: int = 0

    def gather(self, *_: object) -> NoReturn:
        raise RuntimeError("While a run is built, `across` offers only count and share.")

    reduce = gather


def sharing(config: RunConfig) -> AbstractContextManager[None]:
    """A block in which `across.share` gives one learner's part, as of a buffer."""
    return among(_Unjoined(count) if (count := count_of(config)) > 1 else None)


def check_splits(policy: Trainable, config: RunConfig) -> None:
    """Raise `ValueError`, with the reason, if several learners could not train it rightly."""
    if (reason := _obstacle(policy, config)) is not None:
        raise ValueError(
            f"{type(policy).__name__} cannot be split among {config.num_learners} learners: "
            f"{reason}. Leave num_learners out; num_workers spreads its sampling."
        )


def _obstacle(policy: Trainable, config: RunConfig) -> str | None:
    if not isinstance(policy, BasePolicy):
        return "with many agents, each policy learns at the pace at which its own data comes"
    if policy.cannot_split is not None:
        return policy.cannot_split
    if policy.evolves:
        return "it searches in weight space, and has no gradient to share"
    if config.worker_gradients:
        return "with worker_gradients, its workers take the gradients"
    if not policy.has_actor:
        return "it defines no `build`, so rlkit does not see its batches and gradients"
    modules = [each for each in policy.modules() if not isinstance(each, TorchOptimizer)]
    if any(isinstance(x, torch.optim.Optimizer) for each in modules for x in vars(each).values()):
        return "it has an optimiser of torch.optim, and only those of make_optimizer reduce"
    return None


def start(config: RunConfig, device: torch.device) -> Learners:
    """The further learners of a run whose policy is on that device.

    Raises:
        ValueError: The resources do not suit the device or the place.
    """
    count, is_on_gpu = count_of(config), device.type == "cuda"
    if device.type not in ("cpu", "cuda") or device.index:
        raise ValueError(f"Several learners need the device 'cpu' or 'cuda', not '{device}'.")
    gpus = is_on_gpu * 1 if config.learner_gpus is None else config.learner_gpus
    resources = Resources(_cpus(config), gpus, "learner")
    if bool(gpus) != is_on_gpu:
        raise ValueError(
            f"learner_gpus={gpus:g} does not suit device='{device.type}'. Learners on GPUs need "
            "device='cuda', and a learner_gpus such as 1 or 0.5."
        )
    timeout = config.keywords("learners").get("learner_timeout", TIMEOUT)
    # NCCL refuses learners that share a GPU.
    uses_nccl = gpus >= 1 and dist.is_nccl_available()
    link = Link(
        count, min(check_timeout("learner_timeout", timeout) or FOR_EVER, FOR_EVER), uses_nccl
    )
    if is_under_torchrun(count):
        resources.check_local()
        return TorchrunLearners(resources, link)
    launcher = launcher_for(config.backend or "local", config.address, config.context, resources)
    if isinstance(launcher, LocalLauncher):
        launcher.reserve(resources)
    return StartedLearners(launcher, resources, link)


def _cpus(config: RunConfig) -> float:
    """By default one on Ray, and here a share of the threads that one learner would have."""
    if config.learner_cpus is not None or config.backend == "ray" or config.context == "fork":
        return 1 if config.learner_cpus is None else config.learner_cpus
    count = count_of(config)
    if is_under_torchrun(count):
        return torch.get_num_threads()
    return max(1, min(torch.get_num_threads(), usable_cores() - (config.num_workers or 0)) // count)
