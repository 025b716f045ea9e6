"""Runs steps that are written in plain PyTorch as native code.

`watcher` and `trace` follow one eager run, with the `rewrites` in place. `lowering` turns it, by
the rules in `pointwise`, `rules`, `reductions` and `layers`, into a `graph`. `fusion` merges its
loops, `loops` and `products` write them as LLVM IR, `native` compiles that and `executable` replays
it. On a GPU, `tape` does all that instead. `guards` and `program` keep a replay true to the Python
code.

Before each trace comes a `rehearsal`. Its `observer` follows the Python code, by its `bytecode`,
and `reach` finds the `places` that the code depends on, or what `purity` does not vouch for.
"""

from rlkit.capture.requirements import require
from rlkit.capture.step import CapturedStep

__all__ = ["CapturedStep", "require"]
