"""The parts of a collector. Internal: `rlkit.data.collector` is the public face."""
