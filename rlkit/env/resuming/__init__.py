"""Brings an env back to where it was: by its state's values, its own hooks, or a replay."""
