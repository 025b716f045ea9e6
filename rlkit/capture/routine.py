"""A traced step's own arrays, for a caller that makes many calls in a row."""

from collections.abc import Callable
from functools import partial

import torch

from rlkit.capture.program import CHECK_EVERY, FIRST_CHECKS, Program


class Routine:
    """Fill `inputs`, `claim` a run, make its `calls`, and read `outputs` before the next.

    Between two calls of `renew`, only a step that reads the user's own data is guarded.
    """

    def __init__(
        self, program: Program, generator: torch.Generator | None, stands: Callable[[], bool]
    ) -> None:
        self._program, self.stands = program, stands
        self.inputs, self.outputs = program.inputs, program.outputs
        self.calls: list[Callable[[], object]]
        self.calls = [partial(draw, generator=generator) for draw in program.draws]
        self.calls.append(program.executable.run)

    def renew(self) -> bool:
        """Take up the owner's floats, and say whether the trace is still right."""
        return self.stands() and self._program.outdated() is None

    def claim(self) -> bool:
        """Count a run, unless the next call must be an ordinary one, which is checked."""
        calls = self._program.calls + 1
        if calls <= FIRST_CHECKS or not calls % CHECK_EVERY:
            return False
        if self._program.reads_user_data and self._program.outdated():
            return False
        self._program.calls = calls
        return True
