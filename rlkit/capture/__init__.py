"""Runs steps that are written in plain PyTorch as native code.

`watcher` follows one eager run, with the `rewrites` in place, and `trace` lowers it, by the rules
in `pointwise`, `rules`, `reductions` and `layers`, to a `graph`. `fusion` merges its loops, `loops`
and `products` write them as LLVM IR, `native` compiles that and `executable` replays it. `guards`
and `program` keep a replay true to the Python code.
"""

from rlkit.capture.requirements import require
from rlkit.capture.step import CapturedStep

__all__ = ["CapturedStep", "require"]
