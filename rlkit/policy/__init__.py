"""Policies: `BasePolicy`, and one file per algorithm."""

from rlkit.policy.base import BasePolicy

__all__ = ["BasePolicy"]
