"""Streams, each one agent's part in one episode, and the columns made from many of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.data.acting import Acting
from rlkit.data.collect.faults import mask_fault
from rlkit.data.collect.random_actions import codec_for
from rlkit.data.collect.rows import check_rows
from rlkit.env.agents import Event
from rlkit.env.rows import fault_error, split_actions, stack_infos
from rlkit.policy import BasePolicy
from rlkit.spaces import (
    Columns,
    Fault,
    ObservationCodec,
    ObservationError,
    Padder,
    join_rows,
    leaves,
    put_rows,
    stack,
    take,
    zero_rows,
)
from rlkit.spaces.padded import Widths


@dataclass(eq=False, slots=True)
class Stream:
    """Between acting and its next event, `move` holds the first half of a transition."""

    env: int
    agent: int
    ring: int
    policy_id: str
    obs: Any = None
    info: Any = None
    mask: np.ndarray | None = None
    global_state: Any = None
    state: Any = None
    previous: tuple[Any, float] | None = None
    move: tuple[dict[str, Columns], int] | None = None
    """The columns of the batch in which it acted, and its row there."""
    steps: int = 0


class StreamError(Exception):
    """A fault in the event of one stream, which the collector puts into words."""

    def __init__(self, stream: Stream, fault: Fault) -> None:
        super().__init__(fault.message)
        self.stream, self.fault = stream, fault

    def explained(self, agent: object, step: int) -> ValueError:
        when = f" for {agent!r} at step {step} of its episode"
        return fault_error(self.fault, self.stream.env, when)


class Batcher:
    """Makes columns of the streams that one policy plays: to act on, and from the env's answers."""

    def __init__(
        self, policy: BasePolicy, spaces: Sequence[Space], with_state: bool, with_previous: bool
    ) -> None:
        self.observation_space, self.action_space = spaces
        self.observations: ObservationCodec | None = policy.observation_codec
        self.actions = codec_for(self.action_space, policy.mask_key)
        state_space = getattr(policy, "state_space", None) if with_state else None
        self.states = None if state_space is None else ObservationCodec(state_space)
        self._widths: Widths = {}
        self._padder = Padder.if_needed(self.observations, spaces[0], spaces[1], policy.mask_key)
        self.keeps_previous = policy.reads_previous or with_previous
        self._latest: tuple[Sequence[Stream], dict[str, Columns]] = (), {}

    def pad_to(self, widths: Widths) -> None:
        """Pad sets, graphs and texts to these widths, and keep them up to date."""
        self._widths = widths
        if self._padder is not None:
            self._padder.widths = widths

    def act(
        self, policy: Acting, streams: list[Stream], noisy: bool, random: np.random.Generator | None
    ) -> list[Any]:
        """The env actions of these streams, from one forward pass or drawn at `random`."""
        advanced, seen = self._latest
        if streams == advanced:  # as in most steps, so their columns are at hand
            obs, info, mask = seen["obs_next"], seen["info"], seen.get("mask_next")
        else:
            obs = stack([stream.obs for stream in streams], self.observation_space)
            info, mask = _stacked([stream.info for stream in streams]), _masks(streams)
            obs, info = (obs, info) if self._padder is None else self._padder(obs, info)
        previous = _previous(streams) if self.keeps_previous else None
        if random is None:
            info = {**info, "env_id": np.array([stream.env for stream in streams])}
            memory = _joined_state(streams), previous if policy.reads_previous else None
            act, env_act, state, columns = policy.decide(obs, info, mask, *memory, noisy)
        elif self.actions is None:
            raise TypeError(f"Random actions cannot be drawn from {self.action_space}.")
        else:
            env_act = self.actions.sample(random, len(streams), mask)
            act, state, columns = policy.map_action_inverse(env_act), None, {}
        rows = {"obs": obs, "act": act, **columns}
        if mask is not None:
            rows["mask"] = mask
        if self.states is not None:
            rows["global_state"] = self._global(self.states, [s.global_state for s in streams])
        if self.keeps_previous:
            nothing = zero_rows(act, slice(None)), np.zeros(len(streams))
            rows["prev_act"], rows["prev_rew"] = previous or nothing
        if state is not None:
            check_rows(state, len(streams))
        for row, stream in enumerate(streams):
            stream.move = rows, row
            stream.state = None if state is None else take(state, np.array([row]))
        return split_actions(env_act, self.action_space)

    def read(self, events: dict[Stream, Event]) -> dict[str, Columns]:
        """The second halves of transitions, checked: what those events say, as columns."""
        streams, fields = list(events), zip(*events.values(), strict=True)
        _, observed, rewards, terminated, truncated, infos, states = fields
        obs, info = stack(observed, self.observation_space), _stacked(infos)
        try:
            obs, info = (obs, info) if self._padder is None else self._padder(obs, info)
            states = states if self.states is None else self._global(self.states, states)
        except ObservationError as error:
            raise StreamError(streams[error.fault.row], error.fault) from None
        if self.observations is not None and (fault := self.observations.find_fault(obs)):
            raise StreamError(streams[fault.row], fault)
        rows = {
            "obs_next": obs,
            "rew": np.array(rewards),
            "terminated": np.array(terminated),
            "truncated": np.array(truncated),
            "info": info,
        }
        if self.states is not None:
            rows["global_state_next"] = states
            if fault := self.states.find_fault(rows["global_state_next"]):
                message = f"a global state with {fault.message}"
                raise StreamError(streams[fault.row], fault._replace(message=message))
        if self.actions is not None:
            mask = self.actions.find_mask(obs, info)
            if mask is None and (earlier := _masks(streams)) is not None:
                mask = np.ones_like(earlier)
            elif mask is None and (info or type(obs) is dict):
                self.actions.masks.check_optional()
            if mask is not None:
                mask = mask.copy()
                while (row := self.actions.find_blocked(mask)) is not None:
                    if not (terminated[row] or truncated[row]):
                        raise StreamError(streams[row], mask_fault(row))
                    # An agent that is not on turn is shown no legal move, but may have a future.
                    mask[row] = True
                rows["mask_next"] = mask
        return rows

    def _global(self, codec: ObservationCodec, states: Sequence[Any]) -> Columns:
        return codec.pad(stack(states, codec.space), self._widths)

    def advance(self, events: dict[Stream, Event], seen: dict[str, Columns]) -> None:
        """Move the streams on to these events, of which `read` has made `seen`."""
        mask, self._latest = seen.get("mask_next"), (list(events), seen)
        for row, (stream, event) in enumerate(events.items()):
            if stream.move is not None:
                if self.keeps_previous:
                    batch, position = stream.move
                    stream.previous = take(batch["act"], position), float(seen["rew"][row])
                stream.move = None
                stream.steps += 1
            stream.obs, stream.info, stream.global_state = event[1], event[5], event[6]
            stream.mask = None if mask is None else mask[row]


def transitions(
    streams: Sequence[Stream], seen: dict[str, Columns]
) -> Iterator[tuple[list[Stream], dict[str, Columns]]]:
    """Join open moves to their outcomes in `seen`, for each batch in which streams have acted."""
    batches: dict[int, tuple[dict[str, Columns], list[int], list[int]]] = {}
    for row, stream in enumerate(streams):
        if stream.move is not None:
            batch, position = stream.move
            _, positions, own = batches.setdefault(id(batch), (batch, [], []))
            positions.append(position)
            own.append(row)
    for batch, positions, own in batches.values():
        moved = [streams[row] for row in own]
        rows = _some(batch, positions) | _some(seen, own)
        rows["info"] = {**rows["info"], "env_id": np.array([stream.env for stream in moved])}
        if ("mask" in rows) != ("mask_next" in rows):
            anything = np.ones_like(rows.get("mask", rows.get("mask_next")))
            rows = {"mask": anything, "mask_next": anything, **rows}
        yield moved, rows


def _some(columns: dict[str, Columns], rows: list[int]) -> dict[str, Columns]:
    first = next(leaves(columns))
    return columns if rows == [*range(len(first))] else take(columns, np.array(rows))


def _stacked(infos: Sequence[dict[str, Any] | None]) -> dict[str, Columns]:
    return stack_infos([each or {} for each in infos]) if any(infos) else {}


def _masks(streams: Sequence[Stream]) -> np.ndarray | None:
    given = [stream.mask for stream in streams if stream.mask is not None]
    if len(given) == len(streams):
        return np.array(given)
    if not given:
        return None
    anything = np.ones_like(given[0])
    return np.array([anything if stream.mask is None else stream.mask for stream in streams])


def _previous(streams: Sequence[Stream]) -> tuple[Columns, np.ndarray] | None:
    """The streams' last actions and rewards, which are zero for those that have not yet acted."""
    if not (known := next((stream.previous for stream in streams if stream.previous), None)):
        return None
    no_action = take(zero_rows(stack([known[0]]), slice(None)), 0)
    acts, rewards = zip(*[s.previous or (no_action, 0.0) for s in streams], strict=True)
    return stack(acts), np.array(rewards)


def _joined_state(streams: Sequence[Stream]) -> Any:
    """The streams' recurrent states, which are zero for those that have not yet acted."""
    known = [row for row, stream in enumerate(streams) if stream.state is not None]
    if not known:
        return None
    states = [streams[row].state for row in known]
    if type(states[0]) is dict and all(type(part) is np.ndarray for part in states[0].values()):
        return put_rows(None, np.array(known), join_rows(states), len(streams))
    joined = None
    for row, state in zip(known, states, strict=True):
        joined = put_rows(joined, np.array([row]), state, len(streams))
    return joined
