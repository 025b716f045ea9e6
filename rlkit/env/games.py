"""What the multi-agent collector needs of a vector env."""

from abc import abstractmethod
from typing import Any

from rlkit.env.agents import Event
from rlkit.env.rows import Transition
from rlkit.env.vector import BaseVectorEnv


class GameEnvs(BaseVectorEnv):
    """Vector envs that, if they have agents, observe the events of `rlkit.env.agents`."""

    @abstractmethod
    def _begin(self, ids: list[int], options: list[dict[str, Any]]) -> list[list[Event]]:
        """Reset these envs, each with its keywords of `AgentEnv.reset`."""

    @abstractmethod
    def _step(self, actions: list[Any], ids: list[int]) -> tuple[list[int], list[Transition]]:
        """Step these envs. Returns the ids that are ready, and their transitions."""
