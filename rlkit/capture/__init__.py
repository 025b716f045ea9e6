"""Runs steps that are written in plain PyTorch as native code.

`trace` records one eager run and the Python state that it reads. `lower` turns its operations into
the statements of `ir`, which `cpu` compiles; on a GPU, `cuda` records them as graphs. A `backend`
chooses between those. `guards` notice when the Python state changes, a `program` checks a trace
against eager PyTorch, and `bound` makes each call one run of a `table`. `compile` puts a user's
own function, with its arguments and optimisers, through the same steps. With
several learners, `across` reduces among them, as one more kind of operation.
"""

from rlkit.capture.compiled import Compiled, compile
from rlkit.capture.requirements import require
from rlkit.capture.step import CapturedStep
from rlkit.spaces import round_up

__all__ = ["CapturedStep", "Compiled", "compile", "require", "round_up"]
