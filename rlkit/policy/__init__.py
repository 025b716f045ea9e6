"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.a2c import A2C
from rlkit.policy.ars import ARS
from rlkit.policy.base import BasePolicy
from rlkit.policy.c51 import C51
from rlkit.policy.crossq import CrossQ
from rlkit.policy.dqn import DQN
from rlkit.policy.es import ES
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.impala import IMPALA
from rlkit.policy.iqn import IQN
from rlkit.policy.pg import PG
from rlkit.policy.ppo import PPO
from rlkit.policy.qrdqn import QRDQN
from rlkit.policy.recipe import rebuild as rebuild
from rlkit.policy.registry import Supports, algorithms, register
from rlkit.policy.sac import SAC
from rlkit.policy.td3 import DDPG, TD3
from rlkit.policy.tqc import TQC

__all__ = [
    "A2C",
    "ARS",
    "C51",
    "DDPG",
    "DQN",
    "ES",
    "IMPALA",
    "IQN",
    "PG",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "BasePolicy",
    "CrossQ",
    "Supports",
    "algorithms",
    "hyperparameter",
    "register",
]
