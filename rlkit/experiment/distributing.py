"""Builds the parts of a run whose envs live in rollout workers."""

from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.distributed.agents import AgentCollector
from rlkit.distributed.generations import PopulationCollector
from rlkit.distributed.gradients import GradientCollector
from rlkit.distributed.site import WorkerSite
from rlkit.experiment import env_ids
from rlkit.experiment.config import OF_THE_SITE, RunConfig
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.trainer.sources.gradients import Gradients

FRAGMENT_STEPS = 32
_OF_SAMPLING = ("background", "fragment_steps", "worker_priorities", "exploration_spread")


def site_of(config: RunConfig) -> WorkerSite:
    """For a worker beside those that sample."""
    keywords = config.keywords("env", "workers")
    if config.backend == "ray" and "context" in config.given and not config.num_workers:
        raise ValueError("context has no effect on Ray's actors.")
    keywords = {name: keywords[name] for name in OF_THE_SITE if name in keywords}
    return WorkerSite(earlier=config.num_workers or 0, **keywords)


def open_workers(config: RunConfig, seed: int, part: tuple[int, int] = (0, 1)) -> RolloutWorkers:
    keywords = config.keywords("env", "workers")
    if "num_envs" not in config.given:
        keywords["num_envs"] = max(keywords["num_workers"], config.num_envs or 1)
    for name in (*_OF_SAMPLING, "worker_gradients", env_ids.ONLY_ON_WORKERS):
        keywords.pop(name, None)
    return RolloutWorkers(config.env, seed=seed, part=part, **keywords)


def collector_for(
    policy: BasePolicy | MultiAgentPolicy, workers: RolloutWorkers, config: RunConfig
) -> WorkerCollector | Gradients:
    """A collector that still needs a buffer, or a `Source` that is complete."""
    keywords = {n: value for n, value in config.keywords("workers").items() if n in _OF_SAMPLING}
    keywords.update(config.keywords("collector"), exploration_noise=True)
    if isinstance(policy, MultiAgentPolicy) or not policy.on_policy:
        keywords.setdefault("fragment_steps", FRAGMENT_STEPS)
    elif "fragment_steps" in keywords:
        raise ValueError(
            f"fragment_steps has no effect on {type(policy).__name__}: its fragment is a worker's "
            "share of one rollout."
        )
    if isinstance(policy, MultiAgentPolicy):
        if config.worker_gradients:
            raise ValueError("worker_gradients is for one agent, and has no effect with many.")
        return AgentCollector(policy, workers, config.count_steps_by == "agent", **keywords)
    if config.worker_gradients:
        keywords.pop("fragment_steps", None)
        return Gradients(GradientCollector(policy, workers, **keywords), config.iteration_steps)
    return (PopulationCollector if policy.evolves else WorkerCollector)(policy, workers, **keywords)
