"""What config.json says about a run. Reports read it; a resume needs only the checkpoint."""

import platform
import sys
from typing import TYPE_CHECKING, Any

from rlkit._version import __version__
from rlkit.redaction import hide
from rlkit.run_files import VERSION
from rlkit.trainer.logging.plain_data import code_name, plain

if TYPE_CHECKING:
    from rlkit.trainer.loop import Trainer

_LIBRARIES = ("torch", "numpy", "numba", "gymnasium", "envpool", "mujoco")


def describe(trainer: "Trainer") -> dict[str, Any]:
    policy, evaluation, data = trainer.policy, trainer.evaluation, trainer.source.data
    # Only libraries that are in use can have shaped the run, and importing more would be slow.
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    config = plain(
        {
            "version": VERSION,
            "algorithm": code_name(type(policy)),
            "seed": getattr(policy, "seed", None),
            **(trainer.recipe or {}),
            **({} if trainer.score.name is None else {"score": trainer.score.name}),
            "schedules": trainer.scheduler.describe(),
            "schedule_steps": trainer.schedule_steps,
            "evaluation": None if evaluation is None else evaluation.settings(),
            **({} if data is None else {"data": data}),
            "hyperparameters": policy.settings(),
            "versions": {
                "rlkit": __version__,
                "python": platform.python_version(),
                **{name: str(version) for name, version in versions.items() if version},
            },
        }
    )
    return hide(config)
