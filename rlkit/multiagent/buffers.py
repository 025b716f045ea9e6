"""One buffer for each policy that learns, with a ring for each agent of each env."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from rlkit.data import HERVectorReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.multiagent.matchmaking import Matchmaker
from rlkit.policy import BasePolicy
from rlkit.spaces import Columns


class Relabelling(Protocol):
    """What gives hindsight buffers to the members that have goals."""

    reward: Callable[..., object]

    def for_member(self, policy: BasePolicy, plain: VectorReplayBuffer) -> VectorReplayBuffer: ...


class PolicyBuffers:
    """`buffers[policy_id]` is an ordinary buffer, whose ring `env * agents + agent` is one stream.

    Each is made on first use. Assign one to use your own.
    """

    def __init__(self, matchmaker: Matchmaker, num_envs: int) -> None:
        self._matchmaker, self._store = matchmaker, matchmaker.store
        self.buffer_num = num_envs * len(matchmaker.agents)
        self.hindsight: Relabelling | None = None
        self._revision = self._store.revision
        self.forget()

    def __getitem__(self, policy_id: str) -> VectorReplayBuffer:
        if self._revision != self._store.revision:
            self.follow()
        if policy_id not in self._buffers:
            self._store.check_id(policy_id, KeyError)
            self[policy_id] = self._make(policy_id)
        return self._buffers[policy_id]

    def __setitem__(self, policy_id: str, buffer: VectorReplayBuffer) -> None:
        self._store.check_id(policy_id)
        if getattr(buffer, "buffer_num", 0) < self.buffer_num:
            raise ValueError(
                f"The buffer of {policy_id!r} needs a ring for each agent of each env. Use a "
                f"vector buffer with buffer_num={self.buffer_num}."
            )
        buffer.cut()
        seed_if_unseeded(buffer, self._store.get(policy_id))
        self._buffers[policy_id] = buffer
        self._serials[policy_id] = self._store.serials[policy_id]
        self.written.setdefault(policy_id, len(buffer))

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        """The transitions in all buffers."""
        return sum(map(len, self._buffers.values()))

    def write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None:
        if policy_id in self._store.trained:  # Rows from a worker may be older than a change.
            self[policy_id].write(rows, rings)
            self.written[policy_id] += len(rings)

    def cut(self, policy_id: str, rings: np.ndarray) -> None:
        if policy_id in self._buffers:
            self._buffers[policy_id].cut(rings)

    def reset(self, keep_statistics: bool = False) -> None:
        for buffer in self._buffers.values():
            buffer.reset(keep_statistics=keep_statistics)

    def forget(self) -> None:
        """Start again with no buffers and no counts."""
        self._buffers: dict[str, VectorReplayBuffer] = {}
        self._serials: dict[str, int] = {}
        self.written: dict[str, int] = {}
        """How many transitions each policy has been given, including those since overwritten."""

    def follow(self) -> None:
        """Forget the data of removed policies, and close the streams of frozen ones."""
        store = self._store
        for policy_id, buffer in list(self._buffers.items()):
            if store.serials.get(policy_id) != self._serials[policy_id]:
                del self._buffers[policy_id], self._serials[policy_id], self.written[policy_id]
            elif policy_id not in store.trained:
                buffer.cut()
                if store.peek(policy_id, "on_policy"):
                    buffer.reset()
        self._revision = store.revision

    def regroup(self, merged: int) -> None:
        """Lay loaded buffers out for these envs, each of which takes up to `merged` saved ones."""
        self.follow()
        for policy_id, buffer in self._buffers.items():
            size = buffer.maxsize
            if self._store.peek(policy_id, "on_policy"):
                # Each ring must hold its share of the unfinished rollout, and then the rest of it.
                longest = max(map(len, buffer.buffers))
                size = (size // buffer.buffer_num + (merged + 1) * longest) * self.buffer_num
            buffer.regroup(self.buffer_num, size, lanes=len(self._matchmaker.agents))

    def _make(self, policy_id: str) -> VectorReplayBuffer:
        policy = copy.copy(self._store.get(policy_id))
        sizes, agents = vars(policy), len(self._matchmaker.agents)
        if policy.on_policy:
            # In a turn-based env, a rollout also completes the last move of the one before.
            sizes["rollout_steps"] = getattr(policy, "rollout_steps", 128) + 1
        else:
            # The rings of agents that it does not play stay empty, and must not count.
            played = len(self._matchmaker.seats().get(policy_id, ())) or agents
            sizes["buffer_size"] = getattr(policy, "buffer_size", 100_000) * agents // played
        plain = policy.make_buffer(self.buffer_num)
        return plain if self.hindsight is None else self.hindsight.for_member(policy, plain)

    def _save_state(self) -> dict[str, Any]:
        return {"buffers": self._buffers, "serials": self._serials, "written": self.written}

    def _load_state(self, tree: dict[str, Any]) -> None:
        self._buffers, self._serials = tree["buffers"], tree["serials"]
        self.written, self._revision = tree["written"], -1
        for buffer in self._buffers.values():
            if self.hindsight is not None and isinstance(buffer, HERVectorReplayBuffer):
                buffer.compute_reward_fn = self.hindsight.reward  # Code is never saved.
