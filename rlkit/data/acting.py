"""All that a collector needs from a policy. `BasePolicy` provides it."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from rlkit.spaces import Columns, ObservationCodec


class Repeating(Protocol):
    """A cheaper `decide`, which a policy may offer through a method `repeater(exploration_noise)`.

    It holds for one `collect` in which no hook runs, and so need not look for changes.
    """

    def act(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Own and env actions for plain observations, in arrays that the next call overwrites."""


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
        state: Any,
        previous: tuple[Columns, np.ndarray] | None,
        exploration_noise: bool,
    ) -> Decision:
        """Act in some envs.

        `previous` holds their last own actions and rewards, zero at an episode's start, and is
        None until there has been an action. A custom policy may change `state` in place.
        """

    def record_observations(self, obs: Columns) -> None:
        """See the `obs` of each stored transition once, random ones too, for a normaliser."""

    def map_action_inverse(self, act: Columns) -> Columns:
        """The policy's own actions for the given env actions."""
