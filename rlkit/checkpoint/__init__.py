"""Save any object's state to one file, and load it back without running code from the file.

``docs/checkpoint-format.md`` gives the layout, the limits and what a class can declare.
"""

from rlkit.checkpoint.api import Checkpoint, read, save
from rlkit.checkpoint.classes import register

__all__ = ["Checkpoint", "read", "register", "save"]
