"""Finds, reads and sets the statistics that env wrappers learn."""
