"""A policy's Actor as one file that runs without rlkit.

Internal: users call `rlkit.export`, which a package of that name would shadow.
"""

from rlkit.exporting.formats import format_of
from rlkit.exporting.step import refusal
from rlkit.exporting.writing import export_policy

__all__ = ["export_policy", "format_of", "refusal"]
