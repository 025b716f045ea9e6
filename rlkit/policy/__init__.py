"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.base import BasePolicy
from rlkit.policy.dqn import DQN
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.ppo import PPO
from rlkit.policy.recipe import rebuild as rebuild
from rlkit.policy.registry import Supports, algorithms, register
from rlkit.policy.sac import SAC

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "BasePolicy",
    "Supports",
    "algorithms",
    "hyperparameter",
    "register",
]
