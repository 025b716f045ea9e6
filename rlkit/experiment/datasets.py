"""The keywords of `rlkit.train` that bring a dataset into a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from rlkit.checks import check_optional_count, check_path
from rlkit.distributed import RolloutWorkers
from rlkit.env import make_envs
from rlkit.env.agents import has_agents
from rlkit.env.backends.facade import as_vector_env
from rlkit.env.protocol import as_columnar
from rlkit.errors import CheckpointError, DatasetError
from rlkit.experiment import options
from rlkit.experiment.files import is_file_name
from rlkit.offline import Dataset, files, read_dataset
from rlkit.offline.source import DatasetSource, check_use, fitted
from rlkit.policy import BasePolicy
from rlkit.trainer.envs import is_live
from rlkit.trainer.finding import Found
from rlkit.trainer.sources.base import Source

SPACES = ("observation_space", "action_space")
_OF_READING_ONLY = ("columns", "decimal", "clip_actions", "newest_first", "policy_id")

# Hyperparameters that only act on what a run collects itself.
ONLINE_ONLY = (
    *("buffer_size", "learning_starts", "train_every", "single_frames", "curiosity"),
    *("prioritized", "priority_alpha", "priority_beta"),
)


def with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """So that a run can be resumed from any working directory."""

    def absolute(source: Any) -> Any:
        is_path = isinstance(source, str | os.PathLike)
        return files.absolute(check_path("dataset", source)) if is_path else source

    if (source := given.get("dataset")) is None:
        return dict(given)
    is_list = isinstance(source, list | tuple)
    return {**given, "dataset": list(map(absolute, source)) if is_list else absolute(source)}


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


def check(cls: type[BasePolicy], settings: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    """Refuse what cannot take effect, before any data is read."""
    for name in SPACES:
        if name in keywords and not (settings["env"] is settings.get("eval_env") is None):
            raise ValueError(f"{name} has no effect beside an env, whose spaces are used.")
    data = settings.get("dataset")
    reads_files = is_file_name(settings.get("preset")) or not isinstance(data, Dataset | None)
    if keywords.get("encoding") is not None and not reads_files:
        raise ValueError("encoding has no effect without a dataset or a preset file to read.")
    if data is None:
        return
    is_offline = options.is_offline(settings)
    steps = check_optional_count("offline_steps", settings.get("offline_steps"), 0)
    check_use(cls, not is_offline, steps or 0, settings.get("dataset_share"))
    for name in ONLINE_ONLY if is_offline else ():
        if name in keywords and keywords[name] is not None and keywords[name] is not False:
            raise ValueError(f"{name} has no effect {options.OFFLINE}.")


def spaces_and_data(settings: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Any, Any]:
    """For a new run that does not collect: a stand-in for its envs, and its dataset.

    The spaces are those of the env that evaluates, or else given, or else the dataset's.
    """
    data, env, keywords = settings["dataset"], settings["env"], settings.get("env_kwargs")
    if env is None:
        env, keywords = settings.get("eval_env"), settings.get("eval_env_kwargs")
    if env is not None:
        with ExitStack() as stack:
            if is_live(env):
                envs = as_vector_env(env)
            else:
                wrappers = options.evaluation_wrappers(settings)
                made = make_envs(env, 1, 0, env_kwargs=keywords, wrappers=wrappers)
                envs = stack.enter_context(made)
            pair = envs.single_observation_space, envs.single_action_space
            time_limit = _time_limit(envs)
        if not isinstance(data, Dataset):
            with _reading():
                data = fitted(data, *pair, **_for_reading(settings), env_time_limit=time_limit)
    else:
        spaces: dict[str, Any] = {name: given.get(name) for name in SPACES}
        if not isinstance(data, Dataset):
            with _reading():
                data = read_dataset(data, **spaces, **_for_reading(settings))
        pair = tuple(getattr(data, name) if s is None else s for name, s in spaces.items())
    return SimpleNamespace(single_observation_space=pair[0], single_action_space=pair[1]), data


def make_source(
    policy: BasePolicy,
    data: Any,
    collector: Any,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    resume: Found | None,
) -> DatasetSource:
    keywords = _for_reading(settings)
    if isinstance(data, Dataset) and not isinstance(settings["dataset"], Dataset):
        keywords = {}  # it was read with them, for its spaces
    saved = resume.checkpoint.meta.get("data") if resume else None
    if isinstance(saved, dict):
        keywords["env_time_limit"] = saved.get("time_limit")
    elif collector is not None:
        envs = (collector.collector if isinstance(collector, Source) else collector).env
        keywords["env_time_limit"] = _time_limit(envs)
    with _reading():
        data = fitted(data, policy.observation_space, policy.action_space, **keywords)
    source = DatasetSource(
        policy,
        data,
        collector,
        offline_steps=settings.get("offline_steps") or 0,
        share=settings.get("dataset_share"),
        iteration_steps=settings.get("iteration_steps"),
        clip_rewards=settings.get("clip_rewards"),
    )
    if resume and saved != source.data and "dataset" not in given:
        unmapped = (
            " If the run took its actions as they stand in the file, pass scaled_actions=False "
            "(--no-scaled-actions) to go on so."
        )
        raise CheckpointError(
            f"The dataset {settings['dataset']} has changed since the run was saved, or is read "
            "otherwise now. Put it back, or pass dataset= (or --dataset) to go on with other data."
            + unmapped
            * data._has_mapped_actions
        )
    return source


def _time_limit(envs: Any) -> int | None:
    if isinstance(envs, RolloutWorkers):
        return envs.foreach_worker(lambda worker: _time_limit(worker.envs))[0]
    return None if has_agents(envs) else as_columnar(envs).max_episode_steps


def _for_reading(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) for name in ("encoding", "scaled_actions")}


@contextmanager
def _reading() -> Iterator[None]:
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
