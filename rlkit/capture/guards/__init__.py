"""Checks, before each call, that what a trace depends on has not changed."""
