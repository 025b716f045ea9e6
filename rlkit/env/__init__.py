"""Vector envs and wrappers. Importing this package does not import torch."""

from rlkit.env.dummy import DummyVectorEnv
from rlkit.env.vector import BaseVectorEnv

__all__ = ["BaseVectorEnv", "DummyVectorEnv"]
