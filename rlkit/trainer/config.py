"""What config.json says about a run. It is for people and tools: nothing is loaded from it."""

import platform
import sys
from typing import Any

import rlkit
from rlkit.trainer.loggers import code_name, plain

_LIBRARIES = ("torch", "numpy", "numba", "gymnasium", "envpool", "mujoco")


def describe(policy: Any, recipe: dict[str, Any] | None, **settings: Any) -> dict[str, Any]:
    # Only libraries that are in use can have shaped the run, and importing more would be slow.
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return plain(
        {
            "algorithm": code_name(type(policy)),
            "seed": getattr(policy, "seed", None),
            **(recipe or {}),
            **settings,
            "hyperparameters": policy.settings(),
            "versions": {
                "rlkit": rlkit.__version__,
                "python": platform.python_version(),
                **{name: str(version) for name, version in versions.items() if version},
            },
        }
    )
