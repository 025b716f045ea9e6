"""All that a collector needs from a policy and from a buffer."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from rlkit.capture.table import Table
from rlkit.env.step_buffer import Layout
from rlkit.spaces import Columns, ObservationCodec

Previous = tuple[Columns, np.ndarray] | None
"""The last own actions and rewards, zero at an episode's start; None until there is an action."""


class Sink(Protocol):
    """Takes transitions, and keeps those of each ring apart."""

    def write(self, rows: dict[str, Columns], ids: np.ndarray, /) -> object:
        """Append one row to each of the rings `ids`."""

    def cut(self, ids: np.ndarray, /) -> None:
        """Mark the newest transition of those rings as truncated, if its episode is open."""


class CollectorBuffer(Sink, Protocol):
    """A replay buffer, or anything else with a ring for each env.

    If it sets `keeps_unclipped_rewards`, only the policy's previous reward is clipped.
    """

    @property
    def buffer_num(self) -> int: ...
    @property
    def maxsize(self) -> int: ...
    def reset(self, keep_statistics: bool = False) -> None: ...


class BoundActing(Protocol):
    """A policy's acting step, joined to the arrays `obs` and `mask` of all envs.

    A policy may offer one by a method `bind_acting(arrays, exploration_noise, earlier)`, which
    returns the `earlier` one for those arrays if that still holds, or None if `decide` is needed.
    """

    env_act: Columns
    """The same arrays for as long as `decided` is the same."""
    decided: Layout
    """`act`, and the further columns of a `Decision`."""

    def act(self, state: Columns, previous: Previous) -> Columns:
        """Fill `env_act` and `decided`, and return the next state. The next call overwrites all."""

    @property
    def revision(self) -> int:
        """Changes when `env_act` and `decided` get other arrays."""

    def add_to(self, table: Table) -> None:
        """Rows that `act` on the state that `carry` returns. They stop if `revision` changes."""

    def carry(self, state: Columns) -> Columns:
        """Put `state` in the arrays in which those rows keep it, and return these."""

    def take_outputs(self) -> Columns:
        """Once those rows have stopped: do the rest of `act`."""


class Decision(NamedTuple):
    """A policy's answer for some envs. Nothing in it is changed afterwards by the policy."""

    act: Columns
    """The policy's own actions, which the buffer stores."""
    env_act: Columns
    state: Any
    """The recurrent state for the next step: None, an array, a tensor, a dict or a Batch."""
    columns: dict[str, Columns]
    """Further columns to store: `policy` outputs, and the `state` that was used to act."""


class Acting(Protocol):
    """A policy, as `BasePolicy` provides it, or an `ActingStep` in its place.

    It may name keys of `info` in `limited_costs`, which envs must then report at every step. If it
    also has `record_costs`, that gets the metrics of the episodes that go to a buffer.
    """

    action_space: spaces.Space

    @property
    def observation_codec(self) -> ObservationCodec | None:
        """What observations must fit; None where the policy takes anything."""

    @property
    def reads_previous(self) -> bool:
        """Whether `decide` wants `previous`, and learning the columns `prev_act` and `prev_rew`."""

    @property
    def records_observations(self) -> bool:
        """Whether to call `record_observations`. Read once per `collect`."""

    def decide(
        self,
        obs: Columns,
        info: dict[str, Columns],
        mask: np.ndarray | None,
        state: Columns,
        previous: Previous,
        exploration_noise: bool,
    ) -> Decision:
        """Act in some envs. A custom policy may change `state` in place."""

    def record_observations(self, obs: Columns) -> None:
        """See the `obs` of each stored transition once, random ones too, for a normaliser."""

    def map_action_inverse(self, act: Columns) -> Columns:
        """The policy's own actions for the given env actions."""
