"""Vector envs and wrappers. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
from rlkit.spaces import Pick

if TYPE_CHECKING:
    from rlkit.env.tensor.base import TensorEnv  # noqa: F401
    from rlkit.env.tensor.making import tensor_env, to_gymnasium, to_gymnasium_vector  # noqa: F401
    from rlkit.env.tensor.vector import TensorVectorEnv  # noqa: F401

__all__ = [
    "BaseVectorEnv", "ContinuousToDiscrete", "DummyVectorEnv", "MultiDiscreteToDiscrete", "Pick",
    "RayVectorEnv", "ShmemVectorEnv", "SubprocVectorEnv", "TruncatedAsTerminated",
    "VectorEnvNormObs", "VectorEnvWrapper", "make_envs",
]  # fmt: skip

# These are public too, but `import *` would ask for them, and so import torch.
_WITH_TORCH = {"TensorEnv": "base", "TensorVectorEnv": "vector"}
_WITH_TORCH |= dict.fromkeys(("tensor_env", "to_gymnasium", "to_gymnasium_vector"), "making")


def __getattr__(name: str) -> Any:
    if name in _WITH_TORCH:
        return getattr(import_module(f"rlkit.env.tensor.{_WITH_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
