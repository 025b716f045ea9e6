"""Runs steps that are written in plain PyTorch as native code.

`trace` watches one eager run and lowers it, by the rules in `pointwise`, `rules`, `reductions` and
`layers`, to a `graph`. `fusion` merges its loops, `loops` and `products` write them as LLVM IR,
`native` compiles that and `executable` replays it. `guards` and `program` keep a replay true to
the Python code.
"""

from rlkit.capture.step import CapturedStep
from rlkit.capture.trace import require

__all__ = ["CapturedStep", "require"]
