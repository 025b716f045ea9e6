"""A policy's acting as one file that runs without rlkit.

Internal: users call `rlkit.export`, which a package of that name would shadow.
"""

from rlkit.exporting.formats import format_of
from rlkit.exporting.writing import export_policy, refusal

__all__ = ["export_policy", "format_of", "refusal"]
