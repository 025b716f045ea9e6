"""The source of a run whose workers send gradients."""

from rlkit.checks import check_count
from rlkit.distributed.gradients import GradientCollector
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.sources.base import ITERATION_STEPS, Source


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
                iteration.update(gradient, collector.apply)
