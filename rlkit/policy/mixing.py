"""Until its callers import it from rlkit.data."""

from rlkit.data import Mixture

__all__ = ["Mixture"]
