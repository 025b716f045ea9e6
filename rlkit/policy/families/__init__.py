"""Formulas and networks that a family of algorithms shares."""
