"""What config.json says about a run. Reports read it; a resume needs only the checkpoint."""

import platform
import sys
from collections.abc import Mapping
from typing import Any

from rlkit._version import __version__
from rlkit.policy.protocol import Trainable
from rlkit.redaction import hide
from rlkit.run_files import VERSION
from rlkit.trainer.logging.plain_data import code_name, plain

_LIBRARIES = ("torch", "numpy", "numba", "gymnasium", "envpool", "mujoco")


def describe(policy: Trainable, settings: Mapping[str, object]) -> dict[str, Any]:
    """The run's `settings` with the policy's and the libraries' own, as JSON with no secrets."""
    versions = {"rlkit": __version__, "python": platform.python_version()}
    # Only libraries that are in use can have shaped the run, and importing more would be slow.
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions |= {name: str(version) for name, version in found.items() if version}
    head = {"version": VERSION, "algorithm": code_name(type(policy)), "seed": policy.seed}
    tail = {"hyperparameters": policy.settings(), "versions": versions}
    return hide(plain({**head, **settings, **tail}))
