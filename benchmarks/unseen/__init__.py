"""Tasks that have no preset, and what defaults.py needs to score default settings on them."""
