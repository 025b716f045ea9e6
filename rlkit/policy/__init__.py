"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.base import BasePolicy
from rlkit.policy.built_in.a2c import A2C
from rlkit.policy.built_in.ars import ARS
from rlkit.policy.built_in.awac import AWAC
from rlkit.policy.built_in.bc import BC
from rlkit.policy.built_in.bcq import BCQ
from rlkit.policy.built_in.c51 import C51
from rlkit.policy.built_in.cql import CQL
from rlkit.policy.built_in.crossq import CrossQ
from rlkit.policy.built_in.crr import CRR
from rlkit.policy.built_in.dqn import DQN
from rlkit.policy.built_in.es import ES
from rlkit.policy.built_in.fqf import FQF
from rlkit.policy.built_in.gail import GAIL
from rlkit.policy.built_in.impala import IMPALA
from rlkit.policy.built_in.iql import IQL
from rlkit.policy.built_in.iqn import IQN
from rlkit.policy.built_in.pg import PG
from rlkit.policy.built_in.ppo import PPO
from rlkit.policy.built_in.pqn import PQN
from rlkit.policy.built_in.psrl import PSRL
from rlkit.policy.built_in.qrdqn import QRDQN
from rlkit.policy.built_in.sac import SAC
from rlkit.policy.built_in.simbav2 import SimbaV2
from rlkit.policy.built_in.td3 import DDPG, TD3
from rlkit.policy.built_in.td3bc import TD3BC
from rlkit.policy.built_in.td7 import TD7
from rlkit.policy.built_in.tqc import TQC
from rlkit.policy.built_in.trpo import NPG, TRPO
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.learner import Learner
from rlkit.policy.registry import Supports, algorithms, register
from rlkit.policy.rollouts import RolloutLearner

__all__ = [
    "A2C",
    "ARS",
    "AWAC",
    "BC",
    "BCQ",
    "C51",
    "CQL",
    "CRR",
    "DDPG",
    "DQN",
    "ES",
    "FQF",
    "GAIL",
    "IMPALA",
    "IQL",
    "IQN",
    "NPG",
    "PG",
    "PPO",
    "PQN",
    "PSRL",
    "QRDQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TD7",
    "TQC",
    "TRPO",
    "BasePolicy",
    "CrossQ",
    "Learner",
    "RolloutLearner",
    "SimbaV2",
    "Supports",
    "algorithms",
    "hyperparameter",
    "register",
]  # fmt: skip
