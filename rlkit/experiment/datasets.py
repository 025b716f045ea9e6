"""The keywords of `rlkit.train` that bring a dataset into a run."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from gymnasium import Space

from rlkit.checks import check_path
from rlkit.distributed.shipping import portable
from rlkit.env import make_envs
from rlkit.env.adapting import as_vector_env
from rlkit.env.agents import AgentSpaces
from rlkit.env.foreign import is_live
from rlkit.errors import CheckpointError, DatasetError
from rlkit.experiment import agents, distributing
from rlkit.experiment.config import RunConfig
from rlkit.experiment.files import is_file_name
from rlkit.experiment.merging import OFFLINE
from rlkit.multiagent import MultiAgentPolicy
from rlkit.offline import Dataset, files, read_dataset
from rlkit.offline.agents import AgentDatasets
from rlkit.offline.log import SPACES
from rlkit.offline.source import DatasetSource, check_use, fitted
from rlkit.policy import BasePolicy
from rlkit.trainer.envs import ask, time_limit
from rlkit.trainer.sources.base import Source

_OF_READING_ONLY = ("columns", "decimal", "clip_actions", "newest_first", "policy_id")

# Hyperparameters that only act on what a run collects itself.
ONLINE_ONLY = (
    *("buffer_size", "learning_starts", "train_every", "single_frames", "curiosity"),
    "noise_correlation",
)


def with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """So that a run can be resumed from any working directory."""
    return {n: _absolute(value) if n == "dataset" else value for n, value in given.items()}


def _absolute(source: object) -> object:
    if isinstance(source, list | tuple):
        return list(map(_absolute, source))
    if isinstance(source, dict):
        return {policy_id: _absolute(each) for policy_id, each in source.items()}
    is_path = isinstance(source, str | os.PathLike)
    return files.absolute(check_path("dataset", source)) if is_path else source


def default_mode(cls: type[BasePolicy], given: Mapping[str, Any]) -> dict[str, Any]:
    """An offline algorithm stays offline unless it is told when to stop; any other collects."""
    if given.get("dataset") is None:
        if cls.needs_dataset:
            raise ValueError(
                f"{cls.__name__} learns from a dataset. Pass dataset= (or --dataset): a file, a "
                "folder or a glob. `rlkit record` makes one."
            )
        if given["env"] is None:
            raise ValueError("Name an env to train on, or give a dataset to train with none.")
        return {}
    stays_offline = given["env"] is None or (cls.needs_dataset and not cls.on_policy)
    return {"offline_steps": None if stays_offline else 0}


def check(cls: type[BasePolicy], config: RunConfig, keywords: Mapping[str, object]) -> None:
    """Refuse what cannot take effect, before any data is read."""
    for name in SPACES:
        if name in keywords and not (config.env is config.eval_env is None):
            raise ValueError(f"{name} has no effect beside an env, whose spaces are used.")
    reads_files = is_file_name(config.preset) or not isinstance(config.dataset, Dataset | None)
    if keywords.get("encoding") is not None and not reads_files:
        raise ValueError("encoding has no effect without a dataset or a preset file to read.")
    # A member of a set may have an algorithm of its own, and is checked once it is built.
    if config.dataset is not None and issubclass(cls, BasePolicy) and not keywords.get("policies"):
        check_use(cls, not config.is_offline, config.offline_steps or 0, config.dataset_share)
    for name in ONLINE_ONLY if config.is_offline else ():
        if keywords.get(name) is not None and keywords[name] is not False:
            raise ValueError(f"{name} has no effect {OFFLINE}.")


@contextmanager
def _advising() -> Iterator[None]:
    """Say where a keyword goes that an error advises, but that a run does not take."""
    try:
        yield
    except DatasetError as error:
        if advised := [name for name in _OF_READING_ONLY if f"{name}=" in str(error)]:
            raise DatasetError(
                f"{error} For a run, pass dataset=rlkit.offline.read_dataset(path, {advised[0]}="
                "...), or convert the file once with `rlkit inspect --write`."
            ) from error.__cause__
        raise


@_advising()
def spaces_and_data(
    config: RunConfig, given: Mapping[str, Any]
) -> tuple[tuple[Space, Space], Dataset | None]:
    """For a new run that does not collect: its spaces, and its dataset if that was read for them.

    The spaces are those of the env that evaluates, or else given, or else the dataset's.
    """
    data = config.dataset
    reading = {} if isinstance(data, Dataset) else _for_reading(config)
    env, keywords = config.env, config.env_kwargs
    if env is None:
        env, keywords = config.eval_env, config.eval_env_kwargs
    if env is None:
        _check_single(data)
        spaces: dict[str, Any] = {name: given.get(name) for name in SPACES}
        data = read_dataset(data, **spaces, **reading) if reading else data
        pair = tuple(getattr(data, name) if s is None else s for name, s in spaces.items())
        return pair, data if reading else None
    pair, limit = _look_at(env, keywords, config)
    if isinstance(pair[0], AgentSpaces):
        return pair, None
    _check_single(data)
    return pair, fitted(data, *pair, **reading, env_time_limit=limit) if reading else None


@_advising()
def make_source(
    config: RunConfig, policy: Any, data: Any, collector: Any, saved: Any
) -> DatasetSource:
    """`data` is the run's dataset, if `spaces_and_data` has read it.

    `saved` is what the checkpoint of a resumed run says of its data.
    """
    options: dict[str, Any] = {
        "offline_steps": config.offline_steps or 0,
        "share": config.dataset_share,
        "iteration_steps": config.iteration_steps,
        "clip_rewards": config.clip_rewards,
    }
    if is_set := isinstance(policy, MultiAgentPolicy):
        data = agents.read_datasets(policy, config, saved)
    elif data is None:
        _check_single(config.dataset)
        keywords = _for_reading(config)
        if isinstance(saved, dict):
            keywords["env_time_limit"] = saved.get("time_limit")
        elif collector is not None:
            envs = (collector.collector if isinstance(collector, Source) else collector).env
            keywords["env_time_limit"] = ask(envs, time_limit)
        data = fitted(config.dataset, policy.observation_space, policy.action_space, **keywords)
    source = (AgentDatasets if is_set else DatasetSource)(policy, data, collector, **options)
    if saved not in (None, source.data) and "dataset" not in config.given:
        unmapped = (
            " If the run took its actions as they stand in the file, pass scaled_actions=False "
            "(--no-scaled-actions) to go on so."
        )
        raise CheckpointError(
            f"The dataset {config.dataset} has changed since the run was saved, or is read "
            "otherwise now. Put it back, or pass dataset= (or --dataset) to go on with other data."
            + (unmapped if not is_set and data._has_mapped_actions else "")
        )
    return source


def time_limit_in_evaluation(config: RunConfig) -> int | None:
    """Makes the env that an evaluation would play, if there is one, and asks it for its limit."""
    env, keywords = config.eval_env, config.eval_env_kwargs
    if env is None:
        env, keywords = config.env, (config.env_kwargs or {}) | (keywords or {})
    return None if env is None else _look_at(env, keywords or None, config)[1]


def _look_at(
    env: object, keywords: object, config: RunConfig
) -> tuple[tuple[Space, Space], int | None]:
    options = {"wrappers": config.evaluation_wrappers, "num_agents": config.num_agents}
    look = partial(_spaces_and_limit, portable(env), env_kwargs=keywords, **options)
    is_remote = config.envs_only_on_workers and not is_live(env)
    return distributing.site_of(config).ask(look) if is_remote else look()


def _spaces_and_limit(
    find_env: Callable[[], Any], **options: Any
) -> tuple[tuple[Space, Space], int | None]:
    make = partial(make_envs, env := find_env(), 1, 0, **options)
    with nullcontext(as_vector_env(env)) if is_live(env) else make() as envs:
        return (envs.single_observation_space, envs.single_action_space), time_limit(envs)


def _check_single(dataset: object) -> None:
    if isinstance(dataset, dict):
        raise ValueError(
            "dataset is a dict by policy id, so the run needs a PettingZoo env, if only for its "
            "agents and their spaces. Give one as env, or give one dataset."
        )


def _for_reading(config: RunConfig) -> dict[str, Any]:
    return {"encoding": config.encoding, "scaled_actions": config.scaled_actions}
