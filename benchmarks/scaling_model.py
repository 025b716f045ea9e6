"""Estimates the throughput of many cores from the costs of one. docs/workers.md explains it.

All times are in seconds. benchmarks/workers.py measures them.
"""

from dataclasses import dataclass
from typing import NamedTuple

MOST_CORES = 4096
SATURATED = 0.8
"""A run is saturated at this share of what it would reach on `MOST_CORES`."""
AS_GOOD = 0.99
"""Of the splits that reach this share of the best throughput, the smallest is chosen."""


@dataclass(frozen=True)
class Workload:
    steps: int
    """Env steps in a fragment."""
    sampling: float
    """To sample a fragment."""
    intake: float
    """For a learner to send the weights for one fragment, and to store it."""
    shared: float
    """The part of learning from a fragment that the learners share out."""
    fixed: float
    """The part of an update that each learner does in full."""
    updates: float | None
    """For each fragment. None if one update takes a fragment of every sampler as its batch."""
    reductions: int
    """In an update."""
    reduced_bytes: int
    """Of those together."""
    background: bool


class Network(NamedTuple):
    """What a reduction between two learners takes."""

    latency: float
    per_byte: float


class Split(NamedTuple):
    learners: int
    workers: int
    """With none, the learners step the envs themselves."""
    steps_per_second: float
    limit: str
    """The largest part of a fragment's time."""

    @property
    def cores(self) -> int:
        return self.learners + self.workers


def estimate(
    work: Workload, network: Network, learners: int, workers: int, batch_grows: bool = False
) -> Split:
    """With `batch_grows`, each learner takes a whole batch, so there are fewer updates."""
    samplers = workers or learners
    updates = 1 / samplers
    if work.updates is not None:
        updates = work.updates / (learners if batch_grows else 1)
    # A ring takes 2 (L - 1) hops with 1 / L of the bytes each. Two learners make 2 with half.
    hops = work.reductions * network.latency * (learners - 1)
    carrying = work.reduced_bytes * network.per_byte * 2 * (learners - 1) / learners
    learning = {
        "intake": work.intake / learners if workers else 0.0,
        "arithmetic": work.shared / learners,
        "fixed cost": updates * work.fixed,
        "reductions": updates * (hops + carrying),
    }
    sampling, busy = work.sampling / samplers, sum(learning.values())
    limit = max(learning, key=learning.__getitem__)
    if work.background and workers:
        seconds, is_sampling = max(sampling, busy), sampling > busy
    else:
        seconds, is_sampling = sampling + busy, sampling > learning[limit]
    return Split(learners, workers, work.steps / seconds, "sampling" if is_sampling else limit)


def best_split(work: Workload, network: Network, cores: int, batch_grows: bool = False) -> Split:
    splits = _splits(work, network, cores, batch_grows)
    return _smallest(splits, AS_GOOD * max(split.steps_per_second for split in splits))


def saturation(work: Workload, network: Network) -> tuple[int, str] | None:
    """The cores that saturate it and what holds it back then, or None if it is still growing."""
    splits = _splits(work, network, MOST_CORES, False)
    fastest = max(splits, key=lambda split: (split.steps_per_second, split.workers))
    cores = _smallest(splits, SATURATED * fastest.steps_per_second).cores
    return (cores, fastest.limit) if cores <= MOST_CORES // 2 else None


def _splits(work: Workload, network: Network, cores: int, batch_grows: bool) -> list[Split]:
    """Each process has a core to itself, and each learner equally many workers."""
    return [
        estimate(work, network, learners, learners * each, batch_grows)
        for learners in range(1, cores + 1)
        for each in range(cores // learners)
    ]


def _smallest(splits: list[Split], rate: float) -> Split:
    good = (split for split in splits if split.steps_per_second >= rate)
    return min(good, key=lambda split: (split.cores, -split.steps_per_second))
