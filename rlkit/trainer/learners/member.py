"""What every learner does in an iteration, so that all take the same steps and stay alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.capture import across
from rlkit.capture.exchanges import among
from rlkit.data import CollectStats
from rlkit.distributed.collector import WorkerCollector, WorkersResult
from rlkit.distributed.group import Group
from rlkit.distributed.shipping import TrainerCall
from rlkit.errors import LearnerError
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import has_users_code
from rlkit.trainer.learners.shared_state import Name, SharedState, digests, dotted, is_near
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.base import Source

_OF_TOTALS = ("iterations", "env_steps", "agent_steps", "offline_steps")
_OF_SOURCES = ("warmed", "unspent", "has_learnt", "has_statistics")


class Parts(NamedTuple):
    """Those of a run that each learner has its own of."""

    policy: BasePolicy
    source: Source
    scheduler: Scheduler
    totals: Totals


class Hooked(NamedTuple):
    """Where the user's callbacks may change things in the middle of an iteration."""

    in_collect: bool
    after_update: bool


class Report(NamedTuple):
    """What one learner has done in an iteration."""

    samples: list[CollectStats]
    losses: list[Mapping[str, float]]
    workers: WorkersResult | None


class Member:
    """All learners call each public method at the same time."""

    def __init__(self, group: Group, parts: Parts, hooked: Hooked) -> None:
        self.group, self.count, self._hooked = group, group.count, hooked
        self._policy, self._source, self._scheduler, self._totals = parts
        counters = {
            "the run": (parts.totals, _OF_TOTALS),
            "the source": (parts.source, _OF_SOURCES),
        }
        counters["its online part"] = getattr(parts.source, "online", None), _OF_SOURCES
        self._state = SharedState(parts.policy, counters)
        group.checks_order = has_users_code(type(parts.policy)) or any(hooked)
        self._learner = object()
        """The policy's, as last agreed on."""

    # What an `Iteration` calls

    def share(self, n_step: int) -> int:
        """Of so many steps of the run. A rollout is of this learner's own envs already."""
        return n_step if self._policy.on_policy else -(-n_step // self.count)

    def collected(self, steps: int) -> int:
        """The steps of all learners, after each has taken its own."""
        if self._hooked.in_collect:
            self.agree(only_settings=True)
        return self._total(steps)

    def all_hold(self, condition: bool) -> bool:
        return self._total(int(condition)) == self.count

    def learn(self, update: Callable[[Any], Any], buffer: object) -> Any:
        with among(self.group), self._policy.learner.steps.shared():
            return update(buffer)

    # Staying alike

    def agree(self, only_settings: bool = False) -> None:
        """Give all learners whatever has been changed in the first one."""
        group, state, policy = self.group, self._state, self._policy
        values = state.read_settings() if only_settings else state.read()
        own = digests(values), only_settings or state.layout(), policy._learner is self._learner
        answers = group.gather((*own, self._take_calls()))
        seen, layouts, have_old_steps, calls = zip(*answers, strict=True)
        self._exchange_changes([call for each in calls for call in each], only_settings)
        names = [name for name, first in seen[0].items() if any(x.get(name) != first for x in seen)]
        if has_new_networks := len(set(layouts)) > 1:
            networks = group.broadcast(None if group.rank else state.pack_networks())
            if group.rank:
                state.replace_networks(networks)
        if names:
            changed = self._of_first(values, names)
            has_tensors = any(isinstance(value, Tensor) for value in changed.values())
            extra = group.broadcast(state.extra_states() if has_tensors else {})
            if group.rank:
                state.write(changed)
                state.write_extra_states(extra)
        # The first call of a step must be the first for all.
        if has_new_networks or not all(have_old_steps) or ("", "gradient_steps") in names:
            policy._learner = None
        self._learner = policy.learner

    def check(self) -> None:
        """After updates, see that all still have the same policy.

        Raises:
            LearnerError: They differ by more than rounding.
        """
        self._average_batch_norms()
        values = self._state.read()
        seen = self.group.gather(digests(values))
        names = [n for n, first in seen[0].items() if any(x.get(n, first) != first for x in seen)]
        if not names:
            return
        of_first = self._of_first(values, names)
        far = [n for n in names if not is_near(of_first[n], values.get(n, of_first[n]))]
        if drifted := [*dict.fromkeys(dotted(n) for each in self.group.gather(far) for n in each)]:
            raise LearnerError(
                f"The learners no longer agree on {', '.join(drifted[:5])}"
                f"{' and more' * (len(drifted) > 5)} of {type(self._policy).__name__}, so each has "
                "changed that by its own data. Take gradients with rlkit's optimisers, and a "
                "running statistic with rlkit.capture.across, as in across.mean(x.mean()). Name "
                "what may differ in the `per_learner` of its class. Change weights from a callback "
                "only in on_update_end or later hooks."
            )
        if self.group.rank:
            self._state.write(of_first)

    def _iterate(self, iteration: Iteration) -> list[Report]:
        """The first learner gets the report of each other one."""
        iteration.peers = self
        self._source.iterate(iteration)
        self.check()
        report, collector = None, self._source.collector
        if self.group.rank:
            workers = collector.report_workers() if isinstance(collector, WorkerCollector) else None
            report = Report(iteration.samples, iteration.losses, workers)
        return [each for each in self.group.gather(report, only_to_first=True) if each]

    def _take_calls(self) -> list[TrainerCall]:
        """Those that this learner's hooks have made of the trainer."""
        return []

    def _exchange_changes(self, calls: list[TrainerCall], has_collected: bool) -> None:
        """The first makes these calls, and sends changes to schedules, envs and callbacks."""
        raise NotImplementedError

    def _total(self, number: int) -> int:
        cell = np.array(number)
        self.group.reduce(torch.from_numpy(cell), "sum")
        return cell.item()

    def _of_first(self, values: Mapping[Name, Any], names: list[Name]) -> dict[Name, Any]:
        chosen = {} if self.group.rank else {name: values[name] for name in names}
        on_cpu = {n: x.detach().cpu() if isinstance(x, Tensor) else x for n, x in chosen.items()}
        return self.group.broadcast(on_cpu)

    @torch.no_grad()
    def _average_batch_norms(self) -> None:
        """PyTorch's layers normalise each learner's part of a batch by itself."""
        layers = [x for x in self._policy.modules() if getattr(x, "track_running_stats", False)]
        buffers = [x for layer in layers for x in layer.buffers(False) if x.is_floating_point()]
        if buffers:
            with among(self.group):
                means = across.mean(torch.cat([x.reshape(-1) for x in buffers]).double())
            for buffer, mean in zip(
                buffers, means.split([x.numel() for x in buffers]), strict=True
            ):
                buffer.copy_(mean.view_as(buffer))
