"""Many runs at once: `sweep` runs an experiment's trials, and `tune` searches for a preset."""

from rlkit.sweeping.running import sweep
from rlkit.sweeping.trial import Outcome
from rlkit.sweeping.tuning import tune

__all__ = ["Outcome", "sweep", "tune"]
