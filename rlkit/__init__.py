"""Reinforcement learning in plain PyTorch, at native speed."""

__version__ = "0.1.0"
