"""The release, in a file of its own so that no module has to import the top package."""

__version__ = "0.1.0"
