"""Datasets: logged transitions, read into a replay buffer or recorded from a policy.

``docs/datasets.md`` gives the formats and their limits.
"""

from rlkit.offline.dataset import Dataset
from rlkit.offline.reading import read_dataset
from rlkit.offline.recording import record
from rlkit.offline.source import DatasetSource
from rlkit.offline.writing import write_dataset

__all__ = ["Dataset", "DatasetSource", "read_dataset", "record", "write_dataset"]
