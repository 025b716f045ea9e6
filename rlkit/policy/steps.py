"""The captured steps with which a policy learns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.capture import CapturedStep
from rlkit.nn import View
from rlkit.policy.acting.padding import call_padded
from rlkit.policy.acting.step import in_forward
from rlkit.policy.protocol import Learning
from rlkit.spaces import concatenate, leaves, take


class Steps:
    """One `CapturedStep` for each method and mode. Every gradient is taken inside one of them."""

    def __init__(self, policy: Learning) -> None:
        self._policy = policy
        self._steps: dict[tuple[object, bool, bool], CapturedStep] = {}
        self._set_aside: dict[tuple[object, bool, bool], CapturedStep] = {}

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For an update of several learners. Its steps hold reductions, and serve nothing else."""
        self._steps, self._set_aside = self._set_aside, self._steps
        try:
            yield
        finally:
            self._steps, self._set_aside = self._set_aside, self._steps

    def get(self, method: Callable[..., Any], training: bool = True) -> CapturedStep:
        # Inside `forward` it has the mode of whoever acts, and draws from the global generator,
        # which they have lent. So evaluation leaves `learning_noise` and statistics alone.
        acting = in_forward.get()
        key = getattr(method, "__func__", method), training, acting
        if (step := self._steps.get(key)) is None:
            name, noise = getattr(method, "__name__", "step"), self._policy.learning_noise
            mode = None if acting and training else training
            step = self._policy.new_step(method, name, None if acting else noise, mode)
            self._steps[key] = step
        return step

    def report(self) -> dict[str, str]:
        steps = *self._steps.values(), *self._set_aside.values()
        return {step.name.partition(".")[2]: step.report() for step in steps}


def in_chunks(
    step: CapturedStep, view: View, size: int, padded: Callable[[int], int]
) -> dict[str, Any]:
    """`step` on independent rows, `size` at once. A chunk is filled up to `padded(its rows)`."""
    rows, parts = len(next(leaves(view))), []
    for start in range(0, rows, size):
        count = min(size, rows - start)
        chunk = take(view, slice(start, start + count))
        parts.append(call_padded(step, chunk, count, padded(count)))
    return concatenate(parts)
