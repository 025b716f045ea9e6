"""Where a run's data comes from: the part of an iteration that differs between kinds of run."""

from collections import deque
from typing import Any, ClassVar

from rlkit.checks import check_count
from rlkit.data.collect.protocol import Collecting
from rlkit.policy.families.population import Scores
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.stretch import Stretches

ITERATION_STEPS = 1000


class Source:
    """One iteration's worth of collecting and updating. Its attributes are saved with the run."""

    replays: ClassVar[bool] = False
    """Whether the collector's buffer is a replay buffer, which a checkpoint may leave out."""
    collector: Any
    """None for a source that does not collect."""
    data: dict[str, Any] | None = None
    """Plain values that identify a dataset which it reads, and which checkpoints leave out."""

    def iterate(self, iteration: Iteration) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define iterate(iteration).")

    def forget_buffer(self) -> None:
        """Called after loading a checkpoint that left the replay buffer out."""

    def close(self) -> None:
        self.collector.env.close()


class Rollouts(Source):
    """On-policy: collect `steps`, update once, and throw the data away."""

    def __init__(self, collector: Collecting, steps: int) -> None:
        self.collector = collector
        self.steps = check_count("The number of steps in a rollout", steps)
        if collector.buffer.maxsize < self.steps:
            raise ValueError(
                f"A rollout has {self.steps} steps, but the collector's buffer holds only "
                f"{collector.buffer.maxsize}. Use policy.make_buffer(num_envs)."
            )

    def iterate(self, iteration: Iteration) -> None:
        collector = self.collector
        if len(collector.buffer):  # left by the user or by an iteration that failed
            collector.reset_buffer(keep_statistics=True)
        iteration.collect(collector, self.steps)
        if iteration.has_data(collector.buffer):  # the env may have kept every step out of learning
            iteration.update(collector.buffer)
        collector.reset_buffer(keep_statistics=True)


class Generations(Source):
    """Search in weight space: each member of the population plays an episode; then one update."""

    def __init__(self, collector: Collecting) -> None:
        self.collector = collector
        if not isinstance(collector.buffer, Scores):
            name = type(collector.policy).__name__
            raise TypeError(f"{name} keeps only returns. Use policy.make_buffer(num_envs).")

    def iterate(self, iteration: Iteration) -> None:
        members, scores = iteration.policy.population.members, Scores(1)
        scores.add(members, iteration.play(self.collector, members))
        iteration.update(scores)


class Replay(Source):
    """Off-policy: warm up with random actions, then update once per `train_every` env steps.

    A vector env steps in multiples of its size, so the steps that have not yet earned an update
    are carried over, and the ratio holds for any number of envs.
    """

    replays = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_stretches",)

    def __init__(self, collector: Collecting, steps: int = ITERATION_STEPS) -> None:
        self.collector = collector
        self.steps = check_count("iteration_steps", steps)
        self.warmed = len(collector.buffer)
        self.unspent = 0
        self.has_learnt = False
        # (steps, the mean count of gradient steps while they were collected), per iteration.
        self.batches: deque[tuple[int, float]] = deque()
        self.batched_steps = 0
        self.batched_stamps = 0.0
        self._stretches = Stretches()

    def iterate(self, iteration: Iteration) -> None:
        collector, buffer, policy = self.collector, self.collector.buffer, iteration.policy
        collect, update = iteration.collect, iteration.update
        starts = check_count("learning_starts", getattr(policy, "learning_starts", 0), 0)
        every = check_count("train_every", getattr(policy, "train_every", 1))
        first_stamp = policy.gradient_steps
        left = self.steps
        if self.warmed < starts:
            # A policy that lost its buffer refills it itself: random data would unteach it.
            taken = collect(collector, min(left, starts - self.warmed), not self.has_learnt)
            left -= taken
            self.warmed += taken
            self.unspent = max(0, self.warmed - starts)
        filled, may_stretch = iteration.has_data(buffer), True
        while True:
            while self.unspent >= every:
                self.unspent -= every
                if filled or (filled := iteration.has_data(buffer)):
                    update(buffer)
                    self.has_learnt = True
            if left <= 0:
                break
            if may_stretch and filled and self.has_learnt:
                may_stretch = False
                if taken := self._stretches.run(iteration, collector, left, every, vars(self)):
                    left -= taken
                    break
            wanted = every - self.unspent
            taken = collect(collector, wanted if wanted < left else left)
            left -= taken
            self.unspent += taken
        stored = max(1, len(buffer) * iteration.learners)
        iteration.data_age = self._age(
            self.steps - left, stored, first_stamp, policy.gradient_steps
        )

    def forget_buffer(self) -> None:
        self.collector.buffer.reset()
        self.warmed = self.unspent = self.batched_steps = 0
        self.batched_stamps = 0.0
        self.batches.clear()

    def _age(self, steps: int, stored: int, first_stamp: int, now: int) -> float:
        """The mean number of gradient steps since the stored transitions were collected."""
        stamp = (first_stamp + now) / 2
        self.batches.append((steps, stamp))
        self.batched_steps += steps
        self.batched_stamps += steps * stamp
        while self.batched_steps - self.batches[0][0] >= stored:
            steps, stamp = self.batches.popleft()
            self.batched_steps -= steps
            self.batched_stamps -= steps * stamp
        return now - self.batched_stamps / self.batched_steps


def saved_parts(policy: object, source: Source, with_buffer: bool) -> dict[str, object]:
    """What a learner's checkpoint has at its top, so that each can be loaded by itself."""
    has_buffer = with_buffer and source.collector is not None
    return {"policy": policy} | ({"buffer": source.collector.buffer} if has_buffer else {})


def source_for(policy: Any, collector: Collecting | Source, iteration_steps: int | None) -> Source:
    """The source that suits what the policy declares, or `collector` if that is one already.

    Raises:
        ValueError: If the collector has another policy or no buffer, or `iteration_steps` is given
            where the policy or the source sets the length of an iteration.
    """
    if isinstance(collector, Source):
        _refuse(iteration_steps, ": a Source sets its own")
        return collector
    if not hasattr(collector, "collect"):
        raise TypeError(f"Trainer needs a Collector or a Source, not {type(collector).__name__}.")
    if collector.policy is not policy:
        raise ValueError("The collector acts with another policy than the one to be trained.")
    if collector.buffer is None:
        raise ValueError(
            "The collector has no buffer to learn from. Give it policy.make_buffer(num_envs)."
        )
    reason = f" on {type(policy).__name__}: its iteration is one"
    if policy.evolves:
        _refuse(iteration_steps, f"{reason} generation. Set population_size")
        return Generations(collector)
    if not policy.on_policy:
        return Replay(collector, ITERATION_STEPS if iteration_steps is None else iteration_steps)
    if (rollout_steps := getattr(policy, "rollout_steps", None)) is None:
        whole_buffer = collector.buffer.maxsize
        return Rollouts(collector, whole_buffer if iteration_steps is None else iteration_steps)
    _refuse(iteration_steps, f"{reason} rollout. Set rollout_steps")
    return Rollouts(collector, rollout_steps * collector.env_num)


def _refuse(iteration_steps: int | None, reason: str) -> None:
    if iteration_steps is not None:
        raise ValueError(f"iteration_steps has no effect{reason}.")
