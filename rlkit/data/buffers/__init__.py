"""Replay buffers: one segmented ring, and the samplers and policies built on it."""
