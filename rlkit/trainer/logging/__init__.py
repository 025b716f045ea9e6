"""A run's records, and where they are written and shown."""
