"""`write_dataset`."""

from pathlib import Path
from typing import Any

from rlkit.offline.dataset import Dataset
from rlkit.offline.formats import native
from rlkit.offline.log import SPACES


def write_dataset(
    dataset: Dataset, path: Any, *, format: str | None = None, overwrite: bool = False
) -> None:
    """Write a dataset. What is at `path` is replaced only with `overwrite`."""
    prepare(path, format, overwrite)
    native.write(Path(path), dataset._columns(), {name: getattr(dataset, name) for name in SPACES})


def prepare(path: Any, format: str | None, overwrite: bool, *spaces: Any) -> None:
    if format not in (None, "rlkit"):
        raise ValueError(f"There is no format {format!r}.")
    if Path(path).exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
