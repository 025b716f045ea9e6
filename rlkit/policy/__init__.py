"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.algorithms.a2c import A2C
from rlkit.policy.algorithms.ars import ARS
from rlkit.policy.algorithms.awac import AWAC
from rlkit.policy.algorithms.bc import BC
from rlkit.policy.algorithms.c51 import C51
from rlkit.policy.algorithms.cql import CQL
from rlkit.policy.algorithms.crossq import CrossQ
from rlkit.policy.algorithms.dqn import DQN
from rlkit.policy.algorithms.es import ES
from rlkit.policy.algorithms.gail import GAIL
from rlkit.policy.algorithms.impala import IMPALA
from rlkit.policy.algorithms.iql import IQL
from rlkit.policy.algorithms.iqn import IQN
from rlkit.policy.algorithms.pg import PG
from rlkit.policy.algorithms.ppo import PPO
from rlkit.policy.algorithms.pqn import PQN
from rlkit.policy.algorithms.qrdqn import QRDQN
from rlkit.policy.algorithms.sac import SAC
from rlkit.policy.algorithms.td3 import DDPG, TD3
from rlkit.policy.algorithms.td3bc import TD3BC
from rlkit.policy.algorithms.tqc import TQC
from rlkit.policy.algorithms.trpo import NPG, TRPO
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.learner import Learner
from rlkit.policy.registry import Supports, algorithms, register
from rlkit.policy.rollouts import RolloutLearner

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
    "Learner",
    "RolloutLearner",
    "Supports",
    "algorithms",
    "hyperparameter",
    "register",
]
