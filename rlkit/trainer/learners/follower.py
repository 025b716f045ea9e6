"""A learner other than the first. It has no Trainer, and does what the `Leader` orders."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from rlkit import checkpoint
from rlkit.distributed import WorkerCollector, user_state
from rlkit.distributed.collector import Handover
from rlkit.distributed.group import FOR_EVER, Group
from rlkit.distributed.shipping import TrainerCall, TrainerStandIn
from rlkit.distributed.weights import named_policies
from rlkit.env.successors import take_over
from rlkit.errors import InexactResumeWarning
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import seeded_globals
from rlkit.seeding import derive_seed, reseed
from rlkit.trainer.callbacks import Callback, Hooks
from rlkit.trainer.envs import assign_attribute
from rlkit.trainer.learners.callback_copies import CallbackCopies
from rlkit.trainer.learners.member import Hooked, Member, Parts
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.resizing import keeping_room
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.base import Source, saved_parts
from rlkit.trainer.warmup import iteration_for

SourceMaker = Callable[[Group, BasePolicy], AbstractContextManager[Source]]
"""Builds one learner's envs, collector and buffer for its copy of the policy, and closes them."""


class Brief(NamedTuple):
    """All that a follower is made from."""

    make_source: SourceMaker
    policy: BasePolicy
    callbacks: Sequence[Callback]
    """Those that have hooks for a collector."""
    hooked: Hooked
    warmup_steps: int


def follow(brief: Brief, group: Group) -> None:
    """The job of a learner's process."""
    with brief.make_source(group, brief.policy) as source:
        follower = Follower(group, source, brief)
        group.gather(source.data)
        while order := group.broadcast(timeout=FOR_EVER):
            follower.agree()
            getattr(follower, order[0])(*order[1:])


class Follower(Member):
    """Its public methods are the orders. As in a worker, hooks get a stand-in for the trainer."""

    def __init__(self, group: Group, source: Source, brief: Brief) -> None:
        policy, collector = brief.policy, source.collector
        parts = Parts(policy, source, Scheduler(policy, {}, None), Totals())
        super().__init__(group, parts, brief.hooked)
        self._warmup_steps, self._trainer = brief.warmup_steps, TrainerStandIn()
        self._trainer.policy = policy
        self._callback_states = CallbackCopies(brief.callbacks)
        if collector is not None and brief.callbacks:
            collector.hooks = Hooks(brief.callbacks, self._trainer).after(collector.hooks)
        self._draw_own_numbers()

    def iterate(self) -> None:
        policy, totals = self._policy, self._totals
        on_update = [self._after_update] * self._hooked.after_update
        iteration = iteration_for(policy, totals, self._scheduler, on_update, self._warmup_steps)
        self._trainer.env_steps = totals.env_steps
        with seeded_globals(policy.seed, "iteration", totals.iterations, self.group.rank):
            self._iterate(iteration)

    def collected(self, steps: int) -> int:
        steps = super().collected(steps)
        self._trainer.env_steps += steps
        return steps

    def save(self, with_buffer: bool) -> None:
        meta = {"callbacks": self._callback_states.read()}
        self.group.gather(checkpoint.save(self._tree(with_buffer), meta=meta), only_to_first=True)

    def restore(self, has_buffer: bool, with_callbacks: bool) -> None:
        """Go on from what this learner saved."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InexactResumeWarning)
            with keeping_room(self._source), checkpoint.read(self._own_delivery()) as saved:
                saved.restore(self._tree(has_buffer))
                if with_callbacks:
                    self._callback_states.write(saved.meta["callbacks"])
        if not has_buffer:
            self._source.forget_buffer()
        self.group.gather([(each.category, str(each.message)) for each in caught])

    def inherit(self, handover: Handover | None, has_buffer: bool) -> None:
        """Go on from a run that had other learners or envs, with no open episode."""
        seed, collector = self._draw_own_numbers(), self._source.collector
        if handover is not None and isinstance(collector, WorkerCollector):
            collector.inherit(handover)
        elif handover is not None:
            take_over(collector.env, handover.envs, seed, renew=True)
            handover.restart(collector)
        if has_buffer:
            store, slots, priorities = self._own_delivery()
            with checkpoint.read(store) as saved:
                collector.buffer.adopt(saved.build(), slots, priorities)
        elif collector is not None:
            collector.reset_buffer()

    def _tree(self, with_buffer: bool) -> dict[str, object]:
        return saved_parts(self._policy, self._source, with_buffer) | {"source": self._source}

    def _own_delivery(self) -> Any:
        """The first learner sends each one's in turn, and each keeps only its own."""
        own = None
        for rank in range(1, self.count):
            delivery = self.group.broadcast()
            own = delivery if rank == self.group.rank else own
        return own

    def _draw_own_numbers(self) -> int:
        """Copies of the first learner's generators would repeat its draws."""
        policy, source = self._policy, self._source
        seed = derive_seed(policy.seed, "learner", self.group.rank, self._totals.iterations)
        generators = [getattr(source, "rng", None)]
        generators.append(getattr(getattr(source.collector, "buffer", None), "_rng", None))
        for each in named_policies(policy).values():
            generators += each.rng, each.acting_noise, each.learning_noise
        for number, generator in enumerate(filter(None, generators)):
            reseed(generator, derive_seed(seed, "generator", number))
        user_state.seed_generators(policy, "", seed, 0)
        return seed

    def _after_update(self, losses: Mapping[str, float]) -> None:
        self.check()
        self.group.gather(losses, only_to_first=True)
        self.agree()

    def _take_calls(self) -> list[TrainerCall]:
        return self._trainer.take_calls()

    def _exchange_changes(self, calls: list[TrainerCall], has_collected: bool) -> None:
        assignments, schedules, of_callbacks = self.group.broadcast()
        if of_callbacks:
            self._callback_states.apply(of_callbacks)
        for name, value in assignments:
            assign_attribute(self._source.collector.env, name, value)
        if schedules is not None:
            scheduler = self._scheduler
            scheduler.schedules, scheduler.values, span = schedules.open([self._trainer])
            scheduler.set_span(span)
