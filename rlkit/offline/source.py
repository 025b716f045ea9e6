"""A dataset as a run's source of data: alone, or beside a collector."""

from typing import Any

from gymnasium import Space

from rlkit.checks import check_count, check_number, check_optional_count
from rlkit.data import Mixture, ReplayBuffer
from rlkit.data.collect.options import RewardClip
from rlkit.multiagent import MultiAgentPolicy
from rlkit.offline import files, replaying
from rlkit.offline.dataset import Dataset
from rlkit.offline.log import Options
from rlkit.offline.priorities import Priorities
from rlkit.offline.reading import read_log
from rlkit.policy import BasePolicy
from rlkit.seeding import stream
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.base import ITERATION_STEPS, Replay, Source, source_for

SHARE = 0.5


class DatasetSource(Source):
    """Give it to a Trainer in place of a collector.

    With no `collector`, a step of the run is a gradient step on the dataset. With one, only the
    first `offline_steps` are; then the run collects, and `share` of each batch is the dataset's.
    Offline steps follow priorities if the policy is `prioritized`; that share is drawn uniformly.
    An on-policy imitator gets the dataset beside each rollout.

    Args:
        dataset: A Dataset, or whatever `read_dataset` reads. It is not changed, and not saved.
        iteration_steps: As for a Trainer.
        clip_rewards: As for a Collector; by default the collector's own.

    Raises:
        ValueError: If the algorithm cannot use a dataset in this way.
    """

    _unsaved: tuple[str, ...] = ("buffer", "dataset", "data", "share", "offline_steps", "_online")
    _version = 2
    data: dict[str, Any]

    def __init__(
        self,
        policy: BasePolicy,
        dataset: Dataset | files.Source,
        collector: Any = None,
        *,
        offline_steps: int = 0,
        share: float | None = None,
        iteration_steps: int | None = None,
        clip_rewards: RewardClip = None,
    ) -> None:
        self._set_up(policy.seed, offline_steps, share, iteration_steps)
        check_use(type(policy), collector is not None, self.offline_steps, share)
        if not policy.on_policy and not hasattr(policy, "batch_size"):
            raise ValueError(f"{type(policy).__name__} needs a batch_size to sample a dataset by.")
        self.online = None if collector is None else source_for(policy, collector, iteration_steps)
        self._online = self.online
        data = fitted(dataset, policy.observation_space, policy.action_space)
        if clip_rewards is None:
            clip_rewards = getattr(collector, "clip_rewards", None)
        self.buffer = replaying.buffer_for(policy, data, clip_rewards)
        self.dataset, self.data = data, replaying.describe(data)
        if data._met_time_limit is not None:  # so that a resumed run reads its files alike
            self.data["time_limit"] = data._met_time_limit
        self.buffer.sample_with(self.rng)
        self.has_statistics = False

    def _set_up(self, seed: int, offline: int, share: float | None, steps: int | None) -> None:
        self.offline_steps = check_count("offline_steps", offline, 0)
        self.share = SHARE if share is None else check_number("dataset_share", share, 0, 1)
        self.steps = check_optional_count("iteration_steps", steps) or ITERATION_STEPS
        self.rng = stream(seed, "dataset")
        self.priorities: Priorities | None = Priorities()
        """None in a run from before datasets had any."""

    @property
    def collector(self) -> Any:
        return None if self.online is None else self.online.collector

    @property
    def replays(self) -> bool:  # type: ignore[override]
        return self.online is not None and self.online.replays

    def iterate(self, iteration: Iteration) -> None:
        if not self.has_statistics:
            replaying.record_statistics(iteration.policy, self.buffer)
            self.has_statistics = True
        done, online = iteration.offline_steps, self.online
        if online is None or done < self.offline_steps:
            left = self.steps if online is None else min(self.steps, self.offline_steps - done)
            data = self._offline_data(iteration.policy, self.buffer, self.data["sha256"])
            iteration.learn_offline(data, left)
            return
        self._leave_offline()
        if done and isinstance(online, Replay):
            online.has_learnt = True  # so it warms up with its own actions, not random ones
        iteration.mixture = Mixture(online.collector.buffer, self.buffer, self.share)
        online.iterate(iteration)

    def _offline_data(
        self, policy: BasePolicy, buffer: ReplayBuffer, sha256: str, name: str = ""
    ) -> ReplayBuffer | Mixture:
        if self.priorities is None or not getattr(policy, "prioritized", False):
            return Mixture(None, buffer, 1.0)
        return self.priorities.ranked(policy, buffer, sha256, name)

    def _leave_offline(self) -> None:
        if self.priorities is not None:
            self.priorities.clear()

    def forget_buffer(self) -> None:
        if self.online is not None:
            self.online.forget_buffer()

    def close(self) -> None:
        if self.online is not None:
            self.online.close()

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        state["priorities"] = None

    def _after_load(self) -> None:
        if self.online is None:  # the run was saved with no collector, and may have one now
            self.online = self._online


def fitted(
    dataset: Dataset | files.Source,
    observation_space: Space,
    action_space: Space,
    scaled_actions: bool | None = None,
    encoding: str | None = None,
    env_time_limit: int | None = None,
) -> Dataset:
    """The data, checked against a run's spaces. Files are read with the run's time limit."""
    if isinstance(dataset, Dataset):
        return dataset._fitted(observation_space, action_space, scaled_actions)
    options = Options(observation_space, action_space, scaled_actions=scaled_actions)
    options.encoding, options.env_time_limit = encoding, env_time_limit
    return Dataset._from_log(read_log(dataset, options))


def check_use(
    cls: type[BasePolicy], collects: bool, offline_steps: int, share: float | None
) -> None:
    """Refuse what an algorithm cannot do with a dataset."""
    name = cls.__name__
    if issubclass(cls, MultiAgentPolicy):
        raise ValueError(
            "A DatasetSource trains one policy. For many agents, give dataset= to rlkit.train."
        )
    if cls.evolves or (cls.on_policy and not cls.needs_dataset):
        raise ValueError(
            f"{name} learns only from its own episodes, so it has no use for a dataset. Try bc, "
            "iql or gail, or an off-policy algorithm such as dqn or sac."
        )
    if cls.on_policy and (not collects or offline_steps):
        raise ValueError(
            f"{name} compares the dataset with its own episodes, so it needs an env and takes no "
            "offline_steps. To imitate with no env, use bc."
        )
    if collects and cls.needs_dataset and not cls.on_policy and "n_step" not in cls.hyperparameters:
        raise ValueError(
            f"{name} does not learn from rewards, so it cannot go on online. Leave offline_steps "
            "out, or use iql or awac."
        )
    if offline_steps and not collects:
        raise ValueError("offline_steps has no effect with no env to go on in.")
    if share is not None and (cls.on_policy or not collects):
        raise ValueError(
            "dataset_share has no effect: only an off-policy run that collects mixes its batches."
        )
