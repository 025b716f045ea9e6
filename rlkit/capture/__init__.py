"""Runs steps that are written in plain PyTorch as native code.

`watcher` and `trace` follow one eager run, with the `rewrites` in place. `lowering` turns it, by
the rules in `pointwise`, `rules`, `reductions` and `layers`, into a `graph`. `fusion` merges its
loops, `loops` and `products` write them as LLVM IR, `native` compiles that and `executable` replays
it. On a GPU, `tape` does all that instead. `guards` and `program` keep a replay true to the Python
code.
"""

from rlkit.capture.requirements import require
from rlkit.capture.step import CapturedStep

__all__ = ["CapturedStep", "require"]
