"""Datasets for the policies of many agents: alone, or beside a collector."""

from collections.abc import Mapping
from typing import Any

from rlkit.data import Mixture, ReplayBuffer
from rlkit.data.collect.options import RewardClip
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.members import Member
from rlkit.offline import replaying
from rlkit.offline.dataset import Dataset
from rlkit.offline.source import DatasetSource, check_use, fitted
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.agents import Agents


class AgentDatasets(DatasetSource):
    """A `DatasetSource` for a set of policies, with datasets by id.

    Offline, a step of the run is a gradient step of any one member. Once the run collects, the
    members that have no dataset learn from their own transitions alone.
    """

    _unsaved = ("_store", "_datasets", "_use", "_clip", "_buffers")
    online: Agents | None

    def __init__(
        self,
        policies: MultiAgentPolicy,
        datasets: Mapping[str, Dataset],
        collector: object = None,
        *,
        offline_steps: int = 0,
        share: float | None = None,
        iteration_steps: int | None = None,
        clip_rewards: RewardClip = None,
    ) -> None:
        self._set_up(policies.seed, offline_steps, share, iteration_steps)
        self.online = None if collector is None else Agents(collector, iteration_steps)
        self._online = self.online
        self._store, self._clip = policies.roster, clip_rewards
        self._use = collector is not None, self.offline_steps, share
        self._datasets = {name: (data, replaying.describe(data)) for name, data in datasets.items()}
        self._buffers: dict[str, tuple[Member, ReplayBuffer]] = {}
        self.recorded: list[int] = []
        """The serials of the members whose normalisers have seen their dataset."""
        self._mixtures(is_offline=collector is None or self.offline_steps > 0)

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        present = self._store.serials
        return {"policies": {n: about for n, (_, about) in self._datasets.items() if n in present}}

    def iterate(self, iteration: Iteration) -> None:
        left = self.steps if self.online is None else self.offline_steps - iteration.offline_steps
        mixtures = self._mixtures(is_offline=left > 0)
        for name, mixture in mixtures.items():
            if (serial := self._store.serials[name]) not in self.recorded:
                replaying.record_statistics(self._store.get(name), mixture.dataset)
                self.recorded.append(serial)
        if self.online is None or left > 0:
            data = {
                name: self._offline_data(
                    self._store.get(name), each.dataset, self._datasets[name][1]["sha256"], name
                )
                for name, each in mixtures.items()
            }
            iteration.learn_offline(data, min(left, self.steps))
        else:
            self._leave_offline()
            self.online.iterate(iteration, mixtures)

    def _mixtures(self, is_offline: bool) -> dict[str, Mixture]:
        """For each trained member that has a dataset. Its own buffer is yet to be put in."""
        store, share = self._store, 1.0 if is_offline else self.share
        fed = [name for name in store.trained if name in self._datasets]
        for name in store.trained:
            if name not in fed and (self.online is None or store.members[name].cls.needs_dataset):
                raise ValueError(
                    f"The policy {name!r} has no dataset, and nothing else to learn from. Give it "
                    "one in dataset={id: ...}, or leave it out of policies_to_train."
                )
        if is_offline and not fed:
            raise ValueError("No policy that has a dataset is among the policies_to_train.")
        return {name: Mixture(None, self._buffer(name), share) for name in fed}

    def _buffer(self, name: str) -> ReplayBuffer:
        """The dataset in the terms of the member that now has this id."""
        member = self._store.members[name]
        if name not in self._buffers or self._buffers[name][0] is not member:
            policy, (dataset, _) = self._store.get(name), self._datasets[name]
            try:
                check_use(member.cls, *self._use)
                data = fitted(dataset, policy.observation_space, policy.action_space)
                buffer = replaying.buffer_for(policy, data, self._clip)
            except ValueError as error:
                error.add_note(f"This is about the dataset of the policy {name!r}.")
                raise
            buffer.sample_with(self.rng)
            self._buffers[name] = member, buffer
        return self._buffers[name][1]
