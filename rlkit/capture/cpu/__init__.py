"""Last stage on a CPU: turn statements into machine code."""
