"""Builds the parts of a run whose envs live in rollout workers."""

from collections.abc import Mapping
from typing import Any

from rlkit.checks import check_count, check_flag
from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.distributed.agents import AgentCollector
from rlkit.distributed.generations import PopulationCollector
from rlkit.distributed.gradients import GradientCollector
from rlkit.experiment import options
from rlkit.multiagent import MultiAgentPolicy
from rlkit.trainer.sources.gradients import Gradients

FRAGMENT_STEPS = 32
_OF_SAMPLING = ("background", "fragment_steps", "worker_priorities", "exploration_spread")


def start_workers(
    settings: Mapping[str, Any], given: Mapping[str, Any], seed: int
) -> RolloutWorkers:
    count = check_count("num_workers", settings["num_workers"])
    keywords = options.without_none(
        {**options.pick(settings, "env"), **options.pick(settings, "workers")}
    )
    if "worker_timeout" in settings:  # here None means no limit, and not the default
        keywords["worker_timeout"] = settings["worker_timeout"]
    if given.get("num_envs") is None:
        keywords["num_envs"] = max(count, keywords.get("num_envs", 1))
    for name in (*_OF_SAMPLING, "worker_gradients"):
        keywords.pop(name, None)
    return RolloutWorkers(settings["env"], seed=seed, **keywords)


def collector_for(policy: Any, workers: RolloutWorkers, settings: Mapping[str, Any]) -> Any:
    """A collector that still needs a buffer, or a `Source` that is complete."""
    keywords = options.without_none({name: settings.get(name) for name in _OF_SAMPLING})
    keywords.update(
        options.without_none(options.pick(settings, "collector")), exploration_noise=True
    )
    if not policy.on_policy:
        keywords.setdefault("fragment_steps", FRAGMENT_STEPS)
    elif "fragment_steps" in keywords:
        raise ValueError(
            f"fragment_steps has no effect on {type(policy).__name__}: its fragment is a worker's "
            "share of one rollout."
        )
    if check_flag("worker_gradients", settings.get("worker_gradients") or False):
        keywords.pop("fragment_steps", None)
        collector = GradientCollector(policy, workers, **keywords)
        return Gradients(collector, settings.get("iteration_steps"))
    if isinstance(policy, MultiAgentPolicy):
        return AgentCollector(
            policy, workers, settings.get("count_steps_by") == "agent", **keywords
        )
    cls = PopulationCollector if policy.evolves else WorkerCollector
    return cls(policy, workers, **keywords)
