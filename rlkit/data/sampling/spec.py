"""What a `Sampler` is asked for: the kind of batch, the networks' inputs, and the source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from rlkit.checks import check_count, check_number, check_optional_count
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, take


@dataclass(frozen=True)
class Transitions:
    """Independent steps, whose target is `rew + discount * value(next)`.

    Args:
        size: Rows in a batch.
        gamma: The discount of one step.
        n_step: The most rewards that `rew` sums. None leaves out `rew`, `discount` and `next`.
    """

    size: int
    gamma: float = 0.99
    n_step: int | None = 1

    def __post_init__(self) -> None:
        _check_steps(self)


@dataclass(frozen=True)
class Sequences:
    """Consecutive steps of one episode each, as `length * size` rows, time first.

    Args:
        size: Sequences in a batch.
        length: Steps in a sequence. It may exceed the episodes' length.
        gamma: As for `Transitions`.
        n_step: As for `Transitions`.
        burn_in: Earlier steps that memory runs over first, without gradients.
        centered: Put each drawn step in the middle of its sequence, not at its start, and weigh
            the rows so that all stored steps count the same.
    """

    size: int
    length: int
    gamma: float = 0.99
    n_step: int | None = 1
    burn_in: int = 0
    centered: bool = False

    def __post_init__(self) -> None:
        _check_steps(self)
        vars(self)["length"] = check_count("length", self.length)
        vars(self)["burn_in"] = check_count("burn_in", self.burn_in, 0)


@dataclass(frozen=True)
class Rollout:
    """Every stored step once, oldest first and env by env."""

    size: ClassVar[int] = 0


@dataclass(frozen=True)
class AllColumns:
    """What `buffer.sample(size)` gives: every stored column. A `size` of 0 is all rows."""

    size: int


Spec = Transitions | Sequences | Rollout | AllColumns


def _check_steps(spec: Transitions | Sequences) -> None:
    vars(spec).update(
        size=check_count("size", spec.size),
        gamma=check_number("gamma", spec.gamma, 0, 1),
        n_step=check_optional_count("n_step", spec.n_step),
    )


@dataclass(frozen=True)
class Inputs:
    """What networks read at each step. By default that is the observation and any stored mask.

    Args:
        observations: Keeps only the parts of an observation that its space declares.
        actions: Finds masks that are stored only inside observations.
        frame_stack: Frames that the networks see at once.
        previous_action: Add `prev_act` and `prev_rew`.
        previous_reward: Likewise.
        global_state: Add `global_state`, for a central critic.
        state: The shape and dtype of each part of the recurrent state. Replay reads "memory".
        reach: For a transformer, the earlier steps that replay runs it over. It stores no state.
        costs: Keys of `info` for the column `cost`, `[row, key]`, which is summed as `rew` is.
    """

    observations: ObservationCodec | None = None
    actions: ActionCodec | None = None
    frame_stack: int = 1
    previous_action: bool = False
    previous_reward: bool = False
    global_state: bool = False
    state: Mapping[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)
    reach: int = 0
    costs: tuple[str, ...] = ()

    @property
    def has_memory(self) -> bool:
        return "memory" in self.state or self.reach > 0

    def declared(self, obs: Columns) -> Columns:
        """The parts of `obs` that its space declares. An env may add keys of any kind."""
        return obs if self.observations is None else self.observations.declared(obs)

    def frames(self, buffer: ReplayBuffer, slots: np.ndarray) -> Columns:
        """The env's own observations in those slots, also where the buffer stacks frames."""
        return _newest(buffer, self.declared(buffer.gather(slots, "obs")))

    def next_frames(self, buffer: ReplayBuffer, slots: np.ndarray) -> Columns:
        """Like `frames`, one step later."""
        return _newest(buffer, self.declared(buffer.gather_next_obs(slots)))


def _newest(buffer: ReplayBuffer, obs: Columns) -> Columns:
    # With save_only_last_obs, a stack is the env's own observation.
    is_stacked = buffer.stack_num > 1 and not buffer.save_only_last_obs
    return take(obs, np.s_[:, -1]) if is_stacked else obs


class Mixture(NamedTuple):
    """A run's own buffer and a dataset, as one source of batches."""

    own: ReplayBuffer | None
    """The collector's buffer; None while the run is offline."""
    dataset: ReplayBuffer
    """A buffer of the dataset, with the policy's own actions."""
    share: float
    """The part of each batch that comes from the dataset."""
