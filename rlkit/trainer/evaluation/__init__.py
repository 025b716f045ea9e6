"""Measuring a policy during and after a run."""
