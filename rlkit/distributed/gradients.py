"""Learning from gradients that the workers compute (Mnih et al. 2016, arXiv:1602.01783)."""

from typing import Any

from rlkit.checks import check_count
from rlkit.distributed import jobs, weights
from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.fragments import Fragment
from rlkit.policy.units import rescale_previous_reward, scale_of
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.base import ITERATION_STEPS, Source


class GradientCollector(WorkerCollector):
    """Has no buffer. `collect` leaves in `gradients` what its fragments brought."""

    _job_class = jobs.Gradient
    # A worker's next fragment should start from weights that hold its own last gradient.
    _samples_ahead = False

    def __init__(self, policy: Any, workers: Any, **options: Any) -> None:
        steps = getattr(policy, "rollout_steps", None)
        super().__init__(policy, workers, fragment_steps=steps, **options)
        self.gradients: list[Any] = []

    def _store(self, fragment: Fragment) -> None:
        if fragment.payload is not None:
            self.gradients.append(fragment.payload)


class Gradients(Source):
    """Applies each gradient as it comes or, with synchronous workers, each round in their order."""

    def __init__(self, collector: GradientCollector, steps: int | None = None) -> None:
        self.collector = collector
        self.steps = check_count("iteration_steps", ITERATION_STEPS if steps is None else steps)

    def iterate(self, iteration: Iteration) -> None:
        collector, left = self.collector, self.steps
        while left > 0:
            collector.gradients = []
            left -= iteration.collect(collector, 1)
            for gradient in collector.gradients:
                iteration.update(gradient, self._apply)

    def _apply(self, payload: Any) -> dict[str, float]:
        policy, (gradient, metrics, mask_width, rewards) = self.collector.policy, payload
        policy.apply_gradient(gradient)
        if (scale := scale_of(policy)) is not None:
            scale.observe(*rewards)
            rescale_previous_reward(policy)
        if mask_width:
            policy.actor.note_masks(mask_width)
        for normalizer in weights.normalizers_in(policy):
            normalizer.merge()
        return metrics
