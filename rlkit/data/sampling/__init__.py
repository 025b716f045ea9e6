"""Batches for learning, read from a buffer by a spec."""
