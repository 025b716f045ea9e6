"""Many agents: a set of policies, a collector for PettingZoo envs, and self-play."""

from rlkit.multiagent.collector import MultiAgentCollector
from rlkit.multiagent.policy import MultiAgentPolicy
from rlkit.multiagent.self_play import SelfPlay

__all__ = ["MultiAgentCollector", "MultiAgentPolicy", "SelfPlay"]
