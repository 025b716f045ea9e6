"""`read_dataset`."""

from pathlib import Path
from typing import Any

from rlkit.offline.dataset import Dataset, check_spaces
from rlkit.offline.formats import native
from rlkit.offline.log import Log, Options, at


def read_dataset(
    source: Any, *, observation_space: Any = None, action_space: Any = None
) -> Dataset:
    """Read one file or a list of them."""
    log = Log(Options(*check_spaces(observation_space, action_space)))
    for path in source if isinstance(source, list | tuple) else [source]:
        with at(str(path)):
            native.read(Path(path), log)
    return Dataset._from_log(log)
