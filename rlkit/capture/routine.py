"""A `BoundStep` in the form that the Repeater takes."""

import torch

from rlkit.capture.bound import BoundStep
from rlkit.capture.settings import TORCH_STATE
from rlkit.spaces import leaves


class Routine:
    def __init__(self, bound: BoundStep, generator: torch.Generator | None) -> None:
        generator = generator or torch.default_generator
        with TORCH_STATE:
            state, self.outputs = generator.get_state(), bound.run()
            generator.set_state(state)
        self.inputs, self.calls = [*leaves(bound.inputs)], [bound.run]
        self.renew = self.claim = self.stands = lambda: True
