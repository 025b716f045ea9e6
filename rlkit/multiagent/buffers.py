"""One buffer for each policy that learns, with a ring for each agent of each env."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.spaces import Columns

if TYPE_CHECKING:
    from rlkit.multiagent.policy import MultiAgentPolicy


class PolicyBuffers:
    """`buffers[policy_id]` is an ordinary buffer, whose ring `env * agents + agent` is one stream.

    Each is made on first use. Assign one to use your own.
    """

    def __init__(self, policies: "MultiAgentPolicy", num_envs: int) -> None:
        self.policies = policies
        self.buffer_num = num_envs * len(policies.agents)
        self.written: dict[str, int] = {}
        """How many transitions each policy has been given, including those since forgotten."""
        self._buffers: dict[str, Any] = {}
        self._serials: dict[str, int] = {}
        self._revision = policies.revision

    def __getitem__(self, policy_id: str) -> Any:
        if self._revision != self.policies.revision:
            self.follow()
        if policy_id not in self._buffers:
            self[policy_id] = self._make(policy_id)
        return self._buffers[policy_id]

    def __setitem__(self, policy_id: str, buffer: Any) -> None:
        self.policies.check_id(policy_id)
        if getattr(buffer, "buffer_num", 0) < self.buffer_num:
            raise ValueError(
                f"The buffer of {policy_id!r} needs a ring for each agent of each env. Use a "
                f"vector buffer with buffer_num={self.buffer_num}."
            )
        buffer.cut()
        seed_if_unseeded(buffer, self.policies[policy_id])
        self._buffers[policy_id] = buffer
        self._serials[policy_id] = self.policies.serials[policy_id]
        self.written.setdefault(policy_id, len(buffer))

    def __contains__(self, policy_id: object) -> bool:
        return policy_id in self._buffers

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        """The transitions in all buffers."""
        return sum(map(len, self._buffers.values()))

    def write(self, policy_id: str, rows: dict[str, Columns], rings: np.ndarray) -> None:
        if (
            policy_id in self.policies.policies_to_train
        ):  # Rows from a worker may be older than a change.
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
        self._buffers, self._serials, self.written = {}, {}, {}

    def follow(self) -> None:
        """Forget the data of removed policies, and close the streams of frozen ones."""
        policies = self.policies
        for policy_id, buffer in list(self._buffers.items()):
            if policies.serials.get(policy_id) != self._serials[policy_id]:
                del self._buffers[policy_id], self._serials[policy_id], self.written[policy_id]
            elif policy_id not in policies.policies_to_train:
                buffer.cut()
                if policies.peek(policy_id, "on_policy"):
                    buffer.reset()
        self._revision = policies.revision

    def _make(self, policy_id: str) -> Any:
        policy = copy.copy(self.policies[policy_id])
        sizes, agents = vars(policy), len(self.policies.agents)
        if policy.on_policy:
            # In a turn-based env, a rollout also completes the last move of the one before.
            sizes["rollout_steps"] = getattr(policy, "rollout_steps", 128) + 1
        else:
            # The rings of agents that it does not play stay empty, and must not count.
            played = len(self.policies.seats().get(policy_id, ())) or agents
            sizes["buffer_size"] = getattr(policy, "buffer_size", 100_000) * agents // played
        return policy.make_buffer(self.buffer_num)

    def _save_state(self) -> dict[str, Any]:
        return {"buffers": self._buffers, "serials": self._serials, "written": self.written}

    def _load_state(self, tree: dict[str, Any]) -> None:
        self._buffers, self._serials = tree["buffers"], tree["serials"]
        self.written, self._revision = tree["written"], -1
