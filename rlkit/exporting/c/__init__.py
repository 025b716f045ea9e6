"""Export to C: the statements that `rlkit.capture` makes of a step, written as C99."""
