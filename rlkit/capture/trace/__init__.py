"""First stage: run a step eagerly, and record its operations and the Python state that it reads."""
