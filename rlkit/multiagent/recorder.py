"""The way from agents' transitions to their policies' buffers, through the trajectory hook."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from rlkit.data.batch.core import wrap
from rlkit.data.collect.hooks import Hooks
from rlkit.data.collect.recorder import write_enabled
from rlkit.multiagent.games import Game
from rlkit.multiagent.store import PolicyStore
from rlkit.multiagent.streams import Stream
from rlkit.spaces import Columns, join_rows, take, tree_map


class Destination(Protocol):
    """`PolicyBuffers`, or what a worker sends to them."""

    def write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None: ...
    def cut(self, policy_id: str, rings: np.ndarray) -> None: ...


class _PolicySink:
    def __init__(self, buffers: Destination, policy_id: str) -> None:
        self.write, self.cut = partial(buffers.write, policy_id), partial(buffers.cut, policy_id)


class Recorder:
    def __init__(self, agents: Sequence[Hashable], store: PolicyStore) -> None:
        self.agents, self.store = agents, store
        self.hooks = Hooks(None)
        self.buffer: Destination | None = None
        self.learns = True
        """False in an evaluation."""

    def wants(self, policy_id: str) -> bool:
        return self.hooks.on_trajectory is not None or self._stores(policy_id)

    def record(self, streams: list[Stream], games: list[Game], rows: dict[str, Columns]) -> None:
        """One row for each of the streams, which are all one policy's."""
        if self.hooks.on_trajectory is None:
            self._write(streams[0].policy_id, rows, np.array([stream.ring for stream in streams]))
            return
        for row, (stream, game) in enumerate(zip(streams, games, strict=True)):
            game.held.setdefault(stream.agent, []).append(take(rows, slice(row, row + 1)))

    def release(self, game: Game) -> None:
        """Pass the held rows of an episode through `on_trajectory`, and write them."""
        if not game.held:
            return
        held, game.held, episode = game.held, {}, game.episode
        joined = {number: join_rows(held[number]) for number in sorted(held)}
        edited = dict(joined)
        if self.hooks.on_trajectory is not None:
            episode.trajectories = {
                self.agents[number]: wrap(
                    {**tree_map(np.copy, rows), "done": rows["terminated"] | rows["truncated"]}
                )
                for number, rows in joined.items()
            }
            for number, rows in joined.items():
                episode.agent = self.agents[number]
                edited[number] = self.hooks.edit(episode, rows)
            episode.agent, episode.trajectories = None, {}
        for number, rows in edited.items():
            ring = np.array([episode.env_id * len(self.agents) + number])
            for row in range(len(rows["rew"])):
                self._write(episode.policies[self.agents[number]], take(rows, [row]), ring)

    def cut(self, game: Game) -> None:
        """End the stored streams of an episode as truncated, where they are open."""
        self.release(game)
        # Not only those that are in it: after a fault, the last row of one that left is missing.
        for number, agent in enumerate(self.agents):
            if agent in game.episode.returns:
                ring = game.episode.env_id * len(self.agents) + number
                self._cut(game.episode.policies[agent], np.array([ring]))

    def follow(self, games: Iterable[Game]) -> None:
        """A policy that was frozen misses steps, so what it has stored must not run on."""
        for game in games:
            for stream in game.streams.values():
                if not self._stores(stream.policy_id):
                    self._cut(stream.policy_id, np.array([stream.ring]))

    def _stores(self, policy_id: str) -> bool:
        return self.buffer is not None and policy_id in self.store.trained

    def _cut(self, policy_id: str, rings: np.ndarray) -> None:
        if self.buffer is not None:
            self.buffer.cut(policy_id, rings)

    def _write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None:
        if self.buffer is None or policy_id not in self.store.trained:
            return
        written = write_enabled(_PolicySink(self.buffer, policy_id), rows, rings)
        if written and self.learns and (policy := self.store.get(policy_id)).records_observations:
            policy.record_observations(written["obs"])
