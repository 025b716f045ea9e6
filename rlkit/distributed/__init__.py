"""Sampling in other processes, or on other machines. `num_workers=` in `rlkit.train` uses this."""

from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.workers import RolloutWorkers

__all__ = ["Fragment", "RolloutWorkers", "WorkerCollector"]
