"""Builds a run's parts from its settings, for new and loaded runs alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from rlkit.checks import check_count
from rlkit.data import VectorReplayBuffer
from rlkit.distributed import RolloutWorkers
from rlkit.distributed.group import Group
from rlkit.distributed.learners import Learners
from rlkit.distributed.shipping import portable
from rlkit.distributed.site import WorkerSite
from rlkit.env import make_envs
from rlkit.env.adapting import as_vector_env
from rlkit.env.foreign import is_live
from rlkit.env.make import ENVPOOL
from rlkit.env.sharing import closing_unless_shared
from rlkit.experiment import (
    datasets,
    distributing,
    estimating,
    hindsight,
    learners,
    recipe,
)
from rlkit.experiment.config import RunConfig
from rlkit.offline import Dataset
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.trainer import Evaluation, Trainer
from rlkit.trainer.envs import (
    Envs,
    check_actions_fit,
    check_agents_fit,
    collector_class,
    place_envs,
    seed_envs,
)
from rlkit.trainer.evaluation.on_worker import WorkerEvaluation
from rlkit.trainer.finding import Found
from rlkit.trainer.learners.leader import Plan
from rlkit.trainer.sources.base import Source, source_for


@contextmanager
def building(config: RunConfig, rank: int = 0) -> Iterator[Envs | None]:
    """The block in which a learner is built, with its training envs. They close if it fails."""
    count, config = learners.count_of(config), learners.share_of(config, rank)
    env, seed = config.env, config.seed_for("envs")
    # The user's constructors, first resets and preprocess_fn may draw from the global generators.
    with seeded_globals(config.seed, "assembly"), ExitStack() as on_failure:
        envs: Envs | None = None
        if config.num_workers:
            envs = distributing.open_workers(config, seed, (rank, count))
            on_failure.callback(envs.close)
        elif not config.is_offline and is_live(env):
            seed_envs(envs := as_vector_env(env, config.replay), seed)
        elif not config.is_offline:
            envs = make_envs(env, seed=seed, **config.keywords("env"))
            on_failure.push(closing_unless_shared(envs))
        # A function may make a vector env too.
        if envs is not None and "num_envs" in config.given and config.num_envs != len(envs):
            asked, made = (config.num_envs or 0) * count, len(envs) * count
            raise ValueError(f"num_envs is {asked}, but the env that was given has {made}.")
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
    count, config = learners.count_of(config), learners.with_equal_shares(config)
    written = recipe.write(config if envs is None else config.replace(num_envs=len(envs) * count))
    if count > 1:
        learners.check_splits(policy, config)
        if config.iteration_steps and getattr(policy, "on_policy", False):  # its own rollout
            config = config.replace(iteration_steps=-(-config.iteration_steps // count))
    site = distributing.site_of(config) if config.envs_only_on_workers else None
    keywords = config.keywords("trainer")
    if not (estimates := estimating.is_asked_for(config)):
        keywords["evaluation"] = make_evaluation(config, resume is not None, site)
    saved_data = resume.checkpoint.meta.get("data") if resume else None
    source = _make_source(config, envs, policy, data, saved_data)
    if estimates:
        limit = datasets.time_limit_in_evaluation(config)
        keywords["evaluation"] = estimating.make_estimation(config, source, limit)
    if isinstance(source, Source):
        keywords.pop("iteration_steps", None)  # the source has taken it
    with ExitStack() as on_failure:

        def start_learners() -> Learners:
            started = learners.start(config, policy.device)
            on_failure.callback(started.close, at_once=True)
            return started

        if count > 1:
            # Only its workers may import an env that is theirs alone.
            env = None if config.envs_only_on_workers else portable(config.env)
            brief = learners.for_followers(config), env, policy.device.type, data, saved_data
            keywords["learners"] = Plan(start_learners, partial(_followers_source, *brief))
        trainer = Trainer(
            policy, source, schedules=schedules, resume=resume, recipe=written, **keywords
        )
        on_failure.pop_all()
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
            if isinstance(env, str) and env.startswith(ENVPOOL):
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


@contextmanager
def _followers_source(
    config: RunConfig,
    find_env: Callable[[], object] | None,
    device: str,
    data: Dataset | None,
    saved_data: object,
    group: Group,
    policy: BasePolicy,
) -> Iterator[Source]:
    """That of a learner other than the first, in its own process."""
    if policy.device.type != device:
        policy.to(device)
    config = config if find_env is None else config.replace(env=find_env())
    with building(config, group.rank) as envs:
        own = learners.share_of(config, group.rank)
        source = _make_source(own, envs, policy, data, saved_data)
        steps = None if isinstance(source, Source) else config.iteration_steps
        source = source_for(policy, source, steps)
    with closing(source):
        yield source


def _make_source(
    config: RunConfig,
    envs: Envs | None,
    policy: Trainable,
    data: Dataset | None,
    saved_data: object,
) -> Any:
    """A collector with its buffer, or a `Source`."""
    source = None if envs is None else _make_collector(config, envs, policy)
    if config.dataset is None:
        return source
    return datasets.make_source(config, policy, data, source, saved_data)


def _make_collector(config: RunConfig, envs: Envs, policy: Any) -> Any:
    """A collector with its buffer, or a `Source` that needs none."""
    check_agents_fit(policy, envs)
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
    with learners.sharing(config):
        buffer, seed = policy.make_buffer(collector.env_num), config.seed_for("rollouts")
    if config.hindsight is not None:
        return hindsight.make_buffer(buffer, collector.env, config, seed)
    if getattr(policy, "on_policy", False) and not policy.evolves:
        # Whole episodes overshoot, and asynchronous envs fill their rings unevenly.
        steps = check_count("iteration_steps", config.iteration_steps or buffer.maxsize)
        if (size := collector.buffer_size_for(steps)) > buffer.maxsize:
            return VectorReplayBuffer(size, collector.env_num, seed=seed)
    return buffer
