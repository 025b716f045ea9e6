"""Builds a run's parts from its settings, for new and loaded runs alike."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rlkit.checks import check_count
from rlkit.data import VectorReplayBuffer
from rlkit.distributed import RolloutWorkers
from rlkit.distributed.site import WorkerSite
from rlkit.env import make_envs
from rlkit.env.adapting import as_vector_env
from rlkit.env.sharing import closing_unless_shared
from rlkit.experiment import datasets, distributing, env_ids, estimating, hindsight, recipe
from rlkit.experiment.config import RunConfig
from rlkit.offline import Dataset
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.trainer import Evaluation, Trainer
from rlkit.trainer.envs import (
    Envs,
    check_actions_fit,
    collector_class,
    is_live,
    place_envs,
    seed_envs,
)
from rlkit.trainer.evaluation.on_worker import WorkerEvaluation
from rlkit.trainer.finding import Found
from rlkit.trainer.sources.base import Rollouts, Source


@contextmanager
def building(config: RunConfig) -> Iterator[Envs | None]:
    """The block in which a run is built, with its training envs. They close if it fails."""
    env, seed = config.env, config.seed_for("envs")
    # The user's constructors, first resets and preprocess_fn may draw from the global generators.
    with seeded_globals(config.seed, "assembly"), ExitStack() as on_failure:
        envs: Envs | None = None
        if config.num_workers:
            envs = distributing.open_workers(config, seed)
            on_failure.callback(envs.close)
        elif not config.is_offline and is_live(env):
            seed_envs(envs := as_vector_env(env, config.replay), seed)
        elif not config.is_offline:
            envs = make_envs(env, seed=seed, **config.keywords("env"))
            on_failure.push(closing_unless_shared(envs))
        # A function may make a vector env too.
        if envs is not None and "num_envs" in config.given and config.num_envs != len(envs):
            asked = config.num_envs
            raise ValueError(f"num_envs is {asked}, but the env that was given has {len(envs)}.")
        yield envs
        on_failure.pop_all()


def assemble(
    config: RunConfig,
    envs: Envs | None,
    policy: Trainable,
    schedules: Mapping[str, object],
    data: Dataset | None = None,
    resume: Found | None = None,
) -> Trainer:
    """The trainer, inside `building`. `data` is the run's dataset, if it has been read already."""
    site = distributing.site_of(config) if config.envs_only_on_workers else None
    keywords = config.keywords("trainer")
    if not (estimates := estimating.is_asked_for(config)):
        keywords["evaluation"] = make_evaluation(config, resume is not None, site)
    source: Any = None if envs is None else _make_collector(config, envs, policy)
    if config.dataset is not None:
        source = datasets.make_source(config, policy, data, source, resume)
    if estimates:
        keywords["evaluation"] = estimating.make_estimation(config, source)
    if isinstance(source, Source):
        keywords.pop("iteration_steps", None)  # the source has taken it
    written = recipe.write(config if envs is None else config.replace(num_envs=len(envs)))
    trainer = Trainer(
        policy, source, schedules=schedules, resume=resume, recipe=written, **keywords
    )
    if resume and isinstance(getattr(trainer.source, "online", trainer.source), Rollouts):
        # The saved buffer was sized for the saved options, and is empty between iterations.
        roomier = _make_buffer(config, policy, trainer.collector)
        if roomier.maxsize > trainer.collector.buffer.maxsize:
            trainer.collector.buffer = roomier
    return trainer


def make_evaluation(
    config: RunConfig, is_saved: bool, site: WorkerSite | None
) -> Evaluation | None:
    """None if the run has no env to evaluate on.

    `is_saved` says that it is a loaded run. With a `site`, a worker there makes the envs.
    """
    env, keywords = config.env, config.keywords("evaluation")
    keywords = {name.removeprefix("eval_"): value for name, value in keywords.items()}
    if config.eval_env is None:
        if env is None or (is_live(env) and not config.is_offline):
            return None
        keywords["env"] = env
        if not is_live(env):
            inherited = dict(config.env_kwargs or {})
            if isinstance(env, str) and env.startswith(env_ids.ENVPOOL):
                inherited.pop("batch_size", None)  # asynchronous results do not repeat
            keywords["env_kwargs"] = inherited | (config.eval_env_kwargs or {})
    keywords.pop("wrappers", None)
    if config.evaluation_wrappers:
        keywords["wrappers"] = config.evaluation_wrappers
    if config.num_agents is not None and not is_live(keywords["env"]):
        keywords["num_agents"] = config.num_agents
    for name in ("preprocess_fn", "clip_rewards", "info_metrics", "horizon"):
        keywords.setdefault(name, getattr(config, name))
    keywords["seed"] = config.seed_for("evaluation")
    if site is None or is_live(keywords["env"]):
        evaluation = Evaluation(**keywords)
    else:
        evaluation = WorkerEvaluation(site=site, **keywords)
    if is_saved and "eval_hyperparameters" not in config.given:
        evaluation.accept_hyperparameters()
    return evaluation


def _make_collector(config: RunConfig, envs: Envs, policy: Any) -> Any:
    """A collector with its buffer, or a `Source` that needs none."""
    check_actions_fit(policy, envs)
    place_envs(envs, policy)
    if config.hindsight is not None:
        hindsight.check_fit(policy, envs, config)
    if isinstance(envs, RolloutWorkers):
        collector = distributing.collector_for(policy, envs, config)
    else:
        keywords = {"seed": config.seed_for("collector"), **config.keywords("collector")}
        collector = collector_class(envs)(policy, envs, exploration_noise=True, **keywords)
    if not isinstance(collector, Source):
        collector.buffer = _make_buffer(config, policy, collector)
    return collector


def _make_buffer(config: RunConfig, policy: Any, collector: Any) -> Any:
    buffer, seed = policy.make_buffer(collector.env_num), config.seed_for("rollouts")
    if config.hindsight is not None:
        return hindsight.make_buffer(buffer, collector.env, config, seed)
    if getattr(policy, "on_policy", False) and not policy.evolves:
        # Whole episodes overshoot, and asynchronous envs fill their rings unevenly.
        steps = check_count("iteration_steps", config.iteration_steps or buffer.maxsize)
        if (size := collector.buffer_size_for(steps)) > buffer.maxsize:
            return VectorReplayBuffer(size, collector.env_num, seed=seed)
    return buffer
