"""Datasets: logged transitions, to read, to record, and to estimate a policy's return from.

``docs/datasets.md`` gives the formats and their limits.
"""

from rlkit.offline.dataset import Dataset
from rlkit.offline.estimating.api import estimate
from rlkit.offline.estimating.evaluation import Estimation
from rlkit.offline.estimating.results import Estimate, Estimates
from rlkit.offline.reading import read_dataset
from rlkit.offline.recording import record
from rlkit.offline.source import DatasetSource
from rlkit.offline.writing import write_dataset

__all__ = [
    "Dataset", "DatasetSource", "Estimate", "Estimates", "Estimation",
    "estimate", "read_dataset", "record", "write_dataset",
]  # fmt: skip
