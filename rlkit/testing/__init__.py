"""Tools for testing your own algorithms and envs. ``docs/testing.md`` shows them in use."""

from rlkit.testing.close import assert_close
from rlkit.testing.env_check import check_env
from rlkit.testing.envs import (
    BanditEnv,
    ConstantRewardEnv,
    HiddenVelocityCartPole,
    ImageVectorEnv,
    RecallEnv,
)
from rlkit.testing.random_env import RandomEnv

__all__ = [
    "BanditEnv",
    "ConstantRewardEnv",
    "HiddenVelocityCartPole",
    "ImageVectorEnv",
    "RandomEnv",
    "RecallEnv",
    "assert_close",
    "check_env",
]
