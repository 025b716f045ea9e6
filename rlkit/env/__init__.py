"""Vector envs and wrappers. Importing this package does not import torch."""

from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.subproc import RayVectorEnv, ShmemVectorEnv, SubprocVectorEnv
from rlkit.env.make import make_envs
from rlkit.env.single_wrappers import (
    ContinuousToDiscrete,
    MultiDiscreteToDiscrete,
    TruncatedAsTerminated,
)
from rlkit.env.vector import BaseVectorEnv
from rlkit.env.wrappers import VectorEnvNormObs, VectorEnvWrapper

__all__ = [
    "BaseVectorEnv", "ContinuousToDiscrete", "DummyVectorEnv", "MultiDiscreteToDiscrete",
    "RayVectorEnv", "ShmemVectorEnv", "SubprocVectorEnv", "TruncatedAsTerminated",
    "VectorEnvNormObs", "VectorEnvWrapper", "make_envs",
]  # fmt: skip
