"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.a2c import A2C
from rlkit.policy.ars import ARS
from rlkit.policy.awac import AWAC
from rlkit.policy.base import BasePolicy
from rlkit.policy.bc import BC
from rlkit.policy.c51 import C51
from rlkit.policy.cql import CQL
from rlkit.policy.crossq import CrossQ
from rlkit.policy.dqn import DQN
from rlkit.policy.es import ES
from rlkit.policy.gail import GAIL
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.impala import IMPALA
from rlkit.policy.iql import IQL
from rlkit.policy.iqn import IQN
from rlkit.policy.pg import PG
from rlkit.policy.ppo import PPO
from rlkit.policy.pqn import PQN
from rlkit.policy.qrdqn import QRDQN
from rlkit.policy.registry import Supports, algorithms, register
from rlkit.policy.sac import SAC
from rlkit.policy.td3 import DDPG, TD3
from rlkit.policy.td3bc import TD3BC
from rlkit.policy.tqc import TQC
from rlkit.policy.trpo import NPG, TRPO

__all__ = [
    "A2C",
    "ARS",
    "AWAC",
    "BC",
    "C51",
    "CQL",
    "DDPG",
    "DQN",
    "ES",
    "GAIL",
    "IMPALA",
    "IQL",
    "IQN",
    "NPG",
    "PG",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "TRPO",
    "BasePolicy",
    "CrossQ",
    "Supports",
    "algorithms",
    "hyperparameter",
    "register",
]
