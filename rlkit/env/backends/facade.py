"""Has moved to `rlkit.env.adapting`."""

from rlkit.env.adapting import as_vector_env

__all__ = ["as_vector_env"]
