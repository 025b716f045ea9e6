"""Tools for testing your own algorithms and envs. ``docs/testing.md`` shows them in use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlkit.testing.close import assert_close
from rlkit.testing.env_check import check_env
from rlkit.testing.env_report import EnvReport, Finding
from rlkit.testing.envs import (
    BanditEnv,
    BumpyRoadEnv,
    ConstantRewardEnv,
    HiddenVelocityCartPole,
    ImageVectorEnv,
    RecallEnv,
)
from rlkit.testing.random_env import RandomEnv
from rlkit.testing.sparse_envs import BitFlipEnv, MazeEnv

if TYPE_CHECKING:
    from rlkit.testing.comparison import compare_envs
    from rlkit.testing.policy_check import check_policy, policy_checks

__all__ = [
    "BanditEnv", "BitFlipEnv", "BumpyRoadEnv", "ConstantRewardEnv", "EnvReport", "Finding",
    "HiddenVelocityCartPole", "ImageVectorEnv", "MazeEnv", "RandomEnv", "RecallEnv",
    "assert_close", "check_env", "check_policy", "compare_envs", "policy_checks",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # These need torch, which the env workers that import this package should not pay for.
    if name in ("check_policy", "policy_checks"):
        return getattr(import_module("rlkit.testing.policy_check"), name)
    if name == "compare_envs":
        return import_module("rlkit.testing.comparison").compare_envs
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
