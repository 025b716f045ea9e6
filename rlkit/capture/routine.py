"""A traced step's own arrays, for a caller that makes many calls in a row."""

from collections.abc import Callable
from functools import partial

import torch

from rlkit.capture.program import CHECK_EVERY, FIRST_CHECKS, Program


class Routine:
    """Fill `inputs`, `claim` a run, make its `calls`, and read `outputs` before the next."""

    def __init__(
        self, program: Program, generator: torch.Generator | None, stands: Callable[[], bool]
    ) -> None:
        self._program, self.stands = program, stands
        self.inputs, self.outputs = program.inputs, program.outputs
        self.calls: list[Callable[[], object]]
        self.calls = [partial(draw, generator=generator) for draw in program.draws]
        self.calls.append(program.executable.run)
        self._floats = [(place.reader(), cell.reshape(1).data) for place, cell in program.floats]

    def renew(self) -> bool:
        """Whether the trace is still the step's, and PyTorch's settings are as they were."""
        return self.stands() and not self._program.guards.settings_in_doubt()

    def claim(self) -> bool:
        """Count a run, unless the next call must be an ordinary one: a check, or a new trace."""
        program = self._program
        calls = program.calls + 1
        if calls <= FIRST_CHECKS or not calls % CHECK_EVERY or program.guards.in_doubt():
            return False
        for read, cell in self._floats:
            if type(value := read()) is not float and not isinstance(value, float | int):
                return False
            cell[0] = value  # type: ignore[assignment]
        program.calls = calls
        return True
