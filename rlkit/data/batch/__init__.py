"""Batch, and its operations on leaves."""
