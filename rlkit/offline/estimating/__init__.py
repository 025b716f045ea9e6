"""Off-policy evaluation: a policy's return from logs alone. See ``docs/estimating.md``."""
