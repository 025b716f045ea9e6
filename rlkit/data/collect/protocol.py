"""All that a trainer needs of a collector."""

from typing import Any, Protocol

from rlkit.data.collect.inputs import Inputs
from rlkit.data.collect.stats import CollectStats


class Collecting(Protocol):
    """A `Collector`, which documents these members, or one for many agents or for workers."""

    policy: Any
    buffer: Any
    hooks: Any
    is_resizing: bool

    @property
    def env(self) -> Any: ...
    @property
    def env_num(self) -> int: ...
    @property
    def inputs(self) -> Inputs: ...
    def collect(
        self, n_step: int | None = None, n_episode: int | None = None, random: bool = False
    ) -> CollectStats: ...
    def reset_buffer(self, keep_statistics: bool = False) -> None: ...
    def buffer_size_for(self, n_step: int) -> int: ...
