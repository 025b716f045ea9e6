"""SBX, which is Stable-Baselines3 with networks and updates in JAX."""

from typing import Any

import jax
import sbx

from timing.runners import Job, sb3
from timing.workloads import Workload

PACKAGES = ("sbx-rl", "jax", "flax", "optax", "gymnasium", "envpool", "numpy")


def build(workload: Workload, variant: str) -> Job:
    model = sb3.make_model(getattr(sbx, workload.kind.upper()), "MlpPolicy", workload)

    def states() -> list[Any]:
        found = [getattr(model.policy, f"{name}_state", None) for name in ("actor", "vf", "qf")]
        found.append(getattr(model, "ent_coef_state", None))
        return [state for state in found if state is not None]

    return sb3.training_job(model, workload)._replace(
        # Reading the step also waits for the work that JAX has queued.
        updates=lambda: min(int(state.step) for state in states()),
        parameters=sum(leaf.size for state in states() for leaf in jax.tree.leaves(state.params)),
    )
