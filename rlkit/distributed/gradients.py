"""Learning from gradients that the workers compute (Mnih et al. 2016, arXiv:1602.01783)."""

from typing import Any

from rlkit.distributed import jobs
from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.fragments import Fragment
from rlkit.distributed.workers import RolloutWorkers
from rlkit.policy import BasePolicy
from rlkit.policy.families.gradients import absorb


class GradientCollector(WorkerCollector):
    """Has no buffer. `collect` leaves in `gradients` what its fragments brought."""

    _job_class = jobs.Gradient
    # A worker's next fragment should start from weights that hold its own last gradient.
    _samples_ahead = False

    def __init__(self, policy: BasePolicy, workers: RolloutWorkers, **options: Any) -> None:
        steps = getattr(policy, "rollout_steps", None)
        super().__init__(policy, workers, fragment_steps=steps, **options)
        self.gradients: list[jobs.WorkerGradient] = []

    def apply(self, sent: jobs.WorkerGradient) -> dict[str, float]:
        """Take the step, and learn what an update would have learnt from the worker's rollout."""
        self.policy.apply_gradient(sent.gradient)
        absorb(self.policy, sent.statistics)
        return sent.metrics

    def _prepare_for_lag(self) -> None:
        """A gradient is computed on the weights that sampled its rollout."""

    def _store(self, fragment: Fragment) -> None:
        if fragment.payload is not None:
            self.gradients.append(fragment.payload)
